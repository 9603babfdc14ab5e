"""The estimators of the MMD, which differ in the pairs of rows that they compare.

Each has `masks`, which mark the source's and the target's rows that count. `pool` joins the rows that it reads of both
domains into one array. `estimate` takes one or more such arrays, and a kernel of the squared distances in each of them.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from uda_jax.losses.kernels import map_distances
from uda_jax.losses.rows import mean_of_rows
from uda_jax.losses.sampling import can_draw, draw_real_pairs

Kernel = Callable[..., jax.Array]


class AllPairs:
    """The quadratic estimator, which compares every row with every other row."""

    def __init__(self, source_mask: jax.Array, target_mask: jax.Array) -> None:
        self.masks = source_mask, target_mask

    def pool(self, source: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.concatenate([source, target])

    def estimate(self, kernel: Kernel, points: Sequence[jax.Array]) -> jax.Array:
        size, real = len(self.masks[0]), jnp.concatenate(self.masks)
        positions = jnp.arange(len(real))

        def sum_by_domain(*arguments: jax.Array) -> jax.Array:
            *distances, position = arguments
            values = jnp.where(real & (positions != position), kernel(*distances), 0)
            return jnp.stack([jnp.sum(values[:size]), jnp.sum(values[size:])])

        sums = map_distances(sum_by_domain, points, real, positions)
        of_source = mean_of_rows(sums[:size], real[:size], None)
        of_target = mean_of_rows(sums[size:], real[size:], None)
        sources, targets = (jnp.maximum(jnp.sum(mask), 2) for mask in self.masks)
        estimate = of_source[0] / (sources - 1) + of_target[1] / (targets - 1) - 2 * of_source[1] / targets
        return jnp.where(_have_pairs(*self.masks), estimate, 0)


class ChosenPairs:
    """Averages `k(s, s′) + k(t, t′) − k(s, t′) − k(s′, t)` over a list of source pairs, each with a target pair.

    Args:
        masks: Mark the source's and the target's rows that count.
        source: `[2, pairs]`, the indices of `s` and `s′`.
        target: `[2, pairs]`, the indices of `t` and `t′`.
        counted: `[pairs]`, true for the pairs to average.
    """

    def __init__(
        self, masks: tuple[jax.Array, jax.Array], source: jax.Array, target: jax.Array, counted: jax.Array
    ) -> None:
        self.masks, self._source, self._target, self._counted = masks, source, target, counted

    def pool(self, source: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.concatenate([source[self._source], target[self._target]])

    def estimate(self, kernel: Kernel, points: Sequence[jax.Array]) -> jax.Array:
        def between(first: int, second: int) -> jax.Array:
            return kernel(*(jnp.sum(jnp.square(rows[first] - rows[second]), axis=-1) for rows in points))

        return mean_of_rows(between(0, 1) + between(2, 3) - between(0, 3) - between(1, 2), self._counted, None)


def pairs_for(
    estimator: str, source_mask: jax.Array, target_mask: jax.Array, key: jax.Array | None, num_pairs: int
) -> AllPairs | ChosenPairs:
    """Returns the pairs of rows that the named estimator compares, or with a key a sample of all pairs."""
    if estimator not in ("quadratic", "linear"):
        raise ValueError(f"estimator must be 'quadratic' or 'linear', but is {estimator!r}.")
    if estimator == "linear":
        if key is not None:
            raise ValueError("key must be None for the linear estimator, which draws no sample. Leave out one of them.")
        return _neighbours(source_mask, target_mask)
    if key is None or not can_draw(num_pairs, source_mask, target_mask):
        return AllPairs(source_mask, target_mask)
    source_key, target_key = jax.random.split(key)
    return ChosenPairs(
        (source_mask, target_mask),
        draw_real_pairs(source_key, source_mask, num_pairs, distinct=True),
        draw_real_pairs(target_key, target_mask, num_pairs, distinct=True),
        jnp.broadcast_to(_have_pairs(source_mask, target_mask), (num_pairs,)),
    )


def _neighbours(source_mask: jax.Array, target_mask: jax.Array) -> ChosenPairs:
    """The linear estimator, which compares each row only with the rows next to it in the batches' order."""
    size = len(source_mask)
    if len(target_mask) != size:
        raise ValueError(
            f"target_features must have the {size} rows of source_features for the linear estimator, "
            f"but has {len(target_mask)}. Use estimator='quadratic'."
        )
    count = jnp.minimum(jnp.sum(source_mask), jnp.sum(target_mask))
    used = source_mask & (jnp.cumsum(source_mask) <= count), target_mask & (jnp.cumsum(target_mask) <= count)
    pairs = jnp.stack([jnp.arange(size), (jnp.arange(size) + 1) % jnp.maximum(count, 1)])
    # The sort is stable, so the real rows come first and keep their order.
    return ChosenPairs(used, jnp.argsort(~source_mask)[pairs], jnp.argsort(~target_mask)[pairs], pairs[0] < count)


def _have_pairs(source_mask: jax.Array, target_mask: jax.Array) -> jax.Array:
    return (jnp.sum(source_mask) > 1) & (jnp.sum(target_mask) > 1)
