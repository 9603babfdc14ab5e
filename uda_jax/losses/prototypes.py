"""PFAN's prototypes and selection. `uda_jax.prototypes` gives their public names.

Equation numbers refer to Chen et al., "Progressive Feature Alignment for Unsupervised Domain Adaptation", CVPR 2019.
"""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import (
    as_rows,
    check_above_zero,
    directions,
    global_sum,
    labelled_rows,
    masked_rows,
    one_per_row,
    whole_batch,
)

_EXACT = jax.lax.Precision.HIGHEST  # Similarities are compared with thresholds near 1, which bfloat16 cannot resolve.


class Prototypes(NamedTuple):
    """One domain's prototypes during a round. It is a plain pytree, to keep in your train state."""

    centres: jax.Array  # [classes, width]: the global prototypes, c. Zero for a class that is not present.
    present: jax.Array  # [classes]: whether the class has a prototype.
    running_means: jax.Array  # [classes, width]: the mean of this round's local prototypes, c̄.
    counts: jax.Array  # [classes]: the number of local prototypes in that mean.


class Selection(NamedTuple):
    """The result of `select`, with one entry for each target row. A masked row has the label 0 and similarity -1."""

    labels: jax.Array  # The class of the most similar source prototype.
    similarities: jax.Array  # The cosine similarity to that prototype, ψ.
    selected: jax.Array  # Whether the row is selected.


def initialise(
    features: ArrayLike,
    labels: ArrayLike,
    num_classes: int,
    *,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Prototypes:
    """Returns the prototypes at the start of a round, which are each class's mean feature (Eq. 1 and 6).

    Args:
        features: `[..., width]`, of the whole source, or of the whole target.
        labels: `[...]`, from 0 to `num_classes - 1`. A row with any other label is left out.
        num_classes: A Python integer.
        mask: `[...]`, true for the rows to include, such as the selected ones.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Example:
        >>> source = initialise(jnp.array([[1.0, 0.0], [3.0, 0.0], [0.0, 5.0]]), jnp.array([0, 0, 1]), num_classes=3)
        >>> source.centres.tolist(), source.present.tolist()
        ([[2.0, 0.0], [0.0, 5.0], [0.0, 0.0]], [True, True, False])
    """
    features, mask = masked_rows("features", features, "mask", mask, axes="rows, ..., width")
    labels = one_per_row("labels", labels, "features", features)
    features, mask = labelled_rows(features, mask, labels, num_classes)
    features, labels, mask = as_rows(features, labels, mask=mask)
    members = (labels[:, None] == jnp.arange(num_classes)) & mask[:, None]
    sums = jnp.matmul(members.T.astype(features.dtype), features, precision=_EXACT)
    sums, sizes = global_sum((sums, jnp.sum(members, axis=0)), axis_name)
    centres = sums / jnp.maximum(sizes, 1)[:, None]
    return Prototypes(centres, sizes > 0, jnp.zeros_like(centres), jnp.zeros_like(sizes))


def threshold(number: ArrayLike, *, growth: ArrayLike = 0.8) -> jax.Array:
    """Returns the similarity that a target image needs to be selected in round `m` (Eq. 3).

        τ = sigmoid(μ (m + 1)) − 0.01

    Args:
        number: The round's number, `m`. The paper's Algorithm 1 counts from 1.
        growth: `μ`, which sets how fast the threshold rises.

    Example:
        >>> round(float(threshold(1)), 3)
        0.822
    """
    return jax.nn.sigmoid(growth * (jnp.asarray(number, jnp.float32) + 1)) - 0.01


def select(
    target_features: ArrayLike,
    source_prototypes: Prototypes,
    threshold: ArrayLike,
    *,
    floor: ArrayLike = 0.0,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Selection:
    """Labels each target row by its most similar source prototype, and selects it if `ψ ≥ threshold` (Eq. 2 and 4).

    Args:
        target_features: `[..., width]`.
        source_prototypes: From `initialise`. No row gets the label of a class that has no prototype.
        threshold: A scalar, `τ`.
        floor: The minimum fraction to select among the rows with each pseudo-label, even if they are below the
            threshold. The count is rounded up, the most similar rows are taken first, and rows that tie with the last
            one are selected too. The paper has no floor, so its selection can shrink as `τ` rises.
        mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split. `floor` applies to the global batch.

    Example:
        >>> source = initialise(jnp.eye(2), jnp.arange(2), num_classes=2)
        >>> selection = select(jnp.array([[9.0, 0.0], [3.0, 4.0]]), source, threshold=0.9)
        >>> selection.labels.tolist(), selection.selected.tolist()
        ([0, 1], [True, False])
    """
    features, mask = masked_rows("target_features", target_features, "mask", mask, axes="rows, ..., width")
    _check_width("target_features", features, source_prototypes)
    for name, value in (("threshold", threshold), ("floor", floor)):
        if jnp.ndim(value) != 0:
            raise ValueError(f"{name} must be a scalar, but has shape {jnp.shape(value)}.")
    cosines = jnp.matmul(directions(features), directions(source_prototypes.centres).T, precision=_EXACT)
    cosines = jnp.where(source_prototypes.present & mask[..., None], cosines, -2)
    labels, similarities = jnp.argmax(cosines, axis=-1), jnp.clip(jnp.max(cosines, axis=-1), -1, 1)
    mask &= jnp.any(source_prototypes.present)

    num_classes = len(source_prototypes.centres)
    all_labels, all_similarities, _ = whole_batch(
        jnp.where(mask, labels, num_classes), jax.lax.stop_gradient(similarities), mask=mask, axis_name=axis_name
    )
    cutoffs = _cutoffs(all_labels, all_similarities, num_classes, floor)
    within_floor = (labels[..., None] == jnp.arange(num_classes)) & (similarities[..., None] >= cutoffs)
    return Selection(labels, similarities, mask & ((similarities >= threshold) | jnp.any(within_floor, axis=-1)))


def easy_to_hard(
    target_features: ArrayLike,
    source_prototypes: Prototypes,
    number: ArrayLike,
    *,
    rounds: int = 20,
    floor: float = 0.8,
    growth: ArrayLike = 0.8,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Calls `select` with the threshold and the floor of one round, and returns the labels and the selected rows.

    Args:
        target_features: `[..., width]`.
        source_prototypes: From `initialise` or `update`.
        number: The round's number, from 1.
        rounds: The number of rounds.
        floor: The floor of the last round. It rises linearly from 0. The paper has none.
        growth: As in `threshold`.
        mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Example:
        >>> source, target = initialise(jnp.eye(2), jnp.arange(2), num_classes=2), jnp.array([[1.0, 9.0], [2.0, 4.0]])
        >>> [easy_to_hard(target, source, number)[1].tolist() for number in (1, 5, 20)]
        [[True, True], [True, False], [True, True]]
    """
    check_above_zero("rounds", rounds)
    needed, share = threshold(number, growth=growth), floor * jnp.asarray(number) / rounds
    labels, _, selected = select(
        target_features, source_prototypes, needed, floor=share, mask=mask, axis_name=axis_name
    )
    return labels, selected


def update(
    prototypes: Prototypes,
    features: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    decay: ArrayLike | None = None,
) -> Prototypes:
    """One step of adaptive prototype alignment (Eq. 7 and 8). For each class in the batch:

        c̄ ← the mean of this round's local prototypes, which are the class's mean feature in each batch
        c ← ρ² c̄ + (1 − ρ²) c,   with ρ = cos(c̄, c)

    A class that is absent from the batch keeps its prototype. A class that had no prototype gets `c̄`. The gradient
    flows only to `features`. Call this inside your loss function, pass the new `centres` to `prototype_alignment`, and
    keep the result for the next step.

    Args:
        prototypes: From `initialise`, or from the step before.
        features: `[..., width]`.
        labels: `[...]`: labels, or pseudo-labels.
        mask: `[...]`, true for the rows to include.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.
        decay: If it is given, `c̄ ← decay · c̄ + (1 − decay) · the local prototype`, and `c̄` starts the round at `c`.
            The gradient then has the same strength at every step. In the paper's mean, it fades as 1 / steps.

    Example:
        >>> start = initialise(jnp.array([[5.0, 0.0]]), jnp.array([0]), num_classes=1)
        >>> [round(x, 2) for x in update(start, jnp.array([[3.0, 4.0]]), jnp.array([0])).centres[0].tolist()]
        [4.28, 1.44]
    """
    old = jax.lax.stop_gradient(prototypes)
    local = initialise(features, labels, len(old.centres), mask=mask, axis_name=axis_name)
    _check_width("features", jnp.asarray(features), old)
    counts = old.counts + local.present
    step = local.present / jnp.maximum(counts, 1)
    before = old.running_means
    if decay is not None:
        step = local.present * jnp.where(old.present, 1 - jnp.asarray(decay), 1)
        before = jnp.where(old.counts[:, None] > 0, before, old.centres)
    running_means = before + step[:, None] * (local.centres - before)
    agreement = jnp.square(jnp.sum(directions(running_means) * directions(old.centres), axis=-1))
    share = jnp.where(local.present, jnp.where(old.present, agreement, 1), 0)[:, None]
    centres = share * running_means + (1 - share) * old.centres
    return Prototypes(centres, old.present | local.present, running_means, counts)


def _cutoffs(labels: jax.Array, similarities: jax.Array, num_classes: int, floor: ArrayLike) -> jax.Array:
    """Returns for each class the lowest similarity that the floor selects, or infinity if it selects no row."""
    sizes = jnp.sum(labels[:, None] == jnp.arange(num_classes), axis=0)
    # Rounding can put a product such as 0.3 · 10 just above a whole number, so it is reduced slightly before `ceil`.
    quotas = jnp.ceil(jnp.clip(floor, 0, 1) * sizes * (1 - 1e-6)).astype(sizes.dtype)
    _, negated = jax.lax.sort((labels, -similarities), num_keys=2)
    in_order = jnp.append(-negated, jnp.inf)
    return in_order[jnp.where(quotas > 0, jnp.cumsum(sizes) - sizes + quotas - 1, len(labels))]


def _check_width(name: str, features: jax.Array, prototypes: Prototypes) -> None:
    if features.shape[-1] != prototypes.centres.shape[-1]:
        raise ValueError(
            f"{name} must have the prototypes' width, {prototypes.centres.shape[-1]}, but has shape {features.shape}."
        )
