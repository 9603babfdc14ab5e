"""The Jensen-Shannon divergence, and SCDA's PDD, which averages it over pairs of images of the same class."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.blocks import map_in_blocks
from uda_jax.losses.rows import (
    as_rows,
    check_above_zero,
    check_same_shape,
    global_rows,
    global_sum,
    labelled_rows,
    log_probabilities,
    masked_domains,
    masked_rows,
    one_per_row,
    replicated,
)
from uda_jax.losses.sampling import NUM_PAIRS, can_draw, draw_groups, draw_pairs

_LEAST_PROBABILITY = 1e-15  # A smaller one adds nothing, and the square of a ratio of two must not overflow.


def js_divergence(
    logits_p: ArrayLike, logits_q: ArrayLike, *, mask: ArrayLike | None = None, axis_name: Hashable | None = None
) -> jax.Array:
    """The Jensen-Shannon divergence between two predictions, row by row, in nats.

    With `p = softmax(logits_p)`, `q = softmax(logits_q)` and `m = (p + q) / 2`:

        JS(p, q) = (KL(p ‖ m) + KL(q ‖ m)) / 2

    Args:
        logits_p: `[..., classes]`.
        logits_q: The same shape as `logits_p`.
        mask: `[...]`, true for real rows. The others give 0.
        axis_name: Has no effect. The rows are independent, so each device gets the values of its own rows.

    Returns:
        `[...]`, between 0 and log 2.

    Example:
        >>> certain = jnp.array([[99.0, 0.0]])
        >>> round(float(js_divergence(certain, -certain)[0]), 4)
        0.6931

    Reference:
        Lin, "Divergence Measures Based on the Shannon Entropy", IEEE Transactions on Information Theory, 1991.
    """
    del axis_name
    logits_p, mask = masked_rows("logits_p", logits_p, "mask", mask, any_rank=True)
    check_same_shape("logits_q", logits_q, "logits_p", logits_p)
    logits_q, _ = masked_rows("logits_q", logits_q, "mask", mask, any_rank=True)
    return jnp.where(mask, _js(log_probabilities(logits_p), log_probabilities(logits_q)), 0)


def prediction_distribution_discrepancy(
    source_logits: ArrayLike,
    source_labels: ArrayLike,
    target_logits: ArrayLike,
    *,
    temperature: ArrayLike = 10.0,
    threshold: ArrayLike = 0.8,
    key: jax.Array | None = None,
    num_pairs: int = NUM_PAIRS,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """SCDA's prediction distribution discrepancy, PDD (Eq. 2, 3 and 6).

    With `q = softmax(logits / T)`:

        intra = T² · mean JS(q_i, q_j) over source rows i < j with the same label
        inter = T² · mean JS(q_i, q_j) over source rows i and confident target rows j whose argmax is i's label

    A term with no pairs is 0. The classifier should maximise both terms and the feature extractor should minimise
    them, so compute the logits from `reverse_gradient(features)` and subtract the terms from the loss.

    Args:
        source_logits: `[..., classes]`.
        source_labels: `[...]`, integers. A row whose label is no class, such as -1 or 255, is ignored.
        target_logits: `[..., classes]`.
        temperature: `T`, above 0.
        threshold: A target row is confident if its largest probability, at temperature 1, is at least this.
        key: A random key. With it, each term is an unbiased estimate from a sample of its pairs. The pairs are drawn
            within each class, and a class gets the share of the sample that it has of all pairs.
        num_pairs: The size of each term's sample.
        source_mask: `[...]`, true for real rows.
        target_mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split. Pairs are formed across devices.

    Returns:
        The scalars `(intra, inter)`.

    Example:
        >>> source = jnp.array([[4.0, 0.0], [2.0, 0.0]])
        >>> target = jnp.array([[3.0, 0.0], [0.0, 3.0]])
        >>> intra, inter = prediction_distribution_discrepancy(source, jnp.array([0, 0]), target)
        >>> round(float(intra), 2), round(float(inter), 2)
        (0.12, 0.03)

    Reference:
        Li et al., "Semantic Concentration for Domain Adaptation", ICCV 2021.
    """
    source_logits, target_logits, source_mask, target_mask = masked_domains(
        "logits", source_logits, target_logits, source_mask, target_mask
    )
    source_labels = one_per_row("source_labels", source_labels, "source_logits", source_logits)
    _, source_mask = labelled_rows(source_logits, source_mask, source_labels, source_logits.shape[-1])
    check_above_zero("temperature", temperature)
    odds = jnp.exp(target_logits - jnp.max(target_logits, axis=-1, keepdims=True))
    confident = target_mask & (1 / jnp.sum(odds, axis=-1) >= threshold)
    source = _Rows.of(source_logits, source_labels, source_mask)
    target = _Rows.of(target_logits, jnp.argmax(target_logits, axis=-1), confident)

    # The counts are floats, because two maps already have more pairs than int32 can hold.
    sources, targets = global_sum((source.class_sizes(), target.class_sizes()), axis_name)
    intra_pairs, inter_pairs = sources * (sources - 1) / 2, sources * targets
    if key is not None and can_draw(num_pairs, source_mask, target_mask):
        source, target = source.gathered(axis_name), target.gathered(axis_name)
        intra_key, inter_key = jax.random.split(key)
        intra = replicated(_sampled_js(intra_key, source, None, intra_pairs, num_pairs, temperature), axis_name)
        inter = replicated(_sampled_js(inter_key, source, target, inter_pairs, num_pairs, temperature), axis_name)
    else:
        intra, inter = _summed_js(source, target, temperature, axis_name)
        intra, inter = intra / jnp.maximum(jnp.sum(intra_pairs), 1), inter / jnp.maximum(jnp.sum(inter_pairs), 1)
    return jnp.square(temperature) * intra, jnp.square(temperature) * inter


class _Rows(NamedTuple):
    """One domain's rows, and the class within which each is paired."""

    logits: jax.Array  # [rows, classes]
    labels: jax.Array  # [rows], and -1 for a row that is in no pair.

    @classmethod
    def of(cls, logits: jax.Array, labels: jax.Array, mask: jax.Array) -> "_Rows":
        logits, labels, mask = as_rows(logits, labels, mask=mask)
        return cls(logits, jnp.where(mask, labels.astype(int), -1))

    def members(self) -> jax.Array:
        return jnp.arange(self.logits.shape[1])[:, None] == self.labels

    def class_sizes(self) -> jax.Array:
        return jnp.bincount(self.labels + 1, length=self.logits.shape[1] + 1)[1:].astype(self.logits.dtype)

    def softened(self, temperature: ArrayLike, index: jax.Array | slice = slice(None)) -> jax.Array:
        """The log-probabilities of some rows. An ignored row may hold any values, so it is set to 0 first."""
        return log_probabilities(jnp.where(self.labels[index, None] >= 0, self.logits[index], 0) / temperature)

    def gathered(self, axis_name: Hashable | None) -> "_Rows":
        return _Rows(global_rows(self.logits, axis_name), global_rows(self.labels, axis_name))


def _sampled_js(
    key: jax.Array, source: _Rows, target: _Rows | None, pairs: jax.Array, num_pairs: int, temperature: ArrayLike
) -> jax.Array:
    """Estimates the mean JS across the domains, or within the source if there is no target.

    `pairs` holds the number of such pairs in each class.
    """
    class_key, source_key, target_key = jax.random.split(key, 3)
    classes = draw_groups(class_key, pairs, num_pairs)
    first, second = draw_pairs(source_key, source.members(), classes, distinct=True)
    if target is not None:
        second = draw_pairs(target_key, target.members(), classes, distinct=False)[0]
    sample = _js(source.softened(temperature, first), (target or source).softened(temperature, second))
    return jnp.where(jnp.any(pairs > 0), jnp.mean(sample), 0)


def _summed_js(
    source: _Rows, target: _Rows, temperature: ArrayLike, axis_name: Hashable | None
) -> tuple[jax.Array, jax.Array]:
    """Sums JS over all pairs within the source, and over all pairs across the domains."""
    source, target = (_Rows(rows.softened(temperature), rows.labels) for rows in (source, target))
    all_source, all_target = source.gathered(axis_name), target.gathered(axis_name)
    # JS has one half for each row of a pair. Each device adds the halves of its own rows, so each is counted once.
    intra = _sum_of_halves(source, all_source)
    inter = _sum_of_halves(source, all_target) + _sum_of_halves(target, all_source)
    return global_sum((intra, inter), axis_name)


def _js(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    """Returns the Jensen-Shannon divergence between two distributions that are given as log-probabilities."""
    return (
        jnp.sum(jnp.exp(log_p) * _log_over_mean(log_p, log_q) + jnp.exp(log_q) * _log_over_mean(log_q, log_p), -1) / 2
    )


def _log_over_mean(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    """Returns `log(p / m)`, where `m = (p + q) / 2`.

    It is computed from `log q − log p`, which stays precise when p is close to q. Computing JS as a difference of
    entropies would lose that precision, and PDD multiplies the error by T².
    """
    gap = log_q - log_p
    q_ahead = jnp.where(gap > 0, gap, 0)
    return -q_ahead - jnp.log((1 + jnp.exp(jnp.where(gap > 0, -gap, gap))) / 2)  # On a CPU, log1p is far slower.


@jax.custom_jvp
def _sum_of_halves(rows: _Rows, partners: _Rows) -> jax.Array:
    """Sums the rows' halves of JS over their partners of the same class. The logits must be log-probabilities.

    The derivative is that of the whole JS with respect to `rows` alone. So it is right only once the partners'
    halves are added.
    """
    return jnp.sum(_halves(rows, partners))


@_sum_of_halves.defjvp
def _with_derivative(primals: tuple[_Rows, _Rows], tangents: tuple[_Rows, _Rows]) -> tuple[jax.Array, jax.Array]:
    # The derivative of JS with respect to log p is p · log(p / m) / 2, which the forward pass has already computed. So
    # the backward pass does not need to store or recompute a [row, row, class] array.
    halves = _halves(*primals)
    return jnp.sum(halves), jnp.sum(halves * tangents[0].logits)


def _halves(rows: _Rows, partners: _Rows) -> jax.Array:
    """Returns each row's half of JS, `p · log(p / m) / 2`, summed over its partners, as `[rows, classes]`."""
    p, q = (jnp.exp(logs).clip(min=_LEAST_PROBABILITY) for logs in (rows.logits, partners.logits.T))

    def sum_for_row(row: jax.Array, label: jax.Array) -> jax.Array:
        # This form of m / p keeps the precision when p is close to q, and needs no exponential for each pair. It is
        # exactly 1 for a row and itself, so that pair adds nothing.
        ratios = 1 + (q - row[:, None]) * (0.5 / row[:, None])
        return jnp.sum((partners.labels == label)[None] * jnp.log(ratios), axis=1)

    sums = map_in_blocks(sum_for_row, p, rows.labels, partners=q.shape[1], entries_per_pair=len(q))
    return jnp.where(rows.labels[:, None] >= 0, -p * sums / 2, 0)
