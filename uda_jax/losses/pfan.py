"""PFAN's complete objective, and the state that it carries from step to step.

Equation numbers refer to Chen et al., "Progressive Feature Alignment for Unsupervised Domain Adaptation", CVPR 2019.
"""

from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.adversarial import domain_cross_entropy
from uda_jax.losses.alignment import prototype_alignment
from uda_jax.losses.objective import Term, checked_progress, ramp, source_cross_entropy, total
from uda_jax.losses.prototypes import Prototypes, easy_to_hard, initialise, update
from uda_jax.losses.reversal import reverse_gradient
from uda_jax.losses.rows import as_rows, check_above_zero, labelled_rows, masked_domains, one_per_row

Select = Callable[..., tuple[jax.Array, jax.Array]]  # It is called as `easy_to_hard` is.

_MEAN_ALIGNMENT_SCALE = 100


class PfanState(NamedTuple):
    """What PFAN keeps between steps. It is a plain pytree whose shapes never change."""

    round: jax.Array  # The number of the current round, from 1. It is 0 before the first.
    source: Prototypes
    target: Prototypes


def pfan_state(num_classes: int, width: int) -> PfanState:
    """Returns the state before the first round, for features of this width. It has no prototypes yet.

    Example:
        >>> pfan_state(num_classes=3, width=16).source.centres.shape
        (3, 16)
    """
    # Each domain gets arrays of its own, so that the state can be donated to a jitted step.
    source, target = (initialise(jnp.zeros((0, width)), jnp.zeros(0, int), num_classes) for _ in range(2))
    return PfanState(jnp.int32(0), source, target)


def pfan_round(
    state: PfanState,
    source_features: ArrayLike,
    source_labels: ArrayLike,
    target_features: ArrayLike,
    *,
    select: Select = easy_to_hard,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[PfanState, jax.Array, jax.Array]:
    """Begins the next round: selects the easy target rows, and computes both domains' prototypes anew (Eq. 1 to 6).

    Call it 20 times, at equal intervals from the end of pretraining on.

    Args:
        state: From `pfan_state`, or from the last step.
        source_features: `[..., width]`, of the whole source, or of a sample that has every class.
        source_labels: `[...]`. A label that is no class, such as -1 or 255, is ignored.
        target_features: `[..., width]`, of the whole target, or of a large sample.
        select: Labels and selects target rows. For another number of rounds, pass
            `functools.partial(prototypes.easy_to_hard, rounds=10)` both here and to `pfan_loss`.
        source_mask: `[...]`, true for real rows.
        target_mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        `(state, pseudo_labels, selected)`. The last two have the target's leading shape.

    Example:
        >>> state, labels, selected = pfan_round(pfan_state(2, 2), jnp.eye(2), jnp.arange(2), jnp.array([[1.0, 9.0]]))
        >>> int(state.round), labels.tolist(), selected.tolist()
        (1, [1], [True])
    """
    source, target, source_mask, target_mask = _checked(
        state, source_features, source_labels, target_features, source_mask, target_mask
    )
    number, num_classes = state.round + 1, len(state.source.centres)
    of_source = initialise(source, source_labels, num_classes, mask=source_mask, axis_name=axis_name)
    labels, selected = select(target, of_source, number, mask=target_mask, axis_name=axis_name)
    of_target = initialise(target, labels, num_classes, mask=selected & target_mask, axis_name=axis_name)
    return PfanState(number, of_source, of_target), labels, selected


def pfan_loss(
    state: PfanState,
    discriminator: Callable[[jax.Array], jax.Array],
    source_logits: ArrayLike,
    source_features: ArrayLike,
    source_labels: ArrayLike,
    target_features: ArrayLike,
    progress: ArrayLike,
    *,
    temperature: ArrayLike = 1.8,
    pretraining: float = 0.15,
    domain_weight: ArrayLike = 1.0,
    alignment_weight: ArrayLike = 1.0,
    select: Select = easy_to_hard,
    decay: ArrayLike | None = 0.7,
    adaptive: bool = True,
    reduction: Literal["sum", "mean"] = "mean",
    domain_mask: ArrayLike | None = None,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, tuple[PfanState, dict[str, Term]]]:
    """PFAN's whole loss (Eq. 12), to minimise with respect to all parameters, the discriminator's included.

        L = cross-entropy(logits / T) + ramp · (domain_weight · domain + alignment_weight · alignment)

    The ramp is 0 during pretraining, and then rises as `tanh(5 p)`, where `p` goes from 0 to 1 over the remaining
    steps. Pseudo-labels are used only for the prototypes, never in a cross-entropy. The defaults are those of the
    method `pfan`. docs/methods.md says where they depart from the paper, and why.

    Args:
        state: From `pfan_round`, or from the step before.
        discriminator: Maps features `[rows, width]` to logits for "source", `[rows]` or `[rows, 1]`. It gets the rows
            of both domains in one call, with the padding set to 0. The gradient is reversed below it.
        source_logits: `[..., classes]`, not yet divided by the temperature.
        source_features: `[..., width]`, with the same leading shape.
        source_labels: `[...]`. A row whose label is no class, such as -1 or 255, is ignored.
        target_features: `[..., width]`, with any leading shape.
        progress: The share of all training steps that are done, from 0 to 1.
        temperature: `T`, above 0.
        pretraining: The share of the steps in which only the cross-entropy counts.
        domain_weight: The final value of `λ`.
        alignment_weight: The final value of `γ`.
        select: As in `pfan_round`.
        decay: As in `prototypes.update`. None gives the paper's mean over the round.
        adaptive: Whether to align the accumulated prototypes. If not, those of this batch alone are aligned.
        reduction: `"mean"` gives 100 times the mean over classes and the width. The paper's `"sum"` grows with both,
            and can become much larger than the cross-entropy.
        domain_mask: `[...]`, true for the target rows that count in the domain term. By default all real rows do.
        source_mask: `[...]`, true for real rows.
        target_mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        `(loss, (state, terms))`, for `jax.grad` with `has_aux=True`. Keep the state for the next step. The terms are
        `cross_entropy`, `domain` and `alignment`. Each has a `value` and a `weight`, and the loss is the sum of their
        products.

    Example:
        >>> source, labels, target = jnp.eye(2), jnp.arange(2), 2 * jnp.eye(2)
        >>> state, _, _ = pfan_round(pfan_state(2, 2), source, labels, target)
        >>> loss, (state, terms) = pfan_loss(state, lambda rows: 0 * rows[:, 0], source, source, labels, target, 0.5)
        >>> round(float(terms["domain"].value), 3), round(float(terms["alignment"].value), 3)
        (1.386, 50.0)

    Reference:
        Chen et al., "Progressive Feature Alignment for Unsupervised Domain Adaptation", CVPR 2019.
    """
    check_above_zero("temperature", temperature)
    if not 0 <= pretraining < 1:
        raise ValueError(f"pretraining must be a share of the steps, at least 0 and below 1, but is {pretraining}.")
    weight = ramp(jnp.maximum(checked_progress(progress) - pretraining, 0) / (1 - pretraining))
    source, target, source_mask, target_mask = _checked(
        state, source_features, source_labels, target_features, source_mask, target_mask
    )
    num_classes = len(state.source.centres)
    if jnp.shape(source_logits) != (*source_mask.shape, num_classes):
        raise ValueError(
            f"source_logits must have shape {(*source_mask.shape, num_classes)}, for the rows of source_features and "
            f"the classes of the state, but has shape {jnp.shape(source_logits)}."
        )
    cross_entropy = source_cross_entropy(source_logits, source_labels, source_mask, axis_name, temperature)

    seen = target_mask
    if domain_mask is not None:
        seen &= one_per_row("domain_mask", domain_mask, "target_features", target).astype(bool)
    domain = _domain_term(discriminator, source, target, source_mask, seen, axis_name)

    def advance(old: Prototypes, rows: jax.Array, labels: ArrayLike, mask: jax.Array) -> tuple[Prototypes, Prototypes]:
        """Returns the prototypes to keep, which always move on because they label the target, and those to align."""
        new = update(old, rows, labels, mask=mask, axis_name=axis_name, decay=decay)
        return new, new if adaptive else initialise(rows, labels, num_classes, mask=mask, axis_name=axis_name)

    pseudo_labels, selected = select(target, state.source, state.round, mask=target_mask, axis_name=axis_name)
    kept_source, of_source = advance(state.source, source, source_labels, source_mask)
    kept_target, of_target = advance(state.target, target, pseudo_labels, selected & target_mask)
    alignment = (_MEAN_ALIGNMENT_SCALE if reduction == "mean" else 1) * prototype_alignment(
        of_source.centres, of_target.centres, mask=of_source.present & of_target.present, reduction=reduction
    )
    # In Eq. 12 the ramp also scales the discriminator's own gradient.
    terms = {
        "cross_entropy": Term(cross_entropy),
        "domain": Term(domain, weight * domain_weight),
        "alignment": Term(alignment, weight * alignment_weight),
    }
    return total(terms), (PfanState(state.round, kept_source, kept_target), terms)


def _domain_term(
    discriminator: Callable[[jax.Array], jax.Array],
    source: jax.Array,
    target: jax.Array,
    source_mask: jax.Array,
    target_mask: jax.Array,
    axis_name: Hashable | None,
) -> jax.Array:
    """Eq. 11, which adds the two domains' mean cross-entropies."""
    (source, source_mask), (target, target_mask) = as_rows(source, mask=source_mask), as_rows(target, mask=target_mask)
    scores = discriminator(reverse_gradient(jnp.concatenate([source, target])))
    return 2 * domain_cross_entropy(
        *jnp.split(scores, [len(source)]), source_mask=source_mask, target_mask=target_mask, axis_name=axis_name
    )


def _checked(
    state: PfanState,
    source_features: ArrayLike,
    source_labels: ArrayLike,
    target_features: ArrayLike,
    source_mask: ArrayLike | None,
    target_mask: ArrayLike | None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Like `masked_domains`. It also checks the state's width, and masks the source rows whose label is no class."""
    source, target, source_mask, target_mask = masked_domains(
        "features", source_features, target_features, source_mask, target_mask
    )
    num_classes, width = state.source.centres.shape
    if source.shape[-1] != width:
        raise ValueError(
            f"source_features must have the state's width, {width}, but has shape {source.shape}. "
            f"Make the state with pfan_state({num_classes}, {source.shape[-1]})."
        )
    labels = one_per_row("source_labels", source_labels, "source_features", source)
    source, source_mask = labelled_rows(source, source_mask, labels, num_classes)
    return source, target, source_mask, target_mask
