"""The graph of mutual nearest neighbours, over both domains or within the target."""

from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from uda_jax.feature_space.arrays import Array, in_blocks, namespace, repeat, top_k

# Neighbours are searched for among at most this many images of each domain, which limits the time and memory. Images
# are ordered by their hashes, so the first ones are a random sample.
_MOST_CANDIDATES = 8192
_WITHIN_TARGET, _FROM_NEIGHBOURS, _PASSES = 20, 0.8, 10  # For smoothing.
_NEAREST = 5  # The number of nearest neighbours from which `Graph.separation` is computed.
_ROUNDING = 1e-5  # Cosines that differ by no more than this get the same rank.


class Graph(NamedTuple):
    """The links from each target image to its nearest neighbours. `mutual_neighbours` gives the formulas."""

    ends: Array  # [targets, neighbours]: indices into the source's rows followed by the target's rows.
    weights: Array  # [targets, neighbours]: the weight of each link. Each row sums to at most 1.
    # A scalar. It is about 1 if the two domains are mixed, and grows as they move apart.
    separation: Array

    def votes(self, source: Array, target: Array) -> Array:
        """Returns `Σ_l w_jl r_l` for each target image `j`, summed over its neighbours `l`, as `[targets, classes]`.

        `w_jl` is the link's weight, and `r_l` is the neighbour's row of `source` or of `target`. For a vote, those are
        the one-hot labels and the predicted probabilities.
        """
        xp, (size, count) = namespace(self, target), self.ends.shape
        rows = xp.concat([source, target])
        if xp is np:
            links = self.weights.ravel(), self.ends.ravel(), count * np.arange(size + 1)
            return sparse.csr_array(links, (size, len(rows))) @ rows

        def add(total: Array, link: tuple[Array, Array]) -> tuple[Array, None]:
            return total + link[1][:, None] * rows[link[0]], None

        return jax.lax.scan(add, xp.zeros_like(target), (self.ends.T, self.weights.T))[0]

    def smoothed(self, values: Array) -> Array:
        """Averages the values over a graph from `within_target`. An image with few links keeps more of its own."""
        own = (1 - _FROM_NEIGHBOURS * self.weights.sum(axis=1, keepdims=True)) * values
        return repeat(_PASSES, lambda mixed: own + _FROM_NEIGHBOURS * self.votes(mixed[:0], mixed), values)


def within_target(rows: Array) -> Graph:
    return mutual_neighbours(rows[:0], rows, _WITHIN_TARGET)


def mutual_neighbours(source: Array, target: Array, count: int) -> Graph:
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
    xp, (sources, targets) = namespace(target), (min(len(rows), _MOST_CANDIDATES) for rows in (source, target))
    rows = xp.concat([source, target])
    places = xp.concat([xp.arange(sources), len(source) + xp.arange(targets)])
    if not (count := min(count, len(places) - 1)):
        return Graph(xp.zeros((len(target), 0), int), target[:, :0], xp.zeros(()))
    candidates, by_rank = rows[places], xp.asarray(np.append(1 / np.arange(1, count + 1), 0), np.float32)

    def nearest(block: Array) -> tuple[Array, Array]:
        return top_k(xp.where(places[None] == block[:, None], -2, rows[block] @ candidates.T), count)

    cosines, index = in_blocks(nearest, xp.concat([places, xp.arange(len(source) + targets, len(rows))]))

    def weighted(block: Array) -> tuple[Array]:
        # A rank is the number of neighbours that are strictly nearer, so that copies of an image get the same rank.
        # Here the ranks start at 0.
        link = cosines[block][:, :, None] + _ROUNDING
        own, theirs = ((values > link).sum(axis=2) for values in (cosines[block][:, None], cosines[index[block]]))
        return (by_rank[xp.maximum(own, theirs)] / by_rank.sum(),)

    (weights,), ends = in_blocks(weighted, sources + xp.arange(len(target))), places[index[sources:]]
    in_target = ends[:, :_NEAREST] >= len(source)
    odds = in_target.sum() / xp.maximum((~in_target).sum(), 1)
    return Graph(ends, weights / weights.sum(axis=1, keepdims=True).clip(min=1), odds * sources / max(targets - 1, 1))
