"""DCAN's regulariser of its correction blocks."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.estimators import ChosenPairs
from uda_jax.losses.kernels import SCALES, bandwidth_for, gaussians, map_distances
from uda_jax.losses.rows import check_same_shape, labelled_rows, masked_rows, one_per_row, replicated, whole_batch
from uda_jax.losses.sampling import NUM_PAIRS, can_draw, draw_groups, draw_pairs


def correction_discrepancy(
    rows: ArrayLike,
    corrected_rows: ArrayLike,
    labels: ArrayLike,
    subsets: ArrayLike,
    *,
    scales: Sequence[float] = SCALES,
    bandwidth: ArrayLike | None = None,
    key: jax.Array | None = None,
    num_pairs: int = NUM_PAIRS,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """DCAN's regulariser for one layer: how far each source class lies from a random subset of the corrected rows.

    With `μ` the mean embedding of a set under the kernel of `maximum_mean_discrepancy`:

        L = Σ_k ½ ‖μ(rows[labels == k]) − μ(corrected_rows[subsets[k]])‖² / classes

    A class adds 0 if either of its sets is empty. The authors' code uses a linear-time estimate of this
    distance, which mixes the two sets unless they have the same size. The factor ½ makes our value equal to theirs
    when each set has one row.

    Args:
        rows: `[..., width]`, the source's activations before the correction.
        corrected_rows: The same shape, the activations after the correction.
        labels: `[...]`, integers. A row whose label is no class, such as -1 or 255, is ignored.
        subsets: `[classes, ...]`, true where a row is in a class's subset.
        scales: One factor of the bandwidth for each kernel, above 0.
        bandwidth: A squared distance, above 0. By default the mean over all ordered pairs of the real rows of both
            arguments: one value for all classes, held constant.
        key: A random key. With it, the result is an unbiased estimate from a sample of the pairs.
        num_pairs: The size of that sample.
        mask: `[...]`, true for real rows. With no real row the result is 0.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split. That is the *second* axis of
            `subsets`.

    Returns:
        A scalar.

    Example:
        >>> rows, labels = jnp.array([[0.0], [99.0]]), jnp.array([0, 1])
        >>> subsets = jnp.array([[False, True], [False, True]])  # Both classes are compared with the second row.
        >>> float(correction_discrepancy(rows, rows, labels, subsets, scales=[1], bandwidth=1.0))
        0.5

    Reference:
        Li et al., "Domain Conditioned Adaptation Network", AAAI 2020.
    """
    rows, mask = masked_rows("rows", rows, "mask", mask, axes="rows, ..., width")
    check_same_shape("corrected_rows", corrected_rows, "rows", rows)
    labels, subsets = one_per_row("labels", labels, "rows", rows), jnp.asarray(subsets)
    if subsets.shape[1:] != mask.shape or len(subsets) == 0:
        leading = ", ".join(map(str, mask.shape))
        raise ValueError(f"subsets must have shape [classes, {leading}], but has shape {subsets.shape}.")
    classes = len(subsets)
    rows, mask = labelled_rows(rows, mask, labels, classes)
    corrected_rows, _ = masked_rows("corrected_rows", corrected_rows, "mask", mask)
    rows, corrected_rows, labels, drawn, mask = whole_batch(
        rows, corrected_rows, labels, jnp.moveaxis(subsets, 0, -1).astype(bool), mask=mask, axis_name=axis_name
    )

    bandwidth = bandwidth_for((rows, corrected_rows), (mask, mask), bandwidth)
    kernel = functools.partial(gaussians, scales=scales, bandwidth=bandwidth)
    sets = (jnp.arange(classes)[:, None] == labels) & mask, drawn.T & mask  # Each is [classes, rows].
    compared = jnp.any(sets[0], axis=1) & jnp.any(sets[1], axis=1)
    if key is not None and can_draw(num_pairs, mask):
        class_key, before_key, after_key = jax.random.split(key, 3)
        groups = draw_groups(class_key, compared.astype(rows.dtype), num_pairs)
        before = draw_pairs(before_key, sets[0], groups, distinct=False)
        after = draw_pairs(after_key, sets[1], groups, distinct=False)
        pairs = ChosenPairs((mask, mask), before, after, compared[groups])
        total = jnp.sum(compared) * pairs.estimate(kernel, [pairs.pool(rows, corrected_rows)])
    else:
        # Column k weighs the pooled rows so that their embeddings add up to the difference of class k's two means.
        shares = [(each.T & compared).astype(rows.dtype) / jnp.maximum(jnp.sum(each, axis=1), 1) for each in sets]
        weights = jnp.concatenate([shares[0], -shares[1]])
        products = map_distances(
            lambda distances: jnp.matmul(kernel(distances), weights, precision="highest"),
            [jnp.concatenate([rows, corrected_rows])],
            jnp.concatenate([mask, mask]),
        )
        total = jnp.sum(weights * products)
    return replicated(total / (2 * classes), axis_name)
