"""What a model keeps of this package: a few linear functions of the features, and the numbers that combine them.

It holds no image's features, and no constant in this file was fitted. So a stored head always predicts as it did.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import optimize

from uda_jax.feature_space.arrays import Array, margin, mean_row, namespace, one_hot, sigmoid, unit
from uda_jax.feature_space.drift import TargetSummary
from uda_jax.feature_space.linear import Ridge
from uda_jax.feature_space.scaling import Scaler

_SUREST = 12.0
_SHARPNESS = 10.0  # It turns scores into logits for a plain softmax. Calibration undoes it.
_PENALTY, _OF_THE_SOURCE, _PASSES = 0.1, 0.05, 10


class Linear(NamedTuple):
    weights: Array  # [width, classes]
    bias: Array  # [1, classes]

    def __call__(self, rows: Array) -> Array:
        return rows @ self.weights + self.bias


class Rejector(NamedTuple):
    """An image is unknown if the classifier's last column beats all classes, or if none of them reaches the floor."""

    floor: Array  # A scalar.
    slopes: Array  # [2], from that lead to the logit of `unknown`, for accepted and for rejected images.

    def lead(self, scores: Array) -> Array:
        return namespace(scores).maximum(scores[:, -1], self.floor) - scores[:, :-1].max(axis=1)

    def probability(self, scores: Array) -> Array:
        lead = self.lead(scores)
        return sigmoid(namespace(lead).where(lead < 0, self.slopes[0], self.slopes[1]) * lead)


class Head(NamedTuple):
    """A classifier for features, which also calibrates the logits of any other classifier.

    The logit of the probability that a prediction is right is `slopes · margins + offset`. The two margins are those by
    which `probe` and `clusters` prefer the predicted class to every other class.
    """

    scaler: Scaler
    centre: Array  # [1, width]
    classifier: Linear  # With a rejector, it has one more column.
    probe: Linear  # It was fitted to the source's labels.
    clusters: Linear  # It was fitted to the labels that the vote gave the target.
    slopes: Array  # [2]
    offset: Array  # A scalar.
    rejector: Rejector | None = None
    summary: TargetSummary | None = None  # Of the target's scaled features.

    def __call__(self, features: Array) -> Array:
        """Returns the probabilities `[rows, classes]`. If it can reject, there is one more column, for `unknown`."""
        return self.probabilities(features, self.logits(features))

    def rows(self, features: Array) -> Array:
        """The input of the linear functions."""
        return unit(self.scaler(features) - self.centre)

    def logits(self, features: Array) -> Array:
        return _SHARPNESS * self.classifier(self.rows(features))[:, : self.probe.bias.shape[1]]

    def unknown(self, features: Array) -> Array:
        """The probability that each image is of no class."""
        scores = self.classifier(self.rows(features))
        return self.rejector.probability(scores) if self.rejector else 0 * scores[:, 0]

    def margins(self, features: Array, predicted: Array) -> tuple[Array, Array]:
        rows = self.rows(features)
        return margin(self.probe(rows), predicted), margin(self.clusters(rows), predicted)

    def log_odds(self, features: Array, predicted: Array) -> Array:
        by_probe, by_clusters = self.margins(features, predicted)
        return self.slopes[0] * by_probe + self.slopes[1] * by_clusters + self.offset

    def probabilities(self, features: Array, logits: Array) -> Array:
        """Calibrates `logits`, and adds the column for `unknown` if the head can reject.

        The probabilities of an image that is unlike all of the target's are made nearly equal, unless it is rejected.
        """
        found = tempered(logits, self.log_odds(features, logits.argmax(axis=1)))
        found = with_unknown(found, self.unknown(features)) if self.rejector else found
        if not self.summary:
            return found
        kept = self.summary.familiarity(self.scaler(features))
        if self.rejector:
            kept = namespace(found).where(found[:, -1:] >= 0.5, 1, kept)
        return kept * found + (1 - kept) / found.shape[1]

    def for_drift(self, features: Array) -> dict[str, Array]:
        """The `coordinates` that `TargetSummary.drift` takes, if there is a summary."""
        return {"coordinates": self.summary.coordinates(self.scaler(features))} if self.summary else {}

    def as_arrays(self) -> dict[str, Array]:
        parts = {name: part for name, part in self._asdict().items() if part is not None}
        return {name: part._asdict() if hasattr(part, "_asdict") else part for name, part in parts.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Head":
        kinds = {"scaler": Scaler, "classifier": Linear, "probe": Linear, "clusters": Linear, "rejector": Rejector}
        kinds["summary"] = TargetSummary
        parts: dict[str, Array] = {
            name: kinds[name](**array) if name in kinds else array for name, array in arrays.items()
        }
        return cls(**parts)


def tempered(logits: Array, log_odds: Array) -> Array:
    """The softmax of `logits`, at a temperature for each row that gives its best class those odds.

    So the order of the classes does not change.
    """
    xp, classes, predicted = namespace(logits, log_odds), logits.shape[1], logits.argmax(axis=1)
    # The best class cannot be less probable than a guess.
    wanted = xp.clip(log_odds, 0.02 - float(np.log(classes - 1)), _SUREST)[:, None]
    gaps, others = logits.max(axis=1, keepdims=True) - logits, xp.arange(classes)[None] != predicted[:, None]
    sharpness = xp.zeros_like(gaps[:, :1])
    for _ in range(12):  # Newton's method. The function is convex, so no step overshoots.
        odds = xp.where(others, xp.exp(-sharpness * gaps), 0)
        total, slope = odds.sum(axis=1, keepdims=True), (odds * gaps).sum(axis=1, keepdims=True)
        sharpness = sharpness + (xp.log(total) + wanted) * total / (slope + 1e-20)
    odds = xp.exp(-sharpness * gaps)
    return odds / odds.sum(axis=1, keepdims=True)


def with_unknown(known: Array, unknown: Array) -> Array:
    return namespace(known, unknown).concat([(1 - unknown[:, None]) * known, unknown[:, None]], axis=1)


def fit_classifier(
    sources: list[np.ndarray], source_labels: np.ndarray, target: np.ndarray, labels: np.ndarray, columns: int
) -> tuple[Linear, np.ndarray]:
    """Fits the `labels` of the target's rows, and lightly those of each version of the source's rows.

    It is least squares, repeated with the scores that lie on the right side of their goal as new goals. Also returns
    the target's scores if each row is left out.
    """
    known, wanted = one_hot(source_labels, columns), one_hot(labels, columns)
    gram, sums = 0.0, 0.0
    for rows in map(_with_ones, sources):
        gram, sums = gram + _OF_THE_SOURCE * (rows.T @ rows), sums + _OF_THE_SOURCE * (rows.T @ known)
    ridge, goals = Ridge.on(_with_ones(target), _PENALTY, gram), wanted
    for _ in range(_PASSES):
        scores = ridge.rows @ (weights := ridge.weights(goals, sums))
        goals = np.where(wanted, scores.clip(min=1), scores.clip(max=0))
    return Linear(weights[:-1], weights[-1:]), ridge.leaving_out()(wanted, sums)


def fit_clusters(rows: np.ndarray, guess: np.ndarray) -> Linear:
    weights = Ridge.on(rows - mean_row(rows)).weights(guess - mean_row(guess))
    return Linear(weights, mean_row(guess) - mean_row(rows) @ weights)


def fit_rejector(scores: np.ndarray, left_out: np.ndarray, unknown: np.ndarray) -> Rejector:
    """On each side of the threshold, the mean probability of `unknown` stays what the evidence gave."""
    rejector = Rejector(np.median(left_out[:, :-1].max(axis=1)) / 2, None)
    lead = rejector.lead(scores)

    def slope(side: np.ndarray, sign: int) -> float:
        def excess(slope: float) -> float:
            return sign * (sigmoid(slope * lead[side]).mean() - unknown[side].mean())

        if not side.any() or excess(20) < 0:
            return 20.0 if side.any() else 5.0
        return 0.5 if excess(0.5) > 0 else optimize.brentq(excess, 0.5, 20)

    return rejector._replace(slopes=np.array([slope(lead < 0, -1), slope(lead >= 0, 1)]))


def _with_ones(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows, ((0, 0), (0, 1)), constant_values=1)
