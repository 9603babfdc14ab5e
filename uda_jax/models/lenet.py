"""LeNet, in the form that ADDA (Tzeng et al., CVPR 2017) and PFAN use on digits."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from uda_jax.models.layers import NO_ATTENTION, Attention, Backbone, Encoding, batch_norm, linear

_LUMA = (0.299, 0.587, 0.114)
_SIZE = 5


class LeNet(Backbone):
    """Converts images to grey, then applies 20 and 50 filters of 5×5, each with 2×2 pooling, and 500 dense units."""

    normalised: bool = True  # Whether each layer has batch norm, which the papers' LeNet lacks.

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        def normalise(hidden: jax.Array, number: int) -> jax.Array:
            if self.normalised:
                hidden = batch_norm(train, dtype=self.dtype, axis_name=self.axis_name, name=f"bn{number}")(hidden)
            return hidden

        maps: Any = sum(share * images[..., colour, None] for colour, share in enumerate(_LUMA))
        for number, channels in enumerate((20, 50), start=1):
            maps = normalise(_max_pool(_Convolution(channels, self.dtype, name=f"conv{number}")(maps)), number)
            maps = nn.relu(attention.in_block(f"conv{number}", channels)(maps))
        flat = attention.before_pooling(maps).reshape(maps.shape[0], -1)
        hidden = nn.relu(normalise(linear(500, dtype=self.dtype, name="fc1")(flat), 3))
        return Encoding(hidden.astype(jnp.float32), maps)


class _Convolution(nn.Module):
    """An unpadded 5×5 convolution, as the product of five image rows with a banded matrix.

    This needs more arithmetic than a convolution. It still halves the time of a step on a CPU, because XLA's
    convolutions are very slow there at these sizes.
    """

    channels: int
    dtype: Any

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        batch, side, _, depth = maps.shape
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (_SIZE, _SIZE, depth, self.channels))
        bias = self.param("bias", nn.initializers.zeros, (self.channels,))
        maps, kernel, bias = (array.astype(self.dtype) for array in (maps, kernel, bias))
        count = side - _SIZE + 1
        band = jnp.stack([jnp.pad(kernel, ((0, 0), (x, count - 1 - x), (0, 0), (0, 0))) for x in range(count)], axis=3)
        rows = maps.reshape(batch, side, side * depth)
        windows = jnp.concatenate([rows[:, y : y + count] for y in range(_SIZE)], axis=-1)
        products = windows.reshape(batch * count, -1) @ band.reshape(_SIZE * side * depth, -1)
        return products.reshape(batch, count, count, self.channels) + bias


def _max_pool(maps: jax.Array) -> jax.Array:
    """Applies 2×2 max pooling by comparisons. On a CPU, its gradient is much faster than that of `nn.max_pool`."""
    batch, side, _, channels = maps.shape
    half = side // 2
    rows = maps[:, : 2 * half, : 2 * half].reshape(batch, half, 2, 2 * half, channels)
    upper, lower = rows[:, :, 0], rows[:, :, 1]
    columns = jnp.where(upper >= lower, upper, lower).reshape(batch, half, half, 2, channels)
    left, right = columns[:, :, :, 0], columns[:, :, :, 1]
    return jnp.where(left >= right, left, right)
