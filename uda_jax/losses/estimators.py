"""The estimators of the MMD, which differ in the pairs of rows that they compare.

All work on pooled rows: the source's rows followed by the target's. `points` holds one or more such arrays, and
`kernel` takes the squared distances in each of them.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from uda_jax.losses.kernels import map_distances, paired_distances
from uda_jax.losses.rows import mean_of_rows
from uda_jax.losses.sampling import can_draw, draw_real_pairs

Kernel = Callable[..., jax.Array]
Pair = tuple[jax.Array, jax.Array]  # Two arrays of row indices.


class AllPairs:
    """The quadratic estimator, which compares every row with every other row."""

    def __init__(self, source_mask: jax.Array, target_mask: jax.Array) -> None:
        self._masks = source_mask, target_mask
        self.mask = jnp.concatenate(self._masks)

    def estimate(self, kernel: Kernel, points: Sequence[jax.Array]) -> jax.Array:
        size, (source_mask, target_mask) = len(self._masks[0]), self._masks

        def sum_by_domain(position: jax.Array, *distances: jax.Array) -> jax.Array:
            values = jnp.where(self.mask & (jnp.arange(len(self.mask)) != position), kernel(*distances), 0)
            return jnp.stack([jnp.sum(values[:size]), jnp.sum(values[size:])])

        sums = map_distances(sum_by_domain, points, self.mask)
        of_source, of_target = (
            mean_of_rows(sums[:size], source_mask, None),
            mean_of_rows(sums[size:], target_mask, None),
        )
        sources, targets = (jnp.maximum(jnp.sum(mask), 2) for mask in self._masks)
        estimate = of_source[0] / (sources - 1) + of_target[1] / (targets - 1) - 2 * of_source[1] / targets
        return jnp.where(_have_pairs(*self._masks), estimate, 0)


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
        self._pairs = (source, source[following]), (target, target[following])

    def estimate(self, kernel: Kernel, points: Sequence[jax.Array]) -> jax.Array:
        return mean_of_rows(contrasts(kernel, points, *self._pairs), self._counted, None)


class RandomPairs:
    """An unbiased estimate of what `AllPairs` gives, from random pairs of each domain's real rows."""

    def __init__(self, source_mask: jax.Array, target_mask: jax.Array, key: jax.Array, num_pairs: int) -> None:
        self._masks = source_mask, target_mask
        self.mask = jnp.concatenate(self._masks)
        source_key, target_key = jax.random.split(key)
        first, second = draw_real_pairs(target_key, target_mask, num_pairs, distinct=True)
        self._pairs = (
            draw_real_pairs(source_key, source_mask, num_pairs, distinct=True),
            (len(source_mask) + first, len(source_mask) + second),
        )

    def estimate(self, kernel: Kernel, points: Sequence[jax.Array]) -> jax.Array:
        return jnp.where(_have_pairs(*self._masks), jnp.mean(contrasts(kernel, points, *self._pairs)), 0)


def pairs_for(
    estimator: str, source_mask: jax.Array, target_mask: jax.Array, key: jax.Array | None, num_pairs: int
) -> AllPairs | Neighbours | RandomPairs:
    """Returns the pairs of rows that the named estimator compares.

    In the result, `mask` marks the pooled rows that are used, and `estimate` computes the squared MMD.
    """
    if estimator not in ("quadratic", "linear"):
        raise ValueError(f"estimator must be 'quadratic' or 'linear', but is {estimator!r}.")
    if key is not None and estimator == "linear":
        raise ValueError("key must be None for the linear estimator, which draws no sample. Leave out one of the two.")
    if key is not None and can_draw(num_pairs, source_mask, target_mask):
        return RandomPairs(source_mask, target_mask, key, num_pairs)
    return (AllPairs if estimator == "quadratic" else Neighbours)(source_mask, target_mask)


def contrasts(kernel: Kernel, points: Sequence[jax.Array], source: Pair, target: Pair) -> jax.Array:
    """Returns `k(s, s′) + k(t, t′) − k(s, t′) − k(s′, t)` for each pair `(s, s′)` and its pair `(t, t′)`."""
    first = jnp.stack([source[0], target[0], source[0], source[1]])
    second = jnp.stack([source[1], target[1], target[1], target[0]])
    values = kernel(*(paired_distances(rows, first, second) for rows in points))
    return values[0] + values[1] - values[2] - values[3]


def _have_pairs(source_mask: jax.Array, target_mask: jax.Array) -> jax.Array:
    return (jnp.sum(source_mask) > 1) & (jnp.sum(target_mask) > 1)
