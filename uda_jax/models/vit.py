"""The vision transformer (Dosovitskiy et al., ICLR 2021). Its options make it DINOv2, DINOv3, CLIP or SigLIP."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from uda_jax.models.dense_backbone import DenseBackbone
from uda_jax.models.layers import NO_ATTENTION, Attention, Encoding, MapsToMaps
from uda_jax.models.positions import resized_positions, rotated
from uda_jax.models.transformer import SMALL, Block, Layers, layer_norm

_REDUCTIONS: dict[str, Any] = {"mean": (jnp.mean,), "max": (jnp.max,), "mean_and_max": (jnp.mean, jnp.max)}


class VisionTransformer(DenseBackbone):
    """The tokens are the class token, the registers and the patches, in that order.

    The maps are the patch tokens that the pooling reads. For the class token, that is the last block's attention.
    """

    width: int = 768
    depth: int = 12
    patch: int = 16
    kept_share: float = 1.0  # It looks only at the middle of an image, with this share of its side.
    class_token: bool = True
    registers: int = 0
    trained_grid: int = 14  # The learned positions are for so many patches along each side.
    placed_prefix: int = 1  # So many of the tokens before the patches have a learned position too.
    antialias: bool = False  # For resizing the learned positions.
    rotary_base: float = 0.0  # If it is set, rotary positions replace the learned ones.
    norm_before: bool = False  # Whether a layer norm comes before the first block.
    pooling: str = "token"  # Or "attention", or a key of `_REDUCTIONS`.
    norm_after_pooling: bool = False
    projection: int = 0  # The width of a last dense layer, which leads into the space of a text tower.

    @nn.nowrap
    def blocks(self) -> list[tuple[str, ...]]:
        stem = "patches", "cls_token", "register_tokens", "position_embeddings", "norm_before"
        return [stem, *((f"block{number}",) for number in range(self.depth))]

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        margin = round(images.shape[1] * (1 - self.kept_share) / 2)
        images = images[:, margin:-margin, margin:-margin] if margin else images
        tokens, by_token = self._embedded(images), self.pooling == "token"
        block = functools.partial(self._block, grid=images.shape[1] // self.patch)
        norm = functools.partial(layer_norm, "layernorm", self.form.epsilon)
        before_pooling = functools.partial(self._on_patches, attention.before_pooling)
        for number in range(self.depth - by_token):
            gate = attention.in_block(f"block{number}", self.width)
            tokens, _ = block(number, after_mlp=functools.partial(self._on_patches, gate))(tokens)
        if by_token:  # In this block, a gate would act on tokens that nothing reads.
            last, tokens = block(self.depth - 1, only=0, before_attention=before_pooling)(tokens)
            pooled = norm(last[:, 0])
        elif self.norm_after_pooling:
            pooled = norm(self._pooled(before_pooling(tokens)))
        else:
            pooled = self._pooled(before_pooling(tokens := norm(tokens)))
        if self.projection:
            pooled = nn.Dense(self.projection, use_bias=False, kernel_init=SMALL, name="projection")(pooled)
        return Encoding(pooled, _as_maps(tokens[:, self._prefix :]))

    @property
    def _prefix(self) -> int:
        return self.class_token + self.registers

    def _embedded(self, images: jax.Array) -> jax.Array:
        """The tokens are float32, and so the residual stream stays in float32 whatever `dtype` is."""
        maps = self.embed_patches("patches", self.as_pretrained(images), self.width, self.patch)
        counts = {"cls_token": int(self.class_token), "register_tokens": self.registers}
        prefix = [self.param(name, SMALL, (1, count, self.width)) for name, count in counts.items() if count]
        tokens = [*(jnp.tile(part, (len(images), 1, 1)) for part in prefix), jax.lax.collapse(maps, 1, 3)]
        embedded = jnp.concatenate(tokens, axis=1)
        if not self.rotary_base:
            embedded += self._positions(maps.shape[1])
        return layer_norm("norm_before", self.form.epsilon, embedded) if self.norm_before else embedded

    def _positions(self, grid: int) -> jax.Array:
        shape = *[1] * self.class_token, self.placed_prefix + self.trained_grid**2, self.width
        learned = self.param("position_embeddings", SMALL, shape).reshape(1, -1, self.width)
        maps = resized_positions(_as_maps(learned[:, self.placed_prefix :]), grid, antialias=self.antialias)
        unplaced = jnp.zeros((1, self._prefix - self.placed_prefix, self.width))
        parts = learned[:, : self.placed_prefix], unplaced, jax.lax.collapse(maps, 1, 3)
        return jnp.concatenate([part for part in parts if part.size], axis=1)

    def _block(self, number: int, grid: int, **options: Any) -> Block:
        if base := self.rotary_base:
            options["rotate"] = functools.partial(
                rotated, heads=self.form.heads, prefix=self._prefix, grid=grid, base=base
            )
        kind = nn.remat(Block) if self.gradient_checkpointing and number < self.depth - 1 else Block
        return kind(**self.layer_options(), **options, name=f"block{number}")

    def _pooled(self, tokens: jax.Array) -> jax.Array:
        patches = tokens[:, self._prefix :]
        if self.pooling == "attention":
            return _AttentionPooling(**self.layer_options(), name="head")(patches)
        return jnp.mean(jnp.stack([reduce(patches, axis=1) for reduce in _REDUCTIONS[self.pooling]]), axis=0)

    @nn.nowrap
    def _on_patches(self, function: MapsToMaps, tokens: jax.Array) -> jax.Array:
        maps = _as_maps(tokens[:, self._prefix :])
        if (changed := function(maps)) is maps:
            return tokens
        patches = jax.lax.collapse(changed, 1, 3)
        return jnp.concatenate([tokens[:, : self._prefix], patches], axis=1) if self._prefix else patches


class _AttentionPooling(Layers):
    """One learned query attends to all tokens, and an MLP with a shortcut follows."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        batch, _, width = tokens.shape
        project = self.dense("query_key_value", 3 * width)
        query = jnp.tile(project(self.param("probe", SMALL, (1, 1, width)))[..., :width], (batch, 1, 1))
        _, key, value = jnp.split(project(tokens), 3, axis=-1)
        pooled = self.dense("output", width)(self.attend(query, key, value)).astype(jnp.float32)
        return (pooled + self.mlp(pooled))[:, 0]


def _as_maps(patch_tokens: jax.Array) -> jax.Array:
    batch, count, width = patch_tokens.shape
    return patch_tokens.reshape(batch, math.isqrt(count), math.isqrt(count), width)
