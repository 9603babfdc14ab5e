"""Losses that measure how much two classifier heads differ."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.blocks import map_in_blocks
from uda_jax.losses.rows import (
    LOG_ZERO,
    as_rows,
    at_labels,
    check_same_shape,
    masked_domains,
    masked_rows,
    mean_of_rows,
    unbounded_log_probabilities,
)


def margin_disparity_discrepancy(
    source_logits: ArrayLike,
    source_aux_logits: ArrayLike,
    target_logits: ArrayLike,
    target_aux_logits: ArrayLike,
    *,
    margin: ArrayLike = 4.0,
    offset: ArrayLike = 1e-6,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """MDD's loss, low when an auxiliary head agrees with the main head on the source and disagrees on the target.

    With `p_i` the probability that the auxiliary head gives to the main head's argmax:

        L = −margin · mean_source log p_i − mean_target log min(1 − p_i + offset, 1)

    A term with no rows is 0. The auxiliary head should minimise the loss and the feature extractor should maximise
    it, so compute the auxiliary logits from `reverse_gradient(features)`. The main head's logits get no gradient.

    Args:
        source_logits: `[..., classes]`, of the main head.
        source_aux_logits: The same shape, of the auxiliary head.
        target_logits: `[..., classes]`, of the main head.
        target_aux_logits: The same shape, of the auxiliary head.
        margin: The weight of the source's term.
        offset: Bounds a target row's cost at `−log offset`, as in Transfer-Learning-Library. With 0 the logarithm is
            exact. The cost then has no upper bound, but it is always finite.
        source_mask: `[...]`, true for real rows.
        target_mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar, at least 0.

    Example:
        >>> main, undecided = jnp.array([[1.0, 0.0]]), jnp.zeros((1, 2))
        >>> round(float(margin_disparity_discrepancy(main, undecided, main, undecided)), 3)  # 5 log 2
        3.466

    Reference:
        Zhang et al., "Bridging Theory and Algorithm for Domain Adaptation", ICML 2019.
    """
    source, target, source_mask, target_mask = masked_domains(
        "logits", source_logits, target_logits, source_mask, target_mask
    )
    check_same_shape("source_aux_logits", source_aux_logits, "source_logits", source)
    check_same_shape("target_aux_logits", target_aux_logits, "target_logits", target)
    if isinstance(offset, int | float) and not offset >= 0:
        raise ValueError(f"offset must be at least 0, but is {offset}.")
    source_aux, target_aux, _, _ = masked_domains(
        "aux_logits", source_aux_logits, target_aux_logits, source_mask, target_mask
    )

    agreement = at_labels(unbounded_log_probabilities(source_aux), jnp.argmax(source, axis=-1))
    disagreement = _log_probability_of_others(target_aux, jnp.argmax(target, axis=-1))
    disagreement = jnp.minimum(jnp.logaddexp(disagreement, jnp.log(offset)), 0)
    return -mean_of_rows(agreement, source_mask, axis_name) * margin - mean_of_rows(
        disagreement, target_mask, axis_name
    )


def classifier_discrepancy(
    first_logits: ArrayLike,
    second_logits: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """MCD's discrepancy between two heads' predictions for the same rows.

    With `p = softmax(first_logits)` and `q = softmax(second_logits)`:

        L = mean_ik |p_ik − q_ik|

    Args:
        first_logits: `[..., classes]`.
        second_logits: The same shape.
        mask: `[...]`, true for real rows. With no real row the result is 0.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar between 0 and `2 / classes`.

    Example:
        >>> float(classifier_discrepancy(jnp.array([[99.0, 0.0]]), jnp.zeros((1, 2))))
        0.5

    Reference:
        Saito et al., "Maximum Classifier Discrepancy for Unsupervised Domain Adaptation", CVPR 2018.
    """
    first, mask = masked_rows("first_logits", first_logits, "mask", mask)
    check_same_shape("second_logits", second_logits, "first_logits", first)
    second, _ = masked_rows("second_logits", second_logits, "mask", mask)
    return mean_of_rows(jnp.mean(jnp.abs(jax.nn.softmax(first) - jax.nn.softmax(second)), axis=-1), mask, axis_name)


def weight_overlap(first_kernel: ArrayLike, second_kernel: ArrayLike) -> jax.Array:
    """ATT's penalty, which pushes the first layers of its two labelling heads apart.

        Ω = Σ_ij |(W₁ W₂ᵀ)_ij| / inputs

    It is a function of parameters and not of a batch, so it takes neither a mask nor `axis_name`.

    Args:
        first_kernel: `W₁`, `[..., width]`. All leading dimensions are inputs, as in a convolution's kernel.
        second_kernel: `W₂`, the same shape.

    Returns:
        A scalar, at least 0.

    Example:
        >>> float(weight_overlap(jnp.eye(2), jnp.array([[1.0, -2.0], [0.0, 3.0]])))
        3.0

    Reference:
        Saito et al., "Asymmetric Tri-training for Unsupervised Domain Adaptation", ICML 2017.
    """
    first, mask = masked_rows("first_kernel", first_kernel, "", None, axes="inputs, ..., width")
    check_same_shape("second_kernel", second_kernel, "first_kernel", first)
    second, _ = masked_rows("second_kernel", second_kernel, "", None)
    first, second, _ = as_rows(first, second, mask=mask)
    overlaps = map_in_blocks(lambda row: jnp.sum(jnp.abs(row @ second.T)), first, partners=len(second))
    return jnp.sum(overlaps) / max(len(first), 1)


def _log_probability_of_others(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns `log(1 − softmax(logits)[label])` for each row.

    It sums the probabilities of the other classes, because the subtraction would round to 0 for a confident row.
    """
    classes = logits.shape[-1]
    if classes == 1:
        return jnp.full_like(logits[..., 0], LOG_ZERO)
    others = labels[..., None] != jnp.arange(classes)
    return jax.nn.logsumexp(jnp.where(others, unbounded_log_probabilities(logits), -jnp.inf), axis=-1)
