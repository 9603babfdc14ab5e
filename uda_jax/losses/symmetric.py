"""The two losses of SymNets, whose classifier has one head for each domain."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import (
    at_labels,
    labelled_rows,
    masked_domains,
    mean_of_rows,
    one_per_row,
    row_entropies,
    unbounded_log_probabilities,
)


def symmetric_classification(
    source_logits: ArrayLike,
    source_labels: ArrayLike,
    target_logits: ArrayLike,
    *,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The loss of SymNets' classifier. Both heads learn the classes, and each learns to score its own domain higher.

    Take one softmax over the logits of both heads. With `a` and `b` the total probabilities that it gives to the
    source head and to the target head:

        task = the sum of the two heads' own cross-entropies on the source
        domain = −mean_source log a − mean_target log b

    A mean over no rows is 0. Compute the logits from `stop_gradient(features)`.

    Args:
        source_logits: `[..., 2 · classes]`: the source head's logits, then the target head's.
        source_labels: `[...]`, integers. A row whose label is no class, such as -1 or 255, is ignored.
        target_logits: `[..., 2 · classes]`, in the same order.
        source_mask: `[...]`, true for real rows.
        target_mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        The scalars `(task, domain)`.

    Example:
        >>> task, domain = symmetric_classification(jnp.zeros((1, 6)), jnp.array([0]), jnp.zeros((1, 6)))
        >>> round(float(task), 3), round(float(domain), 3)  # 2 log 3 and 2 log 2
        (2.197, 1.386)

    Reference:
        Zhang et al., "Domain-Symmetric Networks for Adversarial Domain Adaptation", CVPR 2019.
    """
    source, target, source_mask, target_mask = masked_domains(
        "logits", source_logits, target_logits, source_mask, target_mask
    )
    labels = one_per_row("source_labels", source_labels, "source_logits", source)
    source, source_mask = labelled_rows(source, source_mask, labels, source.shape[-1] // 2)
    first, second = map(unbounded_log_probabilities, _heads(source))
    task = -mean_of_rows(at_labels(first + second, labels), source_mask, axis_name)
    log_a = jax.nn.logsumexp(_heads(unbounded_log_probabilities(source))[0], axis=-1)
    log_b = jax.nn.logsumexp(_heads(unbounded_log_probabilities(target))[1], axis=-1)
    return task, -mean_of_rows(log_a, source_mask, axis_name) - mean_of_rows(log_b, target_mask, axis_name)


def symmetric_confusion(
    source_logits: ArrayLike,
    source_labels: ArrayLike,
    target_logits: ArrayLike,
    *,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The loss of SymNets' feature extractor. Both heads should score a row equally, and the class should be certain.

    With `P` one softmax over the logits of both heads, `K` classes, and `a` and `b` the total probabilities that `P`
    gives to the source head and to the target head:

        category = −½ mean_source [log P_label + log P_{K + label}]
        domain = −½ mean_target [log a + log b]
        entropy = mean_target H(q),    q_k = P_k + P_{K + k}

    A mean over no rows is 0. Hold the classifier's parameters constant. SymNets increases the weight of the last
    two terms during training.

    Args:
        source_logits: `[..., 2 · classes]`: the source head's logits, then the target head's.
        source_labels: `[...]`, integers. A row whose label is no class, such as -1 or 255, is ignored.
        target_logits: `[..., 2 · classes]`, in the same order.
        source_mask: `[...]`, true for real rows.
        target_mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        The scalars `(category, domain, entropy)`.

    Example:
        >>> terms = symmetric_confusion(jnp.zeros((1, 6)), jnp.array([0]), jnp.zeros((1, 6)))
        >>> [round(float(term), 3) for term in terms]  # log 6, log 2 and log 3
        [1.792, 0.693, 1.099]

    Reference:
        Zhang et al., "Domain-Symmetric Networks for Adversarial Domain Adaptation", CVPR 2019.
    """
    source, target, source_mask, target_mask = masked_domains(
        "logits", source_logits, target_logits, source_mask, target_mask
    )
    labels = one_per_row("source_labels", source_labels, "source_logits", source)
    source, source_mask = labelled_rows(source, source_mask, labels, source.shape[-1] // 2)
    first, second = _heads(unbounded_log_probabilities(source))
    category = -mean_of_rows(at_labels(first + second, labels), source_mask, axis_name) / 2
    first, second = _heads(unbounded_log_probabilities(target))
    log_masses = jax.nn.logsumexp(first, axis=-1) + jax.nn.logsumexp(second, axis=-1)
    domain = -mean_of_rows(log_masses, target_mask, axis_name) / 2
    return category, domain, mean_of_rows(row_entropies(jnp.logaddexp(first, second)), target_mask, axis_name)


def _heads(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    classes, odd = divmod(rows.shape[-1], 2)
    if odd:
        raise ValueError(f"source_logits must have shape [..., 2 · classes], but has shape {rows.shape}.")
    return rows[..., :classes], rows[..., classes:]
