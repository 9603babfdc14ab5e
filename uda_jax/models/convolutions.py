"""Convolution and pooling, in two versions: XLA's own, and a faster one for a single CPU device.

Both give the same values in float32. The second exists because on a CPU, XLA's 1×1 convolutions and its kernel and
pooling gradients run at only a tenth to a half of the speed of a matrix product.

Feature maps are `[batch, height, width, channels]`. A kernel is `[size, size, channels in, channels out]`, with an odd
size. Each side of a map is padded with `size // 2` zeros.
"""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

# 3×3 convolutions use Winograd's algorithm F(4×4, 3×3) (Lavin and Gray, CVPR 2016), which needs 36 multiplications for
# a 4×4 tile instead of 144. It evaluates polynomials at these points and at infinity. They give less rounding error
# than the usual 0, ±1 and ±2.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_TILE, _WINDOW = 4, 6
_SMALLEST_SIDE = 6  # On smaller maps, transforming the kernel costs more time than the algorithm saves.
_TINY_SIDE = 4  # Up to this size, XLA's convolution or its gradient takes up to 80 times as long as a matrix product.
# With fewer channels, transforming the maps costs more time than the algorithm saves, unless the result is used twice,
# as it is in `_gradients`.
_FEWEST_CHANNELS = 128


def convolve(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    # "SAME" padding is asymmetric at stride 2. It would shift every map from where the pretrained weights expect it.
    padding = [(len(kernel) // 2,) * 2] * 2
    return jax.lax.conv_general_dilated(
        maps, kernel, (stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def max_pool(maps: jax.Array) -> jax.Array:
    """Applies 3×3 max pooling at stride 2. It pads with zeros, so the maps must not be negative, as after a ReLU."""
    return nn.max_pool(_zero_padded(maps), window_shape=(3, 3), strides=(2, 2))


@jax.custom_jvp
def max_pool_on_cpu(maps: jax.Array) -> jax.Array:
    return max_pool(maps)


@max_pool_on_cpu.defjvp
def _pool_by_index(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (maps,), (tangent,) = primals, tangents
    padded, pooled = _zero_padded(maps), max_pool(maps)
    batch, height, width, channels = maps.shape
    places = jnp.arange(padded.size).reshape(padded.shape)
    winners = jnp.zeros(pooled.shape, places.dtype)
    for y, x in itertools.product((2, 1, 0), repeat=2):  # In reverse order, so that a tie goes to the first position.
        window = (0, y, x, 0), (batch, y + height, x + width, channels), (1, 2, 2, 1)
        winners = jnp.where(jax.lax.slice(padded, *window) == pooled, jax.lax.slice(places, *window), winners)
    return pooled, _take(_zero_padded(tangent).ravel(), winners)


def _zero_padded(maps: jax.Array) -> jax.Array:
    return jnp.pad(maps, ((0, 0), (1, 1), (1, 1), (0, 0)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve_on_cpu(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    if len(kernel) == 1:
        return _pointwise(maps, kernel, stride)
    if _suits_tiles(maps, kernel, stride) and maps.shape[-1] >= _FEWEST_CHANNELS:
        return _in_tiles(maps, kernel)
    return _directly(maps, kernel, stride)


def _gradients(stride: int, inputs: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of `convolve_on_cpu` with respect to the maps and the kernel."""
    maps, kernel = inputs
    if _suits_tiles(maps, kernel, stride):
        # ⟨gradient, maps ∗ kernel⟩ = ⟨maps, gradient ∗ mirrored kernel⟩, so both gradients use the gradient's tiles.
        blocks = _transformed(_at_points(_TILE), _gathered(maps, _windows(maps, _TILE, _TILE, before=0)))
        of_kernel = _transformed(_at_points(3).T[::-1], blocks.swapaxes(1, 2) @ _tiles(gradient))
        return _in_tiles(gradient, kernel[::-1, ::-1].swapaxes(2, 3)), of_kernel.reshape(kernel.shape)
    size, rows = len(kernel), gradient.reshape(-1, gradient.shape[-1])
    if size == 1:
        forward, patches = _pointwise, maps[:, ::stride, ::stride]
    else:
        forward, patches = _directly, _patches(maps, size, stride)
    (of_maps,) = jax.linear_transpose(lambda maps: forward(maps, kernel, stride), maps)(gradient)
    # JAX's own rule multiplies the factors in the other order, which makes XLA transpose the gradient in memory.
    of_kernel = jax.lax.dot_general(patches.reshape(len(rows), -1), rows, (((0,), (0,)), ((), ())))
    return of_maps, of_kernel.reshape(kernel.shape)


convolve_on_cpu.defvjp(lambda maps, kernel, stride: (convolve_on_cpu(maps, kernel, stride), (maps, kernel)), _gradients)


def _pointwise(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return maps[:, ::stride, ::stride] @ kernel[0, 0]


def _directly(maps: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    if max(maps.shape[1:3]) > _TINY_SIDE:
        return convolve(maps, kernel, stride)
    flat = kernel.reshape(-1, kernel.shape[-1])
    rows = _patches(maps, len(kernel), stride).reshape(-1, len(flat)) @ flat
    return rows.reshape(*maps[:, ::stride, ::stride].shape[:3], -1)


def _patches(maps: jax.Array, size: int, stride: int) -> jax.Array:
    """Returns the pixels that the kernel covers, for each output position in turn."""
    return _gathered(maps, _windows(maps, size, stride, before=size // 2).reshape(size**2, -1).T)


def _suits_tiles(maps: jax.Array, kernel: jax.Array, stride: int) -> bool:
    return (len(kernel), stride) == (3, 1) and min(maps.shape[1:3]) >= _SMALLEST_SIDE


def _in_tiles(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    """Computes a 3×3 convolution at stride 1 with Winograd's algorithm."""
    batch, height, width, _ = maps.shape
    products = _tiles(maps) @ _transformed(_at_points(3), kernel)
    outputs = _transformed(_at_points(_TILE).T, products).reshape(-1, kernel.shape[-1])
    down, across = -(-height // _TILE), -(-width // _TILE)
    image, y, x = jnp.ogrid[:batch, :height, :width]
    places = (((y % _TILE * _TILE + x % _TILE) * batch + image) * down + y // _TILE) * across + x // _TILE
    return _take(outputs, places.ravel()).reshape(batch, height, width, -1)


def _tiles(maps: jax.Array) -> jax.Array:
    """Cuts the maps into overlapping 6×6 windows and applies Winograd's input transform: `[36, tiles, channels]`."""
    return _transformed(np.linalg.inv(_at_points(_WINDOW)).T, _gathered(maps, _windows(maps, _WINDOW, _TILE, before=1)))


def _at_points(terms: int) -> np.ndarray:
    """Returns the matrix that maps a polynomial's `terms` coefficients to its values at `_POINTS` and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _transformed(matrix: np.ndarray, squares: jax.Array) -> jax.Array:
    """Computes `matrix @ square @ matrix.T` for each square. The first axes of `squares` run over its positions."""
    both = jnp.asarray(np.kron(matrix, matrix), jnp.float32)
    return (both @ squares.reshape(both.shape[1], -1)).reshape(len(both), -1, squares.shape[-1])


def _windows(maps: jax.Array, size: int, stride: int, *, before: int) -> jax.Array:
    """Returns each window's indices into `_pixel_rows`, as `[size, size, batch, windows down, windows across]`."""
    batch, height, width, _ = maps.shape
    dy, dx, image, y, x = jnp.ogrid[:size, :size, :batch, 0:height:stride, 0:width:stride]
    y, x = y + dy - before, x + dx - before
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return jnp.where(inside, (image * height + y) * width + x, batch * height * width)


def _pixel_rows(maps: jax.Array) -> jax.Array:
    """Flattens the maps to one row for each pixel, and appends a row of zeros that stands for the padding."""
    return jnp.pad(maps.reshape(-1, maps.shape[-1]), ((0, 1), (0, 0)))


def _gathered(maps: jax.Array, indices: jax.Array) -> jax.Array:
    # There are two gathers because XLA would fuse a single one with the reshape that follows, and then copy one number
    # at a time.
    return jnp.concatenate([_take(_pixel_rows(maps), half.ravel()) for half in jnp.array_split(indices, 2)])


def _take(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
