"""The Jensen-Shannon divergence, and SCDA's PDD, which averages it over pairs of images of the same class."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import (
    check_above_zero,
    check_same_shape,
    global_mean,
    global_rows,
    labelled_rows,
    log_probabilities,
    masked_domains,
    masked_rows,
    one_per_row,
    unsharded,
)

# PDD is computed in blocks of about this many [row, row, class] entries. On a CPU, a block should fit in the
# processor's cache. An accelerator would be idle between small blocks, so its limit is set by memory instead: a block
# takes 512 MiB if the compiler stores it in full.
_CPU_BLOCK_ENTRIES = 2**19
_ACCELERATOR_BLOCK_ENTRIES = 2**27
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
        source_logits: `[source rows, classes]`.
        source_labels: `[source rows]`, integers. A row whose label is no class, such as -1 or 255, is ignored.
        target_logits: `[target rows, classes]`.
        temperature: `T`, above 0.
        threshold: A target row is confident if its largest probability, at temperature 1, is at least this.
        source_mask: `[source rows]`, true for real rows.
        target_mask: `[target rows]`, true for real rows.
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
    source_logits, source_mask = labelled_rows(source_logits, source_mask, source_labels, source_logits.shape[1])
    check_above_zero("temperature", temperature)
    source_logits, source_labels, source_mask, target_logits, target_mask = map(
        unsharded, (source_logits, source_labels, source_mask, target_logits, target_mask)
    )

    pseudo_labels = jnp.argmax(target_logits, axis=-1)
    confident = target_mask & (jnp.max(jax.nn.softmax(target_logits), axis=-1) >= threshold)
    positions = jnp.arange(len(source_labels))
    if axis_name is not None:
        positions += jax.lax.axis_index(axis_name) * len(source_labels)

    # Each device pairs its own source rows with the rows of all devices, so every pair is counted once.
    def pairs_with(labels: jax.Array, mask: jax.Array) -> jax.Array:
        same_class = source_labels[:, None] == global_rows(labels, axis_name)
        return same_class & source_mask[:, None] & global_rows(mask, axis_name)

    intra_pairs = pairs_with(source_labels, source_mask) & (positions[:, None] < global_rows(positions, axis_name))
    inter_pairs = pairs_with(pseudo_labels, confident)
    source = log_probabilities(source_logits / temperature)
    target = log_probabilities(target_logits / temperature)

    def discrepancy(partners: jax.Array, pairs: jax.Array) -> jax.Array:
        total = _sum_js_over_pairs(source, global_rows(partners, axis_name), pairs)
        return jnp.square(temperature) * global_mean(total, jnp.sum(pairs), axis_name)

    return discrepancy(source, intra_pairs), discrepancy(target, inter_pairs)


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
def _sum_js_over_pairs(rows: jax.Array, partners: jax.Array, pairs: jax.Array) -> jax.Array:
    """Sums `JS(rows[i], partners[j])` wherever `pairs[i, j]` is true. The inputs are log-probabilities."""
    return jnp.sum(_shares(rows, partners, pairs)) + jnp.sum(_shares(partners, rows, pairs.T))


@_sum_js_over_pairs.defjvp
def _with_derivative(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    # The derivative of JS with respect to log p is p · log(p / m) / 2, which the forward pass has already computed. So
    # the backward pass does not need to store or recompute a [row, row, class] array.
    rows, partners, pairs = primals
    of_rows, of_partners = _shares(rows, partners, pairs), _shares(partners, rows, pairs.T)
    return jnp.sum(of_rows) + jnp.sum(of_partners), jnp.sum(of_rows * tangents[0]) + jnp.sum(of_partners * tangents[1])


def _shares(rows: jax.Array, partners: jax.Array, pairs: jax.Array) -> jax.Array:
    """Returns each row's half of JS, `p · log(p / m) / 2`, summed over its partners, as `[rows, classes]`."""
    if len(rows) * partners.size <= _CPU_BLOCK_ENTRIES:
        return _shares_in_blocks(_CPU_BLOCK_ENTRIES, rows, partners, pairs)
    return jax.lax.platform_dependent(
        *(rows, partners, pairs),
        cpu=functools.partial(_shares_in_blocks, _CPU_BLOCK_ENTRIES),
        default=functools.partial(_shares_in_blocks, _ACCELERATOR_BLOCK_ENTRIES),
    )


def _shares_in_blocks(block_entries: int, rows: jax.Array, partners: jax.Array, pairs: jax.Array) -> jax.Array:
    # As in `_log_over_mean`, the ratio q / p keeps the precision. This form needs no exponential for each pair.
    rows, partners = (jnp.exp(logs).clip(min=_LEAST_PROBABILITY) for logs in (rows, partners))

    def sum_for_row(row_and_pairs: tuple[jax.Array, jax.Array]) -> jax.Array:
        row, row_pairs = row_and_pairs
        return jnp.sum(row_pairs[None] * jnp.log((1 + partners.T / row[:, None]) / 2), axis=1)

    if len(rows) * partners.size <= block_entries:
        sums = jax.vmap(sum_for_row)((rows, pairs))
    else:
        sums = jax.lax.map(sum_for_row, (rows, pairs), batch_size=max(1, block_entries // partners.size))
    return -rows * sums / 2
