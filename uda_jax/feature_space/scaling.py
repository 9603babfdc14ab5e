"""Brings any features to one scale, whatever their units and offsets, and whatever marks a missing value."""

import functools
from typing import NamedTuple

import numpy as np

from uda_jax.feature_space.arrays import Array, namespace

_SAMPLE = 1024  # So many rows of each domain decide the scale.
_FARTHEST = 50.0  # A value is clipped at this many times its column's typical distance from the median.
_LATITUDE = 2.0  # A column's spread, and a row's length, may differ from the median by this factor.
_MOST_WIDTH = 2048


class Scaler(NamedTuple):
    """Most rows come out with a length near 1. A backbone's columns keep their proportions, which carry information."""

    median: Array  # [1, width]
    limit: Array  # [1, width]
    factor: Array  # [1, width]
    longest: Array  # A scalar.

    def __call__(self, features: Array) -> Array:
        rows, lengths = self._unshortened(features)
        return rows / (lengths / self.longest).clip(min=1)

    def is_ordinary(self, features: Array) -> Array:
        """Marks the rows that are not far from all others, as a row of missing values is."""
        return self._unshortened(features)[1][:, 0] <= self.longest**2

    def _unshortened(self, features: Array) -> tuple[Array, Array]:
        xp = namespace(features, self.limit)
        rows = xp.minimum(xp.maximum(features - self.median, -self.limit), self.limit) * self.factor
        return rows, ((rows * rows).sum(axis=1, keepdims=True) + 1e-12) ** 0.5


def fit_scaler(source: Array, target: Array) -> Scaler:
    xp = namespace(source, target)
    rows = xp.concat([domain[:: -(-len(domain) // _SAMPLE)] for domain in (source, target)])
    median = _median(rows, xp.ones(rows.shape, bool))
    distances = abs(rows - median)
    # Sparse features equal their median in most rows, so only the other rows tell what is typical.
    limit = _FARTHEST * _median(distances, distances > 0)
    spread = (xp.minimum(xp.maximum(rows - median, -limit), limit) / limit.clip(min=1e-30)).std(axis=0)[None] * limit
    usual = _median(spread.T, spread.T > 0).clip(min=1e-30)
    factor = xp.where(spread > 0, (spread / usual).clip(1 / _LATITUDE, _LATITUDE) / spread.clip(min=1e-30), 0)
    scaler = Scaler(median, limit, factor, xp.asarray(_LATITUDE, np.float32))
    lengths = scaler._unshortened(rows)[1]
    return scaler._replace(factor=factor / _median(lengths, lengths > 1e-5).clip(min=1e-5))


def narrowed(rows: Array) -> Array:
    """Projects very wide rows at random, which nearly keeps their lengths and angles."""
    return rows @ _projection(rows.shape[1]) if rows.shape[1] > _MOST_WIDTH else rows


def widened(weights: Array, width: int) -> Array:
    """Turns the weights of a linear function of `narrowed` rows into those for the rows themselves."""
    return _projection(width) @ weights if width > _MOST_WIDTH else weights


@functools.lru_cache(1)
def _projection(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width, _MOST_WIDTH), np.float32) / _MOST_WIDTH**0.5


def _median(values: Array, counted: Array) -> Array:
    """The median of each column's `counted` values, as `[1, width]`. All others must be lower than those."""
    xp, others = namespace(values), (~counted).sum(axis=0, keepdims=True)
    middle = ((len(values) + others) // 2).clip(max=len(values) - 1)
    return xp.take_along_axis(xp.sort(values, axis=0), middle, axis=0)
