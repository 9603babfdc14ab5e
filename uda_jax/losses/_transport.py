"""The dual of optimal transport with an entropic penalty."""

import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses._rows import any_row, check_above_zero, global_rows, masked_rows, mean_of_rows, unsharded

# At the dual's maximum the exponentials average 1, so up to e¹⁵, three million, pairs the cap does not move it.
_LARGEST_EXPONENT = 15.0


def entropic_transport_dual(
    source_potentials: ArrayLike,
    target_potentials: ArrayLike,
    costs: ArrayLike,
    *,
    epsilon: ArrayLike = 1.0,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """ETD's estimate of the cost of moving one batch onto the other.

    With the potentials `u` and `v`:

        W = mean_i u_i + mean_j v_j − ε · mean_ij exp((u_i + v_j − costs_ij) / ε)

    The potentials should raise it, and whatever decides the costs should lower it. Beyond an exponent of 15 the
    exponential continues along its tangent, so that it neither overflows nor loses its gradient.

    Args:
        source_potentials: `[source rows]`.
        target_potentials: `[target rows]`.
        costs: `[source rows, target rows]`.
        epsilon: `ε`, above 0.
        source_mask: `[source rows]`, true for real rows.
        target_mask: `[target rows]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split. Each device then holds
            the costs from its own source rows to the target rows of *all* devices.

    Returns:
        A scalar; 0 if either domain has no real row.

    Example:
        >>> float(entropic_transport_dual(jnp.ones(2), jnp.full(4, 2.0), jnp.full((2, 4), 3.0), epsilon=0.5))
        2.5

    Reference:
        Li et al., "Enhanced Transport Distance for Unsupervised Domain Adaptation", CVPR 2020.
    """
    check_above_zero("epsilon", epsilon)
    source, source_mask = _masked_potentials("source", source_potentials, source_mask)
    target, target_mask = _masked_potentials("target", target_potentials, target_mask)
    pairs = source_mask[:, None] & global_rows(target_mask, axis_name)
    if jnp.shape(costs) != pairs.shape:
        raise ValueError(
            f"costs must have shape {pairs.shape}, [source rows, all target rows], but has shape {jnp.shape(costs)}."
        )
    costs = jnp.where(pairs, unsharded(jnp.asarray(costs)), 0)
    exponents = (source[:, None] + global_rows(target, axis_name) - costs) / epsilon
    penalty = mean_of_rows(_capped_exp(exponents).ravel(), pairs.ravel(), axis_name)
    potentials = mean_of_rows(source, source_mask, axis_name) + mean_of_rows(target, target_mask, axis_name)
    return jnp.where(any_row(pairs, axis_name), potentials - penalty * epsilon, 0)


def _masked_potentials(domain: str, potentials: ArrayLike, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    name, potentials = f"{domain}_potentials", jnp.asarray(potentials)
    if potentials.ndim != 1:
        raise ValueError(f"{name} must have shape [rows], but has shape {potentials.shape}.")
    column, mask = masked_rows(name, potentials[:, None], f"{domain}_mask", mask)
    return unsharded(column[:, 0]), unsharded(mask)


def _capped_exp(exponents: jax.Array) -> jax.Array:
    beyond = exponents > _LARGEST_EXPONENT
    tangent = math.exp(_LARGEST_EXPONENT) * (1 + exponents - _LARGEST_EXPONENT)
    return jnp.where(beyond, tangent, jnp.exp(jnp.where(beyond, 0, exponents)))
