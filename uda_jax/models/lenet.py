"""LeNet, in the form that ADDA (Tzeng et al., CVPR 2017) and PFAN use on digits, and a variant for unlike domains."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from uda_jax.models.layers import EPSILON, MOMENTUM, NO_ATTENTION, Attention, Backbone, Encoding, batch_norm, linear
from uda_jax.models.lenet_convolutions import SIZE, convolve_and_pool, convolve_and_pool_on_cpu

_LUMA = (0.299, 0.587, 0.114)
_CHANNELS = (20, 50)
_LEAST_CONTRAST = 0.16  # A standard deviation of about 9 grey levels. It keeps a blank image's noise from growing.


class LeNet(Backbone):
    """Converts images to grey, then applies 20 and 50 filters of 5×5, each with 2×2 pooling, and 500 dense units."""

    normalised: bool = True  # Whether each layer has batch norm, which the papers' LeNet lacks.

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        def normalise(hidden: jax.Array, number: int) -> jax.Array:
            if self.normalised:
                hidden = batch_norm(train, dtype=self.dtype, axis_name=self.axis_name, name=f"bn{number}")(hidden)
            return hidden

        maps = _grey(images)
        for number, channels in enumerate(_CHANNELS, start=1):
            maps = normalise(_Convolution(channels, self.dtype, self.on_one_cpu, name=f"conv{number}")(maps), number)
            maps = nn.relu(attention.in_block(f"conv{number}", channels)(maps))
        flat = attention.before_pooling(maps).reshape(maps.shape[0], -1)
        hidden = nn.relu(normalise(linear(500, dtype=self.dtype, name="fc1")(flat), 3))
        return Encoding(hidden.astype(jnp.float32), maps)


class DigitsLeNet(Backbone):
    """A LeNet whose output does not depend on an image's brightness, its contrast, or whether its ink is dark or light.

    Each image is standardised, and the first filters' responses lose their sign. As in MSTN's code, each convolution is
    followed by a batch norm that treats the two domains separately.
    """

    @nn.nowrap
    def in_domains(
        self, images: jax.Array, is_target: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION
    ) -> Encoding:
        return self(images, train=train, attention=attention, is_target=is_target)

    @nn.compact
    def __call__(
        self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION, is_target: jax.Array | None = None
    ) -> Encoding:
        maps = jax.nn.standardize(_grey(images), axis=(1, 2), epsilon=_LEAST_CONTRAST**2)
        is_target = jnp.ones(len(images), bool) if is_target is None else is_target
        for number, channels in enumerate(_CHANNELS, start=1):
            maps = _Convolution(channels, self.dtype, self.on_one_cpu, number == 1, name=f"conv{number}")(maps)
            maps = _BatchNormByDomain(self.axis_name, name=f"bn{number}")(maps, is_target, train=train)
            maps = nn.relu(attention.in_block(f"conv{number}", channels)(maps))
        flat = attention.before_pooling(maps).reshape(maps.shape[0], -1)
        return Encoding(nn.relu(linear(500, dtype=self.dtype, name="fc1")(flat)).astype(jnp.float32), maps)


def _grey(images: jax.Array) -> Any:
    return sum(share * images[..., colour, None] for colour, share in enumerate(_LUMA))


class _Convolution(nn.Module):
    """An unpadded 5×5 convolution and 2×2 max pooling. The bias is added last."""

    channels: int
    dtype: DTypeLike
    on_one_cpu: bool
    unsigned: bool = False  # Whether the absolute values of the responses are pooled.

    @nn.compact
    def __call__(self, maps: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (SIZE, SIZE, maps.shape[-1], self.channels))
        bias = self.param("bias", nn.initializers.zeros, (self.channels,))
        maps, kernel, bias = (array.astype(self.dtype) for array in (maps, kernel, bias))
        on_cpu = self.on_one_cpu and jnp.dtype(self.dtype) == jnp.float32
        function = convolve_and_pool_on_cpu if on_cpu else convolve_and_pool
        return function(maps, kernel, unsigned=self.unsigned) + bias[None, None, None]


class _BatchNormByDomain(nn.Module):
    """Batch norm in which each domain is normalised with its own statistics. The scale and the bias are shared.

    Predictions are for target images, so the running statistics are the target's. While batches hold no target images,
    they are the source's.
    """

    axis_name: str | None

    @nn.compact
    def __call__(self, maps: jax.Array, is_target: jax.Array, *, train: bool) -> jax.Array:
        shape = maps.shape[-1:]
        scale, bias = self.param("scale", nn.initializers.ones, shape), self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, variance = running_mean.value[None], running_variance.value[None]
        if train:
            members, exact = jnp.stack([~is_target, is_target])[:, :, None], maps.astype(jnp.float32)
            by_image = jnp.ones((len(maps), 1)), exact.mean(axis=(1, 2)), jnp.square(exact).mean(axis=(1, 2))
            sums = [jnp.sum(members * each[None], axis=1) for each in by_image]
            counts, firsts, seconds = sums if self.axis_name is None else jax.lax.psum(sums, self.axis_name)
            means = firsts / counts.clip(min=1)
            variances = jnp.maximum(seconds / counts.clip(min=1) - jnp.square(means), 0)
            if not self.is_initializing():
                for running, (source, target) in ((running_mean, means), (running_variance, variances)):
                    latest = jnp.where(counts[1] > 0, target, source)
                    running.value = MOMENTUM * running.value + (1 - MOMENTUM) * latest
            mean, variance = (jnp.where(is_target[:, None], each[1:], each[:1]) for each in (means, variances))
        factor = scale[None] * jax.lax.rsqrt(variance + EPSILON)
        return (maps * factor[:, None, None] + (bias[None] - mean * factor)[:, None, None]).astype(maps.dtype)
