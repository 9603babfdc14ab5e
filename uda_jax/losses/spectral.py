"""Losses on the singular values of a batch."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import (
    class_shares,
    global_mean,
    masked_domains,
    masked_rows,
    replicated,
    whole_batch,
    whole_domains,
)


def batch_spectral_penalty(
    source_features: ArrayLike,
    target_features: ArrayLike,
    *,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """BSP's penalty on the strongest direction of each domain's features.

    With `σ₁` the largest singular value of a matrix, which is neither centred nor divided by its number of rows:

        L = σ₁(source_features)² + σ₁(target_features)²

    Args:
        source_features: `[..., width]`.
        target_features: `[..., width]`.
        source_mask: `[...]`, true for real rows.
        target_mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar, which grows with the batch and the width. A domain with no real row adds 0.

    Example:
        >>> round(float(batch_spectral_penalty(jnp.array([[3.0, 0.0], [0.0, 1.0]]), jnp.ones((2, 2)))), 4)
        13.0

    Reference:
        Chen et al., "Transferability vs. Discriminability: Batch Spectral Penalization for Adversarial Domain
        Adaptation", ICML 2019.
    """
    source, target, _, _ = whole_domains(
        *masked_domains("features", source_features, target_features, source_mask, target_mask), axis_name
    )
    return replicated(_largest_squared_singular_value(source) + _largest_squared_singular_value(target), axis_name)


def batch_nuclear_norm(
    logits: ArrayLike,
    *,
    prior: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """BNM's nuclear norm of a batch's predictions.

        BNM = Σ (the singular values of softmax(logits)) / rows

    It is highest when the predictions are certain and varied, so subtract it from the loss. The authors' code divides
    by `min(rows, classes)`, which is the same unless there are more rows than classes. With a prior `π`, each class's
    column is first multiplied by `√(classes · π_k)`, so the value is highest when the class frequencies match `π`.

    Args:
        logits: `[..., classes]`.
        prior: `[classes]`, the expected class frequencies, as counts or proportions. It gets no gradient.
        mask: `[...]`, true for real rows. With no real row the result is 0.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar. Without a prior, it lies between 0 and 1.

    Example:
        >>> round(float(batch_nuclear_norm(jnp.array([[99.0, 0.0], [0.0, 99.0]]))), 4)
        1.0

    Reference:
        Cui et al., "Towards Discriminability and Diversity: Batch Nuclear-norm Maximization under Label Insufficient
        Situations", CVPR 2020.
    """
    logits, mask = masked_rows("logits", logits, "mask", mask)
    logits, mask = whole_batch(logits, mask=mask, axis_name=axis_name)
    p = jnp.where(mask[:, None], jax.nn.softmax(logits), 0)
    values = _singular_values(p if prior is None else p * jnp.sqrt(p.shape[1] * class_shares(prior, p))[None])
    # Singular values that are only rounding error are left out. Their singular vectors are arbitrary, so their gradient
    # would depend on the padding.
    significant = values > 10 * jnp.finfo(values.dtype).eps * values[:1]
    return replicated(global_mean(jnp.sum(jnp.where(significant, values, 0)), jnp.sum(mask), None), axis_name)


def _largest_squared_singular_value(matrix: jax.Array) -> jax.Array:
    """Returns the largest eigenvalue of the Gram matrix of the smaller side, or 0 for a matrix with no rows."""
    wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    return jnp.sum(_singular_values(jnp.matmul(wide, wide.T, precision="highest"))[:1])


def _singular_values(matrix: jax.Array) -> jax.Array:
    """Returns the singular values in descending order.

    The decomposition is the thin one, so it has only as many vectors as the smaller side is long. A Gram matrix would
    lose the small singular values to rounding. The vectors are not returned, because their derivatives are not finite
    when singular values are equal or 0.
    """
    return jnp.linalg.svd(matrix, full_matrices=False, compute_uv=False)
