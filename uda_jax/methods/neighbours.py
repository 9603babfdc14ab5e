"""Finds the nearest neighbours of each target image in both domains, for Consensus's neighbour vote."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# Neighbours are searched for among at most this many images of each domain, which limits the time and memory. Images
# are ordered by their hashes, so the first ones are a random sample.
_MOST_CANDIDATES = 8192
_ROWS_AT_ONCE = 256
_NEAREST = 5  # The number of nearest neighbours from which `Graph.separation` is computed.
_ROUNDING = 1e-5  # Cosines that differ by no more than this get the same rank.


class Graph(NamedTuple):
    """The links from each target image to its nearest neighbours. `mutual_neighbours` gives the formulas."""

    ends: jax.Array  # [targets, neighbours]: indices into the source's rows followed by the target's rows.
    weights: jax.Array  # [targets, neighbours]: the weight of each link. Each row sums to at most 1.
    # A scalar. It is about 1 if the two domains are mixed, and grows as they move apart.
    separation: jax.Array

    def votes(self, source: jax.Array, target: jax.Array) -> jax.Array:
        """Returns `Σ_l w_jl r_l` for each target image `j`, summed over its neighbours `l`, as `[targets, classes]`.

        `w_jl` is the link's weight, and `r_l` is the neighbour's row of `source` or of `target`. Consensus passes the
        one-hot labels as `source`, and the predicted probabilities as `target`.
        """
        rows = jnp.concatenate([source, target])

        def add(total: jax.Array, link: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            return total + link[1][:, None] * rows[link[0]], None

        return jax.lax.scan(add, jnp.zeros_like(target), (self.ends.T, self.weights.T))[0]


def mutual_neighbours(source: jax.Array, target: jax.Array, count: int) -> Graph:
    """Links each target image to its `count` nearest neighbours in both domains. All rows must have length 1.

    The candidates are the first `_MOST_CANDIDATES` images of each domain, and an image is never its own neighbour. Let
    `rank_j(l)` be the rank of `l` among the neighbours of `j` by cosine similarity, where the nearest has rank 1. A
    link is strong only if each of its two images is near to the other:

        r_jl = max(rank_j(l), rank_l(j))
        a_jl = (1 / r_jl) / (1 + 1/2 + … + 1/count), or 0 if r_jl > count
        w_jl = a_jl / max(Σ_l a_jl, 1)

    `separation` is the odds that a near neighbour of a target image is also a target image, divided by the odds that
    two identical domains would give. Among the `_NEAREST` nearest neighbours of all target images, let `N_t` be the
    number of target images and `N_s` the number of source images. With `m` source candidates and `n` target candidates:

        separation = (N_t / max(N_s, 1)) / (max(n − 1, 1) / m)
    """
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
        # A rank is the number of neighbours that are strictly nearer, so that copies of an image get the same rank.
        # Here the ranks start at 0.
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
