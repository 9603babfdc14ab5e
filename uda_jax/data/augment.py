"""From stored pixels to the network's input, on the device."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates

from uda_jax.data.settings import DataSettings
from uda_jax.imagenet import IMAGENET_MEAN, IMAGENET_STD

_CROP_TRIES = 10
# The limits of a warp of strength 1. The first two are logarithms, and a move is a share of the side.
_WARP_ZOOM, _WARP_ASPECT, _WARP_TURN, _WARP_SLANT, _WARP_MOVE = 0.45, 0.15, math.radians(10), 0.2, 0.06
_LARGEST_SIDE_FOR_PRODUCTS = 128  # The work of the products grows as the fourth power of the side.


def evaluation_view(pixels: jax.Array, settings: DataSettings) -> jax.Array:
    """The normalised centre of one image `[side, side, 3]`, or of each in a batch."""
    return _normalise(_centre(pixels, settings.image_size)) if settings.has_images else pixels


def training_view(pixels: jax.Array, key: jax.Array, settings: DataSettings) -> jax.Array:
    """One image `[side, side, 3]`, cropped, perhaps warped, shifted and mirrored, and normalised."""
    crop_key, flip_key, warp_key = jax.random.split(key, 3)
    if settings.crop == "random_resized":
        box = random_box(crop_key, settings.min_crop_area) * len(pixels)
        image = resized_crop(pixels, box, settings.image_size)
    else:
        image = _centre(pixels, settings.image_size).astype(jnp.float32)
    if settings.warp:
        image = warped(image, *random_warp(warp_key, settings.warp))
    if settings.shift:
        image = _shifted(image, jax.random.fold_in(warp_key, 1), settings.shift)
    image = _normalise(image)
    return jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image) if settings.flip else image


def changed_in_unit_range(inputs: jax.Array, change: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Applies `change` to normalised images while their values are from 0 to 1, or to features as they are."""
    if inputs.ndim != 4:
        return change(inputs)
    mean, std = (jnp.array(values, ndmin=4) for values in (IMAGENET_MEAN, IMAGENET_STD))
    return (change(inputs * std + mean) - mean) / std


def as_pixels(view: jax.Array) -> jax.Array:
    """Undoes the normalisation, so that a person can look at what the network sees."""
    pixels = 255 * (view * jnp.array(IMAGENET_STD, ndmin=view.ndim) + jnp.array(IMAGENET_MEAN, ndmin=view.ndim))
    return jnp.clip(jnp.round(pixels), 0, 255).astype(jnp.uint8)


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


def random_warp(key: jax.Array, strength: float) -> tuple[jax.Array, jax.Array]:
    """The matrix and the shift for `warped`: a zoom, a change of aspect, a turn, a slant and a move, each uniform."""
    limits = jnp.array([_WARP_ZOOM, _WARP_ASPECT, _WARP_TURN, _WARP_SLANT, _WARP_MOVE, _WARP_MOVE])
    zoom, aspect, turn, slant, *shift = strength * limits * jax.random.uniform(key, limits.shape, minval=-1)
    cos, sin = jnp.cos(turn), jnp.sin(turn)
    turned_and_slanted = jnp.array([[cos, -sin], [sin + slant * cos, cos - slant * sin]])
    return turned_and_slanted * jnp.exp(jnp.array([[zoom + aspect], [zoom - aspect]])), jnp.array(shift)


def warped(image: jax.Array, matrix: jax.Array, shift: jax.Array) -> jax.Array:
    """The pixel at `(y, x)` from the centre is read at `matrix · (y, x) + shift · side`, bilinearly. Outside is 0."""
    side = len(image)
    grid = jnp.indices((side, side)) - (side - 1) / 2
    down, across, moved = (column[:, None, None] for column in (*matrix.T, shift))
    places = down * grid[:1] + across * grid[1:] + moved * side + (side - 1) / 2
    on_tpu = sampled_by_products if side <= _LARGEST_SIDE_FOR_PRODUCTS else _sampled_by_gathers
    return jax.lax.platform_dependent(image, places, tpu=on_tpu, default=_sampled_by_gathers)


def sampled_by_products(image: jax.Array, places: jax.Array) -> jax.Array:
    """Samples with matrix products. That is far more arithmetic than a gather, but it is faster on a TPU."""
    rows, columns = jnp.maximum(1 - jnp.abs(places[..., None] - jnp.arange(len(image))[None, None, None]), 0)
    return jnp.sum(jnp.einsum("yxi,ijc->yxcj", rows, image) * columns[:, :, None], axis=-1)


def _sampled_by_gathers(image: jax.Array, places: jax.Array) -> jax.Array:
    return jax.vmap(lambda plane: map_coordinates(plane, list(places), order=1, mode="constant"), -1, -1)(image)


def _shifted(image: jax.Array, key: jax.Array, limit: int) -> jax.Array:
    """Moves the image by up to `limit` whole pixels along each axis. Its edges are repeated to fill the gap."""
    down, across = jax.random.randint(key, (2, 1), -limit, limit + 1) + jnp.arange(len(image))[None]
    return image.take(down.clip(min=0), axis=0, mode="clip").take(across.clip(min=0), axis=1, mode="clip")


def _centre(pixels: jax.Array, side: int) -> jax.Array:
    start = (pixels.shape[-2] - side) // 2
    return pixels[..., start : start + side, start : start + side, :]


def _normalise(pixels: jax.Array) -> jax.Array:
    return (pixels / 255 - jnp.array(IMAGENET_MEAN, ndmin=pixels.ndim)) / jnp.array(IMAGENET_STD, ndmin=pixels.ndim)
