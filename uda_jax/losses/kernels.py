"""Squared distances between the rows of a batch, and Gaussian kernels of them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.blocks import map_in_blocks
from uda_jax.losses.rows import centred, check_above_zero

SCALES = (0.125, 0.25, 0.5, 1, 2)

# Avoids a division by zero when all rows are the same.
_LEAST_BANDWIDTH = 1e-12


def map_distances(
    function: Callable[..., jax.Array], points: Sequence[jax.Array], mask: jax.Array, *per_row: jax.Array
) -> jax.Array:
    """Stacks the results of `function` for every row, without storing the distances of all pairs.

    Args:
        function: Takes the squared distances from one row to all rows, `[rows]`, for each array of `points`, and then
            that row's entry of each of `per_row`. The distances to a padding row are finite but have no meaning.
        points: Arrays of shape `[rows, width]`. Their widths may differ.
        mask: `[rows]`, true for real rows.
        per_row: Further arrays of shape `[rows]`, such as labels.
    """
    # Without centring, the subtraction below would lose all precision for rows that are far from the origin.
    points = [centred(rows, mask) for rows in points]
    norms, positions = [jnp.sum(jnp.square(rows), axis=-1) for rows in points], jnp.arange(len(mask))

    def of_row(position: jax.Array, *own: jax.Array) -> jax.Array:
        distances = []
        for row, rows, norm in zip(own[: len(points)], points, norms, strict=True):
            squared = jnp.sum(jnp.square(row)) + norm - 2 * jnp.matmul(row, rows.T, precision="highest")
            distances.append(jnp.where(positions == position, 0, jnp.maximum(squared, 0)))
        return function(*distances, *own[len(points) :])

    return map_in_blocks(of_row, positions, *points, *per_row, partners=len(mask))


def squared_distances(rows: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the squared distance between every two rows, as `[rows, rows]`."""
    return map_distances(lambda distances: distances, [rows], mask)


def bandwidth_for(parts: Sequence[jax.Array], masks: Sequence[jax.Array], given: ArrayLike | None = None) -> ArrayLike:
    """Returns `given`, or by default the mean squared distance over all ordered pairs of real rows, held constant.

    The rows of all `parts` are pooled. They are not joined into one array, because copying maps takes long.
    """
    if given is not None:
        if jnp.ndim(given) != 0:
            raise ValueError(f"bandwidth must be a scalar, but has shape {jnp.shape(given)}.")
        check_above_zero("bandwidth", given)
        return given
    # The mean squared distance equals twice the variance, which is cheaper to compute.
    pooled = list(zip(jax.lax.stop_gradient(parts), masks, strict=True))
    count = jnp.maximum(sum(jnp.sum(mask) for mask in masks), 1)
    mean = sum(jnp.matmul(mask.astype(rows.dtype), rows, precision="highest") for rows, mask in pooled) / count
    squares = sum(jnp.sum(jnp.where(mask[:, None], jnp.square(rows - mean), 0)) for rows, mask in pooled)
    return jnp.maximum(2 * squares / count, _LEAST_BANDWIDTH)


def gaussians(distances: jax.Array, scales: Sequence[float], bandwidth: ArrayLike) -> jax.Array:
    """Returns `Σ_scale exp(−distances / (2 · scale · bandwidth))`. The distances must already be squared."""
    factors = jnp.asarray(scales, distances.dtype)
    if factors.ndim != 1 or factors.size == 0:
        raise ValueError(f"scales must be a sequence of at least one number, but is {scales}.")
    for scale in scales:
        check_above_zero("scales", scale)
    factors = jnp.expand_dims(factors, range(1, 1 + distances.ndim))
    return jnp.sum(jnp.exp(-distances / (2 * factors * bandwidth)), axis=0)
