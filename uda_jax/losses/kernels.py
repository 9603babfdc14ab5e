"""Squared distances between the rows of a batch, and Gaussian kernels of them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.blocks import map_in_blocks
from uda_jax.losses.rows import centred, check_above_zero, mean_of_rows

SCALES = (0.125, 0.25, 0.5, 1, 2)

# Avoids a division by zero when all rows are the same.
_LEAST_BANDWIDTH = 1e-12


def map_distances(function: Callable[..., jax.Array], points: Sequence[jax.Array], mask: jax.Array) -> jax.Array:
    """Stacks `function(position, *distances)` for every row, without storing the distances of all pairs.

    Args:
        function: Takes a row's position, and for each array of `points` the squared distances from that row to all
            rows, `[rows]`. The distances that involve a padding row are finite but have no meaning.
        points: Arrays of shape `[rows, width]`. Their widths may differ.
        mask: `[rows]`, true for real rows.
    """
    # Without centring, the subtraction below would lose all precision for rows that are far from the origin.
    points = [centred(rows, mask) for rows in points]
    norms, positions = [jnp.sum(jnp.square(rows), axis=-1) for rows in points], jnp.arange(len(mask))

    def of_row(position: jax.Array, *own: jax.Array) -> jax.Array:
        distances = (
            jnp.sum(jnp.square(row)) + norm - 2 * jnp.matmul(row, rows.T, precision="highest")
            for row, rows, norm in zip(own, points, norms, strict=True)
        )
        return function(position, *(jnp.where(positions == position, 0, jnp.maximum(each, 0)) for each in distances))

    return map_in_blocks(of_row, positions, *points, partners=len(mask))


def squared_distances(rows: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the squared distance between every two rows, as `[rows, rows]`."""
    return map_distances(lambda position, distances: distances, [rows], mask)


def paired_distances(rows: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns the squared distances between `rows[first]` and `rows[second]`."""
    return jnp.sum(jnp.square(rows[first] - rows[second]), axis=-1)


def bandwidth_for(rows: jax.Array, mask: jax.Array, given: ArrayLike | None = None) -> ArrayLike:
    """Returns `given`, or by default the mean squared distance over all ordered pairs of real rows, held constant."""
    if given is not None:
        if jnp.ndim(given) != 0:
            raise ValueError(f"bandwidth must be a scalar, but has shape {jnp.shape(given)}.")
        check_above_zero("bandwidth", given)
        return given
    # The mean squared distance equals twice the variance, which is cheaper to compute.
    variance = mean_of_rows(jnp.sum(jnp.square(centred(rows, mask)), axis=-1), mask, None)
    return jax.lax.stop_gradient(jnp.maximum(2 * variance, _LEAST_BANDWIDTH))


def gaussians(distances: jax.Array, scales: Sequence[float], bandwidth: ArrayLike) -> jax.Array:
    """Returns `Σ_scale exp(−distances / (2 · scale · bandwidth))`. The distances must already be squared."""
    factors = jnp.asarray(scales, distances.dtype)
    if factors.ndim != 1 or factors.size == 0:
        raise ValueError(f"scales must be a sequence of at least one number, but is {scales}.")
    for scale in scales:
        check_above_zero("scales", scale)
    factors = jnp.expand_dims(factors, range(1, 1 + distances.ndim))
    return jnp.sum(jnp.exp(-distances / (2 * factors * bandwidth)), axis=0)
