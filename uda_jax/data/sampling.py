"""Chooses the images of each training step's batch."""

import functools

import numpy as np

SOURCE, TARGET = 0, 1
_SAMPLE_STREAMS = 2  # Random streams 0 and 1 shuffle the batches. Streams 2 and 3 draw the subsamples.
_BALANCED_STREAM = 4


def batch_indices(seed: int, domain: int, size: int, batch_size: int, steps: range) -> np.ndarray:
    """Returns `[len(steps), batch_size]` positions in a domain of `size` images. They depend only on the arguments.

    Shuffled epochs are joined end to end and then cut into batches. So no image is dropped, and a domain may be smaller
    than a batch.
    """
    start, stop = steps.start * batch_size, steps.stop * batch_size
    passes = range(start // size, (stop - 1) // size + 1)
    pieces = [_shuffle(seed, domain, size, n)[max(start - n * size, 0) : stop - n * size] for n in passes]
    return np.concatenate(pieces).reshape(len(steps), batch_size)


class BalancedBatches:
    """Batches in which every class is as frequent as any other, as a pure function of the seed and the step.

    Each pass visits all the classes in a shuffled order and draws one random image from each. The passes are joined end
    to end and then cut into batches.
    """

    def __init__(self, labels: np.ndarray) -> None:
        self._by_class = np.argsort(labels, kind="stable")
        _, self._starts, self._counts = np.unique(labels[self._by_class], return_index=True, return_counts=True)

    def indices(self, seed: int, batch_size: int, steps: range) -> np.ndarray:
        size, start, stop = len(self._counts), steps.start * batch_size, steps.stop * batch_size
        first, count = start // size, (stop - 1) // size + 1 - start // size
        stream = np.random.PCG64([seed, _BALANCED_STREAM, 0]).advance(first * 2 * size)
        keys, draws = stream.random_raw((count, 2, size)).swapaxes(0, 1)
        chosen = self._by_class[self._starts + (draws % self._counts.astype(np.uint64)).astype(np.int64)]
        passes = np.take_along_axis(chosen, np.argsort(keys, kind="stable"), axis=1)
        return passes.ravel()[start - first * size : stop - first * size].reshape(len(steps), batch_size)


def sample_indices(seed: int, domain: int, size: int, count: int) -> np.ndarray:
    """Draws `count` of a domain's `size` positions, in increasing order. A smaller domain gives all its positions."""
    return np.sort(_shuffle(seed, domain + _SAMPLE_STREAMS, size, 0)[:count])


@functools.lru_cache(maxsize=4)
def _shuffle(seed: int, domain: int, size: int, number: int) -> np.ndarray:
    # NumPy keeps a bit generator's raw stream fixed between versions, but not that of `Generator.permutation`.
    keys = np.random.PCG64([seed, domain, number]).random_raw(size)
    return np.argsort(keys, kind="stable").astype(np.int32)
