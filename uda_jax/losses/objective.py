"""What the papers' complete objectives share: weighted terms, the cross-entropy and the usual ramp."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import (
    at_labels,
    labelled_rows,
    masked_rows,
    mean_of_rows,
    one_per_row,
    unbounded_log_probabilities,
)


class Term(NamedTuple):
    """One part of the loss. The loss is the sum of `weight * value` over all terms, and the log shows each `value`."""

    value: jax.Array
    weight: ArrayLike = 1.0


def total(terms: Mapping[str, Term]) -> jax.Array:
    return jnp.asarray(sum(term.value * term.weight for term in terms.values()))


def ramp(progress: jax.Array) -> jax.Array:
    """Returns `2 / (1 + e^(−10 · progress)) − 1`, which rises from 0 to 1 (Ganin and Lempitsky, ICML 2015)."""
    return jnp.tanh(5 * progress)


def checked_progress(progress: ArrayLike) -> jax.Array:
    """Catches a step number that is given in place of a share of the run, unless it is a traced float."""
    value = jnp.asarray(progress)
    if isinstance(progress, int | float):
        is_wrong = not 0 <= progress <= 1
    else:
        is_wrong = value.ndim != 0 or not (jnp.issubdtype(value.dtype, jnp.floating) or value.weak_type)
    if is_wrong:
        raise ValueError(f"progress must be one float from 0 to 1, such as step / steps, but is {progress}.")
    return value


def source_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, mask: ArrayLike | None, axis_name: Hashable | None, temperature: ArrayLike = 1
) -> jax.Array:
    """The mean cross-entropy over the real rows whose label is a class, or 0 if there are none."""
    logits, mask = masked_rows("source_logits", logits, "source_mask", mask)
    labels = one_per_row("source_labels", labels, "source_logits", logits)
    logits, mask = labelled_rows(logits, mask, labels, logits.shape[-1])
    return -mean_of_rows(at_labels(unbounded_log_probabilities(logits / temperature), labels), mask, axis_name)
