"""ConvNeXt (Liu et al., CVPR 2022), and its second version (Woo et al., CVPR 2023)."""

import functools
import itertools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from uda_jax.models.dense_backbone import DenseBackbone
from uda_jax.models.layers import NO_ATTENTION, Attention, Encoding, MapsToMaps
from uda_jax.models.transformer import SMALL, Layers, layer_norm

_KERNEL = 7


class ConvNext(DenseBackbone):
    widths: tuple[int, ...] = (96, 192, 384, 768)
    depths: tuple[int, ...] = (3, 3, 9, 3)
    patch: int = 4
    response_norm: bool = False  # The second version has this in place of a layer scale.
    last_epsilon: float = 1e-6

    @nn.nowrap
    def blocks(self) -> list[tuple[str, ...]]:
        def layers(stage: int, index: int) -> tuple[str, ...]:
            entry = (f"shrink{stage}", f"shrink{stage}_norm") if stage and not index else ()
            return *entry, f"block{stage}.{index}"

        stages = enumerate(self.depths)
        return [
            ("patches", "patches_norm"),
            *(layers(stage, index) for stage, depth in stages for index in range(depth)),
        ]

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        block = nn.remat(_Block) if self.gradient_checkpointing else _Block
        maps = self.embed_patches("patches", self.as_pretrained(images), self.widths[0], self.patch)
        maps = layer_norm("patches_norm", self.form.epsilon, maps)
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            if stage:
                maps = layer_norm(f"shrink{stage}_norm", self.form.epsilon, maps)
                maps = self.embed_patches(f"shrink{stage}", maps, width, 2)
            for name in (f"block{stage}.{index}" for index in range(depth)):
                gate = attention.in_block(name, width)
                maps = block(**self.layer_options(), response_norm=self.response_norm, gate=gate, name=name)(maps)
        pooled = jnp.mean(attention.before_pooling(maps), axis=(1, 2))
        return Encoding(layer_norm("layernorm", self.last_epsilon, pooled), maps)


class _Block(Layers):
    response_norm: bool = False
    gate: MapsToMaps = NO_ATTENTION.before_pooling

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        width = maps.shape[-1]
        options: dict[str, Any] = {"conv_general_dilated": _shifted_sums} if self.on_one_cpu else {"dtype": self.dtype}
        options |= {"feature_group_count": width, "kernel_init": SMALL, "name": "depthwise"}
        mixed = nn.Conv(width, (_KERNEL, _KERNEL), **options)(maps)
        branch = self.mlp(mixed, _ResponseNorm(name="response_norm")) if self.response_norm else self.mlp(mixed)
        return maps + self.gate(self.scale("layer_scale", branch))


class _ResponseNorm(nn.Module):
    """Strengthens the channels whose maps are strong beside those of the other channels."""

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        scale, bias = (self.param(name, nn.initializers.zeros, (1, 1, 1, maps.shape[-1])) for name in ("scale", "bias"))
        lengths = jnp.sqrt(jnp.sum(jnp.square(maps), axis=(1, 2), keepdims=True, dtype=jnp.float32) + 1e-20)
        return maps + scale * maps * lengths / (lengths.mean(axis=-1, keepdims=True) + 1e-6) + bias


def _shifted_sums(maps: jax.Array, kernel: jax.Array, *unused: object, **also_unused: object) -> jax.Array:
    """The depthwise convolution as a sum of shifted maps, which is faster on a CPU."""
    side, margin = maps.shape[1], (_KERNEL // 2,) * 2
    padded = jnp.pad(maps, ((0, 0), margin, margin, (0, 0)))
    taps = itertools.product(range(_KERNEL), repeat=2)
    return functools.reduce(
        jnp.add, (padded[:, y : y + side, x : x + side] * kernel[y, x][None, None] for y, x in taps)
    )
