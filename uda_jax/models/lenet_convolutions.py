"""LeNet's unpadded 5×5 convolution with 2×2 max pooling: XLA's own, and a faster version for a single CPU device.

Both give the same values in float32. Maps are `[batch, side, side, channels]`, and a kernel is
`[5, 5, channels in, channels out]`. With `unsigned`, the absolute values of the responses are pooled.
"""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

SIZE = 5


def convolve_and_pool(maps: jax.Array, kernel: jax.Array, *, unsigned: bool) -> jax.Array:
    responses = jax.lax.conv_general_dilated(maps, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return nn.max_pool(jnp.abs(responses) if unsigned else responses, (2, 2), (2, 2))


def convolve_and_pool_on_cpu(maps: jax.Array, kernel: jax.Array, *, unsigned: bool) -> jax.Array:
    """Uses only matrix products and comparisons. The batch is the last axis meanwhile, so that they vectorise well."""
    convolve = _by_patches if maps.shape[-1] == 1 else _by_frequencies
    corners = convolve(maps.transpose(1, 2, 3, 0), kernel, count=(maps.shape[1] - SIZE + 1) // 2)
    first, second, third, fourth = map(jnp.abs, corners) if unsigned else corners
    return _larger(_larger(first, second), _larger(third, fourth)).transpose(3, 0, 1, 2)


def _larger(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.where(first >= second, first, second)  # As in XLA's pooling, a tie's gradient goes to the first.


def _by_patches(maps: jax.Array, kernel: jax.Array, count: int) -> list[jax.Array]:
    """Returns the responses at the four corners of each pooling window, each as `[count, count, channels, batch]`.

    The four corners see one patch of 6×6 pixels between them, so one product with four shifted kernels gives them all.
    """
    side, batch = len(maps), maps.shape[-1]
    dy, dx, y, x = np.ogrid[: SIZE + 1, : SIZE + 1, : 2 * count : 2, : 2 * count : 2]
    patches = maps.reshape(-1, batch)[((y + dy) * side + x + dx).ravel()].reshape((SIZE + 1) ** 2, -1)
    filters = kernel[:, :, 0].transpose(2, 0, 1)
    shifted = [jnp.pad(filters, ((0, 0), (y, 1 - y), (x, 1 - x))) for y, x in itertools.product((0, 1), repeat=2)]
    responses = jnp.stack(shifted).reshape(-1, len(patches)) @ patches
    return [corner.transpose(1, 2, 0, 3) for corner in jnp.unstack(responses.reshape(4, -1, count, count, batch))]


def _by_frequencies(maps: jax.Array, kernel: jax.Array, count: int) -> list[jax.Array]:
    """Like `_by_patches`, for many channels. On maps of 12×12, the Fourier transform saves two thirds of the work."""
    of_maps, of_kernel, back = _transforms(len(maps), 2 * count)
    filters = np.kron(of_kernel, of_kernel) @ kernel.swapaxes(2, 3).reshape(SIZE**2, -1)
    spectra = _along_both_axes(of_maps, maps).reshape(len(filters), *maps.shape[2:])
    products = filters.reshape(len(filters), kernel.shape[3], -1) @ spectra
    responses = _along_both_axes(back, products.reshape(len(of_maps), len(of_maps), -1))
    rows = jnp.unstack(responses.reshape(count, 2, count, 2, *products.shape[1:]), axis=1)
    return [corner for row in rows for corner in jnp.unstack(row, axis=2)]


def _along_both_axes(matrix: np.ndarray, squares: jax.Array) -> jax.Array:
    """Applies `matrix` to the first axis of `squares` and then to the second. The other axes are flattened."""
    rows = (matrix @ squares.reshape(len(squares), -1)).reshape(len(matrix), len(squares), -1)
    return jnp.broadcast_to(matrix, (len(matrix), *matrix.shape)) @ rows


@functools.cache
def _transforms(side: int, count: int) -> list[np.ndarray]:
    """Returns A, B and C, for which `C @ (A @ row * (B @ filter))` is the first `count` responses of a row to a filter.

    A and B are the Fourier transform in real numbers, with the three real products that a complex product needs.
    """
    pairs = []
    for frequency in range(side // 2 + 1):
        cos, sin = (wave(2 * np.pi * frequency * np.arange(side) / side) for wave in (np.cos, np.sin))
        pairs += [(cos, cos), (sin, sin), (cos + sin, cos - sin)] if 2 * frequency % side else [(cos, cos)]
    of_row, of_filter = np.array(pairs)[:, 0], np.array(pairs)[:, 1, :SIZE]
    place, tap, response = np.ogrid[:side, :SIZE, :count]
    products = np.einsum("fp,ft->ptf", of_row, of_filter).reshape(side * SIZE, -1)
    back = np.linalg.lstsq(products, (place == response + tap).reshape(side * SIZE, -1))[0].T
    return [matrix.astype(np.float32) for matrix in (of_row, of_filter, back)]
