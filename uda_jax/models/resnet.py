"""ResNet (He et al., CVPR 2016), in the form that torchvision and timm store: the stride is on the 3×3 convolution.

The modules have the same names as in those weight files, so no names need translating when the weights are loaded.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from uda_jax.models.convolutions import convolve, convolve_on_cpu, max_pool, max_pool_on_cpu
from uda_jax.models.layers import NO_ATTENTION, Attention, Backbone, Encoding, MapsToMaps, batch_norm

RESNETS: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": (2, 2, 2, 2), "bottleneck_blocks": False},
    "resnet34": {"depths": (3, 4, 6, 3), "bottleneck_blocks": False},
    "resnet50": {"depths": (3, 4, 6, 3), "bottleneck_blocks": True},
    "resnet101": {"depths": (3, 4, 23, 3), "bottleneck_blocks": True},
    "resnet152": {"depths": (3, 8, 36, 3), "bottleneck_blocks": True},
}


class _Convolution(nn.Module):
    channels: int
    size: int
    stride: int
    dtype: DTypeLike
    on_cpu: bool

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        shape = self.size, self.size, maps.shape[-1], self.channels
        kernel = self.param("kernel", nn.initializers.variance_scaling(2, "fan_out", "normal"), shape)
        return (convolve_on_cpu if self.on_cpu else convolve)(
            maps.astype(self.dtype), kernel.astype(self.dtype), self.stride
        )


class _Block(nn.Module):
    layers: tuple[tuple[int, int, int], ...]  # Each convolution's channels, size and stride.
    convolution: Callable[..., nn.Module]
    norm: Callable[[str], nn.Module]
    gate: MapsToMaps

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        maps = inputs
        for number, layer in enumerate(self.layers, start=1):
            maps = self.norm(f"bn{number}")(self.convolution(*layer, f"conv{number}")(maps))
            if number < len(self.layers):
                maps = nn.relu(maps)
        stride = max(stride for _, _, stride in self.layers)
        if stride > 1 or inputs.shape[-1] != maps.shape[-1]:
            inputs = self.convolution(maps.shape[-1], 1, stride, "downsample.0")(inputs)
            inputs = self.norm("downsample.1")(inputs)
        return nn.relu(inputs + self.gate(maps))


class ResNet(Backbone):
    """A ResNet without its classifier."""

    depths: tuple[int, ...] = (2, 2, 2, 2)  # The number of blocks at each of the four resolutions.
    bottleneck_blocks: bool = False

    @nn.nowrap
    def blocks(self) -> list[tuple[str, ...]]:
        levels = enumerate(self.depths, start=1)
        return [("conv1", "bn1"), *((f"layer{level}.{index}",) for level, depth in levels for index in range(depth))]

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        on_cpu = self.on_one_cpu and jnp.dtype(self.dtype) == jnp.float32

        def convolution(channels: int, size: int, stride: int, name: str) -> nn.Module:
            return _Convolution(channels, size, stride, self.dtype, on_cpu, name=name)

        def norm(name: str) -> nn.Module:
            return batch_norm(train, dtype=self.dtype, axis_name=self.axis_name, name=name)

        maps = nn.relu(norm("bn1")(convolution(64, 7, 2, "conv1")(images)))
        maps = (max_pool_on_cpu if on_cpu else max_pool)(maps)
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
                maps = block(layers, convolution, norm, attention.in_block(name, layers[-1][0]), name=name)(maps)
        return Encoding(jnp.mean(attention.before_pooling(maps), axis=(1, 2), dtype=jnp.float32), maps)
