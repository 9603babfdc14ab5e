"""What a random sample of labelled target images guarantees: an interval for the accuracy, and a class's recall."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from uda_jax.feature_space.estimate import Estimate

_TAIL = 0.025  # On each side of the 95% interval.
_MOST_ROWS = 1000
_SLACK = 0.999  # The image that set a threshold still reaches it if another device rounds its probability.


class Checked(NamedTuple):
    """The random labels, and what a model that had not been given an image's label made of that image."""

    labels: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray
    changed: float = 0.0  # The share of the unlabelled images to which the final model gives another class.


def guaranteed(estimate: Estimate, checked: Checked | None, num_images: int) -> Estimate:
    """Replaces the estimate's range by a confidence interval for the accuracy on `num_images` unlabelled images.

    It is that of Clopper and Pearson (1934), widened in two ways. Those `m` images are a sample too, so `n` labels
    count as `n m / (n + m)`, but at least as `n / 2`, and the ends are whole numbers of images. And if the final model
    learned from more labels than the checked ones did, it may be right wherever it differs from them.
    """
    if checked is None:
        return estimate
    count, share = len(checked.labels), np.mean(checked.predicted == checked.labels)
    more = np.arange(9 * count + 40)
    others = np.maximum(num_images - more, count + more)
    lows, highs = _interval(share, 1 / (1 / (count + more) + 1 / others))
    ends = math.floor(lows[0] * others[0]), math.ceil(min(highs[0] + checked.changed, 1) * others[0])
    interval = [float(end / others[0]) for end in ends]
    return {
        "value": min(max(estimate["value"], interval[0]), interval[1]),
        "interval": interval,
        "random_labels": count,
        "labels_to_halve": int(np.argmax(highs - lows <= (highs[0] - lows[0]) / 2)),
    }


def within(estimate: Estimate, measured: Estimate) -> Estimate:
    """The part of a range that a confidence interval allows."""
    low, high = measured["interval"]
    return {**measured, "interval": [min(max(end, low), high) for end in estimate["interval"]]}


def _interval(share: float, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    right, wrong = share * counts, (1 - share) * counts
    low = special.betaincinv(right, wrong + 1, _TAIL) if share > 0 else np.zeros(len(counts))
    return low, special.betaincinv(right + 1, wrong, 1 - _TAIL) if share < 1 else np.ones(len(counts))


class Threshold(NamedTuple):
    """An image gets the class if its probability reaches `value`. Each pair is without the threshold, and with it."""

    value: float
    labels: int  # The number of random labels of the class.
    labels_needed: int  # With fewer, the threshold is a guess.
    recall: tuple[float, float]
    false_alarms: tuple[float, float]  # The share of the other classes' images that get this class.

    @property
    def is_conformal(self) -> bool:
        return self.labels >= self.labels_needed


class TargetScores(NamedTuple):
    """The probabilities that a model gave its target, from which a threshold can be set later."""

    # `[images, classes]`. Where the class was predicted, 1 is added. Each column is sorted, so no row is an image's.
    unlabelled: np.ndarray
    random: np.ndarray  # The same for the images with random labels, but not sorted.
    random_labels: np.ndarray

    @classmethod
    def of(cls, probabilities: np.ndarray, checked: Checked | None) -> "TargetScores":
        def scores(rows: np.ndarray) -> np.ndarray:
            return rows.astype(np.float32) + (rows.argmax(axis=1)[:, None] == np.arange(rows.shape[1]))

        random, labels = (checked.probabilities, checked.labels) if checked else (probabilities[:0], np.zeros(0))
        return cls(np.sort(scores(probabilities[:_MOST_ROWS]), axis=0), scores(random), labels.astype(np.int32))

    def threshold(self, label: int, share: float) -> Threshold:
        """The highest threshold that is expected to find `share` of the class. It is at most 0.5.

        With `n` random labels of the class, split conformal prediction takes the `⌊(1 − share) (n + 1)⌋`-th lowest of
        their scores. If that rank is 0, every unlabelled image instead counts as a member by its probability.
        """
        is_member = self.random_labels == label
        rank = math.floor((1 - share) * (is_member.sum() + 1) + 1e-9)
        if rank:
            scores, members = self.random[:, label], is_member.astype(float)
            lowest = np.sort(scores[is_member])[min(rank, is_member.sum()) - 1]
        else:
            scores = self.unlabelled[:, label]
            members = np.where(scores > 1, scores - 1, scores).astype(float)
            lowest = scores[np.argmax(np.cumsum(members) >= (1 - share) * members.sum())]
        value = min(_SLACK * float(lowest), 0.5)

        def found(weights: np.ndarray) -> tuple[float, float]:
            total = weights.sum() or 1.0
            return float(weights[scores > 1].sum() / total), float(weights[scores >= value].sum() / total)

        needed = max(math.ceil(share / (1 - share) - 1e-9), 1)
        return Threshold(value, int(is_member.sum()), needed, found(members), found(1 - members))
