"""Which images of two domains lie next to which, in bounded time and memory."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_MOST_CANDIDATES = 8192  # Of each domain. Images are ordered by their hashes, so the first are a random sample.
_ROWS_AT_ONCE = 256
_NEAREST = 5  # How many neighbours tell whether the domains mix.
_ROUNDING = 1e-5


class Graph(NamedTuple):
    """Each target image's links."""

    ends: jax.Array  # [targets, neighbours], into the source's rows followed by the target's.
    weights: jax.Array  # Of the same shape. A row's sum is at most 1.
    # The odds that a target image's nearest neighbours are target images too, over those odds if the domains were one.
    separation: jax.Array

    def votes(self, source: jax.Array, target: jax.Array) -> jax.Array:
        """The weighted sum of each target image's neighbours' rows."""
        rows = jnp.concatenate([source, target])

        def add(total: jax.Array, link: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            return total + link[1][:, None] * rows[link[0]], None

        return jax.lax.scan(add, jnp.zeros_like(target), (self.ends.T, self.weights.T))[0]


def mutual_neighbours(source: jax.Array, target: jax.Array, count: int) -> Graph:
    """For rows of length 1. A link weighs 1 / rank, by the worse of the ranks that its two ends give each other."""
    sources, targets = min(len(source), _MOST_CANDIDATES), min(len(target), _MOST_CANDIDATES)
    rows = jnp.concatenate([source, target])
    places = jnp.concatenate([jnp.arange(sources), len(source) + jnp.arange(targets)])
    candidates, count = rows[places], min(count, len(places) - 1)
    by_rank = jnp.append(1 / jnp.arange(1, count + 1), 0)

    def nearest(place: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.lax.top_k(jnp.where(places == place, -2, candidates @ rows[place]), count)

    of_candidates, _ = jax.lax.map(nearest, places, batch_size=_ROWS_AT_ONCE)

    def links(place: jax.Array) -> tuple[jax.Array, jax.Array]:
        cosines, index = nearest(place)
        # Ranks are counted, so that copies of one image share theirs.
        own, theirs = (
            jnp.sum(it > cosines[:, None] + _ROUNDING, axis=1) for it in (cosines[None], of_candidates[index])
        )
        return places[index], by_rank[jnp.maximum(own, theirs)] / by_rank.sum()

    index, weights = jax.lax.map(links, len(source) + jnp.arange(len(target)), batch_size=_ROWS_AT_ONCE)
    in_target = index[:, :_NEAREST] >= len(source)
    odds = jnp.sum(in_target) / jnp.maximum(jnp.sum(~in_target), 1)
    return Graph(
        index, weights / jnp.maximum(weights.sum(axis=1, keepdims=True), 1), odds * sources / max(targets - 1, 1)
    )
