"""From stored pixels to the network's input, on the device."""

import math

import jax
import jax.numpy as jnp

from uda_jax.data._datasets import DataSettings

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_CROP_TRIES = 10


def evaluation_view(pixels: jax.Array, settings: DataSettings) -> jax.Array:
    """The normalised centre of one image `[side, side, 3]`, or of each in a batch."""
    start = (pixels.shape[-2] - settings.image_size) // 2
    window = slice(start, start + settings.image_size)
    return _normalise(pixels[..., window, window, :])


def training_view(pixels: jax.Array, key: jax.Array, settings: DataSettings) -> jax.Array:
    """One image `[side, side, 3]`, cropped, perhaps mirrored, and normalised."""
    crop_key, flip_key = jax.random.split(key)
    if settings.crop == "random_resized":
        box = random_box(crop_key, settings.min_crop_area) * len(pixels)
        image = _normalise(resized_crop(pixels, box, settings.image_size))
    else:
        image = evaluation_view(pixels, settings)
    return jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image) if settings.flip else image


def random_box(key: jax.Array, min_area: float) -> jax.Array:
    """`[top, left, height, width]` within the unit square, distributed as in torchvision's RandomResizedCrop.

    That draws an area, and an aspect ratio between 3/4 and 4/3, until the box fits. Here all tries are drawn at once.
    """
    area_key, ratio_key, corner_key = jax.random.split(key, 3)
    area = jax.random.uniform(area_key, (_CROP_TRIES, 1), minval=min_area)
    log_ratio = jax.random.uniform(ratio_key, (_CROP_TRIES, 1), minval=math.log(3 / 4), maxval=math.log(4 / 3))
    sizes = jnp.sqrt(area * jnp.exp(log_ratio * jnp.array([[-1, 1]])))
    fits = jnp.all(sizes <= 1, axis=1)
    size = jnp.where(jnp.any(fits), sizes[jnp.argmax(fits)], 1)
    return jnp.concatenate([jax.random.uniform(corner_key, (2,)) * (1 - size), size])


def resized_crop(pixels: jax.Array, box: jax.Array, side: int) -> jax.Array:
    """Resamples `box`, in pixels, to `[side, side, 3]`.

    This is bilinear with antialiasing, as two matrix products, which accelerators run far faster than a gather.
    """
    scale = side / box[2:]
    return jax.image.scale_and_translate(
        pixels.astype(jnp.float32), (side, side, 3), (0, 1), scale, -box[:2] * scale, "linear", precision=None
    )


def _normalise(pixels: jax.Array) -> jax.Array:
    return (pixels / 255 - jnp.array(_IMAGENET_MEAN, ndmin=pixels.ndim)) / jnp.array(_IMAGENET_STD, ndmin=pixels.ndim)
