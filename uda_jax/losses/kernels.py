"""Squared distances between all rows of a batch, and Gaussian kernels of them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import centred, check_above_zero, mean_of_rows

SCALES = (0.125, 0.25, 0.5, 1, 2)

# Guards the division when all rows are the same.
_LEAST_BANDWIDTH = 1e-12


def squared_distances(rows: jax.Array, mask: jax.Array) -> jax.Array:
    """`[rows, rows]`, from one matrix product. The entries of padding are finite and mean nothing."""
    rows = centred(rows, mask)  # Far from the origin, the subtraction below would cancel every digit.
    products = jnp.matmul(rows, rows.T, precision="highest")
    norms = jnp.sum(jnp.square(rows), axis=-1)
    return jnp.where(jnp.eye(len(rows), dtype=bool), 0, jnp.maximum(norms[:, None] + norms - 2 * products, 0))


def bandwidth_for(rows: jax.Array, mask: jax.Array, given: ArrayLike | None = None) -> ArrayLike:
    """`given`, or else the mean squared distance over all ordered pairs of real rows, held constant."""
    if given is not None:
        if jnp.ndim(given) != 0:
            raise ValueError(f"bandwidth must be a scalar, but has shape {jnp.shape(given)}.")
        check_above_zero("bandwidth", given)
        return given
    # That mean is twice the variance, which needs no pairs.
    variance = mean_of_rows(jnp.sum(jnp.square(centred(rows, mask)), axis=-1), mask, None)
    return jax.lax.stop_gradient(jnp.maximum(2 * variance, _LEAST_BANDWIDTH))


def gaussians(distances: jax.Array, scales: Sequence[float], bandwidth: ArrayLike) -> jax.Array:
    """`Σ_scale exp(−distances / (2 · scale · bandwidth))`, for squared distances."""
    factors = jnp.asarray(scales, distances.dtype)
    if factors.ndim != 1 or factors.size == 0:
        raise ValueError(f"scales must be a sequence of at least one number, but is {scales}.")
    for scale in scales:
        check_above_zero("scales", scale)
    factors = jnp.expand_dims(factors, range(1, 1 + distances.ndim))
    return jnp.sum(jnp.exp(-distances / (2 * factors * bandwidth)), axis=0)
