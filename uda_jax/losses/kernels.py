"""Squared distances between all rows of a batch, and Gaussian kernels of them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import centred, check_above_zero, mean_of_rows

SCALES = (0.125, 0.25, 0.5, 1, 2)

# Avoids a division by zero when all rows are the same.
_LEAST_BANDWIDTH = 1e-12


def squared_distances(rows: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the squared distance between every two rows, as `[rows, rows]`, using one matrix product.

    The entries that involve a padding row are finite but have no meaning.
    """
    # Without centring, the subtraction below would lose all precision for rows that are far from the origin.
    rows = centred(rows, mask)
    products = jnp.matmul(rows, rows.T, precision="highest")
    norms = jnp.sum(jnp.square(rows), axis=-1)
    return jnp.where(jnp.eye(len(rows), dtype=bool), 0, jnp.maximum(norms[:, None] + norms - 2 * products, 0))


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
