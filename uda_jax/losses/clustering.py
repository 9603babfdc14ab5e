"""CAT's clustering loss, which measures how well the rows of a batch cluster by label."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.kernels import map_distances
from uda_jax.losses.rows import labelled_rows, masked_rows, mean_of_rows, one_per_row, replicated, whole_batch
from uda_jax.losses.sampling import NUM_PAIRS, can_draw, draw_real_pairs

_IGNORED = 255  # The label with which segmentation marks the pixels to ignore.


def discriminative_clustering(
    vectors: ArrayLike,
    labels: ArrayLike,
    *,
    margin: ArrayLike = 30.0,
    num_classes: int | None = None,
    key: jax.Array | None = None,
    num_pairs: int = NUM_PAIRS,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """CAT's clustering loss for one domain, which draws a class's rows together and pushes other rows away.

    With `δ_ij` the mean over coordinates of `(vectors[i] − vectors[j])²`, over all ordered pairs, `i = j` included:

        L = mean_ij (δ_ij if labels[i] == labels[j] else max(0, margin − δ_ij))

    Args:
        vectors: `[..., width]`. CAT uses the logits.
        labels: `[...]`, integers: true labels or pseudo-labels. A row whose label is no class is ignored.
        margin: The `δ` beyond which rows of different classes cost nothing.
        num_classes: The number of classes, which the width of `vectors` need not tell. Without it, a negative label is
            no class. Neither is 255, unless `vectors` is wide enough to hold a logit for such a class.
        key: A random key. With it, the result is an unbiased estimate from a sample of the pairs.
        num_pairs: The size of that sample.
        mask: `[...]`, true for real rows. With no real row the result is 0.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar, at least 0.

    Example:
        >>> float(discriminative_clustering(jnp.array([[0.0], [2.0]]), jnp.array([0, 1])))
        13.0

    Reference:
        Deng et al., "Cluster Alignment with a Teacher for Unsupervised Domain Adaptation", ICCV 2019.
    """
    vectors, mask = masked_rows("vectors", vectors, "mask", mask, axes="rows, ..., width")
    labels = one_per_row("labels", labels, "vectors", vectors)
    if num_classes is None:
        mask &= (labels.astype(int) != _IGNORED) | (vectors.shape[-1] > _IGNORED)
        num_classes = jnp.iinfo(jnp.int32).max
    vectors, mask = labelled_rows(vectors, mask, labels, num_classes)
    vectors, labels, mask = whole_batch(vectors, labels, mask=mask, axis_name=axis_name)

    def costs(distances: jax.Array, same_class: jax.Array) -> jax.Array:
        distances /= vectors.shape[1]
        return jnp.where(same_class, distances, jax.nn.relu(margin - distances))

    def mean_cost(distances: jax.Array, label: jax.Array) -> jax.Array:
        return mean_of_rows(costs(distances, label == labels), mask, None)

    if key is not None and can_draw(num_pairs, mask):
        first, second = draw_real_pairs(key, mask, num_pairs, distinct=False)
        sample = costs(jnp.sum(jnp.square(vectors[first] - vectors[second]), axis=-1), labels[first] == labels[second])
        return replicated(jnp.where(jnp.any(mask), jnp.mean(sample), 0), axis_name)
    return replicated(mean_of_rows(map_distances(mean_cost, [vectors], mask, labels), mask, None), axis_name)
