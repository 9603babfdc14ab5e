"""Which images each step sees."""

import functools

import numpy as np

SOURCE, TARGET = 0, 1
_SAMPLE_STREAMS = 2  # The two after those of the batches.


def batch_indices(seed: int, domain: int, size: int, batch_size: int, steps: range) -> np.ndarray:
    """`[len(steps), batch_size]` positions in a domain of `size` images, as a pure function of the arguments.

    Batches are cut from one shuffled pass after another. No image is dropped, and a domain may be smaller than a batch.
    """
    start, stop = steps.start * batch_size, steps.stop * batch_size
    passes = range(start // size, (stop - 1) // size + 1)
    pieces = [_shuffle(seed, domain, size, n)[max(start - n * size, 0) : stop - n * size] for n in passes]
    return np.concatenate(pieces).reshape(len(steps), batch_size)


def sample_indices(seed: int, domain: int, size: int, count: int) -> np.ndarray:
    """`count` of a domain's `size` positions, or all if it has no more, in rising order."""
    return np.sort(_shuffle(seed, domain + _SAMPLE_STREAMS, size, 0)[:count])


@functools.lru_cache(maxsize=4)
def _shuffle(seed: int, domain: int, size: int, number: int) -> np.ndarray:
    # NumPy keeps a bit generator's raw stream fixed between versions, but not that of `Generator.permutation`.
    keys = np.random.PCG64([seed, domain, number]).random_raw(size)
    return np.argsort(keys, kind="stable").astype(np.int32)
