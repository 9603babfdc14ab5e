"""ResNet (He et al., CVPR 2016), in the form that torchvision and timm store: the stride is on the 3×3 convolution.

Modules carry the names that those weight files use, so loading them needs no table of names.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from uda_jax.models._layers import NO_ATTENTION, Attention, Backbone, Encoding, MapsToMaps, batch_norm


def _convolution(channels: int, size: int, stride: int, dtype: Any, name: str) -> nn.Conv:
    # Flax's "SAME" padding is lopsided at stride 2, and would shift every map against the pretrained weights.
    return nn.Conv(
        channels,
        (size, size),
        stride,
        padding=size // 2,
        use_bias=False,
        dtype=dtype,
        kernel_init=nn.initializers.variance_scaling(2, "fan_out", "normal"),
        name=name,
    )


class _Block(nn.Module):
    layers: tuple[tuple[int, int, int], ...]  # Each convolution's channels, size and stride.
    norm: Callable[[str], nn.Module]
    gate: MapsToMaps
    dtype: Any

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        maps = inputs
        for number, layer in enumerate(self.layers, start=1):
            maps = self.norm(f"bn{number}")(_convolution(*layer, self.dtype, f"conv{number}")(maps))
            if number < len(self.layers):
                maps = nn.relu(maps)
        stride = max(stride for _, _, stride in self.layers)
        if stride > 1 or inputs.shape[-1] != maps.shape[-1]:
            inputs = _convolution(maps.shape[-1], 1, stride, self.dtype, "downsample.0")(inputs)
            inputs = self.norm("downsample.1")(inputs)
        return nn.relu(inputs + self.gate(maps))


class ResNet(Backbone):
    """A ResNet without its classifier."""

    depths: tuple[int, ...] = (2, 2, 2, 2)  # Blocks at each of the four resolutions.
    bottleneck_blocks: bool = False

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        def norm(name: str) -> nn.Module:
            return batch_norm(train, dtype=self.dtype, axis_name=self.axis_name, name=name)

        maps = nn.relu(norm("bn1")(_convolution(64, 7, 2, self.dtype, "conv1")(images)))
        # jax2onnx would drop the pooling's own padding. After a ReLU, zeros do the same.
        maps = nn.max_pool(jnp.pad(maps, ((0, 0), (1, 1), (1, 1), (0, 0))), window_shape=(3, 3), strides=(2, 2))
        block = nn.remat(_Block) if self.gradient_checkpointing else _Block
        for level, depth in enumerate(self.depths):
            width = 64 * 2**level
            for index in range(depth):
                stride = 2 if level > 0 and index == 0 else 1
                layers = (
                    ((width, 1, 1), (width, 3, stride), (4 * width, 1, 1))
                    if self.bottleneck_blocks
                    else ((width, 3, stride), (width, 3, 1))
                )
                name = f"layer{level + 1}.{index}"
                maps = block(layers, norm, attention.in_block(name, layers[-1][0]), self.dtype, name=name)(maps)
        return Encoding(jnp.mean(attention.before_pooling(maps), axis=(1, 2), dtype=jnp.float32), maps)
