"""Distances between two domains' means and covariances."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import any_row, centred, masked_domains, mean_of_rows, replicated, whole_domains


def mean_discrepancy(
    source_features: ArrayLike,
    target_features: ArrayLike,
    *,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """DDC's loss: the squared distance between the two domains' mean features.

        L = ‖mean_i source_features[i] − mean_j target_features[j]‖²

    Args:
        source_features: `[..., width]`.
        target_features: `[..., width]`.
        source_mask: `[...]`, true for real rows.
        target_mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar; 0 if either domain has no real row.

    Example:
        >>> float(mean_discrepancy(jnp.array([[2.0, 4.0], [4.0, 4.0]]), jnp.zeros((3, 2))))
        25.0

    Reference:
        Tzeng et al., "Deep Domain Confusion: Maximizing for Domain Invariance", arXiv:1412.3474, 2014.
    """
    source, target, source_mask, target_mask = masked_domains(
        "features", source_features, target_features, source_mask, target_mask
    )
    gap = mean_of_rows(source, source_mask, axis_name) - mean_of_rows(target, target_mask, axis_name)
    return jnp.where(any_row(source_mask, axis_name) & any_row(target_mask, axis_name), jnp.sum(jnp.square(gap)), 0)


def correlation_alignment(
    source_features: ArrayLike,
    target_features: ArrayLike,
    *,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """Deep CORAL's loss: the squared distance between the two domains' covariances.

    With `C` the covariance of a domain's `n` rows, whose divisor is `n − 1`:

        L = ‖C_source − C_target‖²_F / (4 · width²)

    Args:
        source_features: `[..., width]`.
        target_features: `[..., width]`.
        source_mask: `[...]`, true for real rows.
        target_mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar; 0 if either domain has fewer than two real rows, and so no covariance.

    Example:
        >>> float(correlation_alignment(jnp.array([[-1.0], [1.0]]), jnp.array([[5.0], [5.0]])))
        1.0

    Reference:
        Sun and Saenko, "Deep CORAL: Correlation Alignment for Deep Domain Adaptation", ECCV Workshops 2016.
    """
    source, target, source_mask, target_mask = whole_domains(
        *masked_domains("features", source_features, target_features, source_mask, target_mask), axis_name
    )
    loss = jnp.mean(jnp.square(_covariance(source, source_mask) - _covariance(target, target_mask))) / 4
    return replicated(jnp.where((jnp.sum(source_mask) > 1) & (jnp.sum(target_mask) > 1), loss, 0), axis_name)


def _covariance(rows: jax.Array, mask: jax.Array) -> jax.Array:
    rows = centred(rows, mask)
    return jnp.matmul(rows.T, rows, precision="highest") / jnp.maximum(jnp.sum(mask) - 1, 1)
