"""What calibration, rejection and the choice of images to label share: samples of features, and their geometry.

This is NumPy code, since it runs once for each run, and compiling it would take longer than running it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

MOST_IMAGES = 8192  # The most images of a domain that a sample holds.

_NEIGHBOURS, _FROM_NEIGHBOURS, _PASSES = 20, 0.8, 10
_ROWS_AT_ONCE = 1024


class Features(NamedTuple):
    """One network's features of some images of each domain, and of the target images that the user labelled."""

    source: np.ndarray
    source_labels: np.ndarray
    target: np.ndarray
    labelled: np.ndarray
    labels: np.ndarray  # Those of `labelled`. The label `num_classes` means unknown.
    num_classes: int

    def one_hot(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(self.num_classes)).astype(np.float32)

    def class_means(self, rows: np.ndarray) -> np.ndarray:
        """The mean for each class of `rows`, which has a row for each source image."""
        known = self.one_hot(self.source_labels)
        return known.T @ rows / known.sum(axis=0)[:, None].clip(min=1)


def unit(rows: Any) -> Any:
    """Scales each row to length 1. It takes the arrays of NumPy and of JAX."""
    return rows / ((rows * rows).sum(axis=-1, keepdims=True) + 1e-12) ** 0.5


def smoother(rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that averages values over each image's mutual nearest neighbours. `rows` have length 1.

    The links' weights `W` are those of `methods.neighbours.mutual_neighbours`. The function repeats
    `z ← 0.2 v + 0.8 (W z + (1 − W 1) v)`, so an image with few links keeps more of its own value `v`.
    """
    size, count = len(rows), min(_NEIGHBOURS, len(rows) - 1)
    if count < 1:
        return lambda values: values

    def nearest(start: int) -> np.ndarray:
        distances = -(rows[start : start + _ROWS_AT_ONCE] @ rows.T)
        np.fill_diagonal(distances[:, start:], np.inf)
        found = np.argpartition(distances, count - 1, axis=1)[:, :count]
        return np.take_along_axis(found, np.take_along_axis(distances, found, axis=1).argsort(axis=1), axis=1)

    ends, by_rank = np.concatenate([*map(nearest, range(0, size, _ROWS_AT_ONCE))]), 1 / np.arange(1, count + 1)
    weights = np.tile(by_rank / by_rank.sum(), size).astype(np.float32)
    links = sparse.csr_array((weights, ends.ravel(), count * np.arange(size + 1)), (size, size))
    links = _FROM_NEIGHBOURS * links.minimum(links.T)
    own = 1 - links.sum(axis=1)[:, None]

    def smoothed(values: np.ndarray) -> np.ndarray:
        result = values
        for _ in range(_PASSES):
            result = own * values + links @ result
        return result

    return smoothed
