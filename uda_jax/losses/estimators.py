"""The two estimators of the MMD, which differ in the pairs of rows that they compare.

Both work on pooled rows: the source's rows followed by the target's.
"""

import jax
import jax.numpy as jnp

from uda_jax.losses.kernels import squared_distances
from uda_jax.losses.rows import global_mean, mean_of_rows


class AllPairs:
    """The quadratic estimator, which compares every row with every other row."""

    def __init__(self, source_mask: jax.Array, target_mask: jax.Array) -> None:
        self._source_mask, self._target_mask = source_mask, target_mask
        self.mask = jnp.concatenate([source_mask, target_mask])

    def distances(self, rows: jax.Array) -> jax.Array:
        return squared_distances(rows, self.mask)

    def estimate(self, kernel: jax.Array) -> jax.Array:
        real = self.mask[:, None] & self.mask & ~jnp.eye(len(self.mask), dtype=bool)

        def mean(rows: slice, columns: slice) -> jax.Array:
            pairs = real[rows, columns]
            return global_mean(jnp.sum(jnp.where(pairs, kernel[rows, columns], 0)), jnp.sum(pairs), None)

        source, target = slice(len(self._source_mask)), slice(len(self._source_mask), None)
        enough = (jnp.sum(self._source_mask) > 1) & (jnp.sum(self._target_mask) > 1)
        return jnp.where(enough, mean(source, source) + mean(target, target) - 2 * mean(source, target), 0)


class Neighbours:
    """The linear estimator, which compares each row only with the rows next to it in the batches' order."""

    def __init__(self, source_mask: jax.Array, target_mask: jax.Array) -> None:
        size = len(source_mask)
        if len(target_mask) != size:
            raise ValueError(
                f"target_features must have the {size} rows of source_features for the linear estimator, "
                f"but has {len(target_mask)}. Use estimator='quadratic'."
            )
        count = jnp.minimum(jnp.sum(source_mask), jnp.sum(target_mask))
        self.mask = jnp.concatenate([mask & (jnp.cumsum(mask) <= count) for mask in (source_mask, target_mask)])
        self._counted = jnp.arange(size) < count
        # The sort is stable, so the real rows come first and keep their order.
        source, target = jnp.argsort(~source_mask), size + jnp.argsort(~target_mask)
        following = (jnp.arange(size) + 1) % jnp.maximum(count, 1)
        self._first = jnp.stack([source, target, source, source[following]])
        self._second = jnp.stack([source[following], target[following], target[following], target])

    def distances(self, rows: jax.Array) -> jax.Array:
        return jnp.sum(jnp.square(rows[self._first] - rows[self._second]), axis=-1)

    def estimate(self, kernel: jax.Array) -> jax.Array:
        return mean_of_rows(kernel[0] + kernel[1] - kernel[2] - kernel[3], self._counted, None)


def pairs_for(estimator: str, source_mask: jax.Array, target_mask: jax.Array) -> AllPairs | Neighbours:
    """Returns the pairs of rows that the named estimator compares.

    In the result, `mask` marks the pooled rows that are used, `distances` computes each pair's squared distance, and
    `estimate` turns the pairs' kernel values into the squared MMD.
    """
    if estimator not in ("quadratic", "linear"):
        raise ValueError(f"estimator must be 'quadratic' or 'linear', but is {estimator!r}.")
    return (AllPairs if estimator == "quadratic" else Neighbours)(source_mask, target_mask)
