"""Estimates, without target labels, the probability that a prediction is right.

An adapted model is sure of nearly everything, so its own probabilities are no guide. Two simple classifiers serve as
witnesses instead: a ridge regression on the source, and the centres of the target's clusters. With `m_linear` and
`m_clusters` the margins by which they prefer the predicted class to every other class:

    logit P(right) = 3.0 · m_linear + 6.3 · g · m_clusters + 0.52 · logit(agreement) − 0.62

`agreement` is the share of the target on which the witnesses agree. The gate `g` closes if the clusters contradict the
regression's confident predictions. `benchmarks/field_data.py fit` gives the four constants.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

from uda_jax.evaluation.feature_space import Features, smoother, unit

_LINEAR, _CLUSTERS, _AGREEMENT, _OFFSET = 3.0, 6.3, 0.52, -0.62
DOUBT = 0.5  # The standard deviation, from one task to another, of the error of all logits together.

_RIDGE, _LABEL_NOISE, _GATE, _CLEARLY = 1.0, 0.2, 0.05, 1.5
_MOST_LABELS = 2048
_SUREST = 12.0
_SLACK = 0.015  # Even where the witnesses are sure, a small class can be mistaken as a whole.


class Calibration(NamedTuple):
    """The witnesses. Each of them scores `unit(unit(features) − centre)`. A model's file holds these arrays."""

    centre: np.ndarray  # [width]
    linear: np.ndarray  # [width, classes]
    bias: np.ndarray  # [classes]
    clusters: np.ndarray  # [width, classes], multiplied by the gate.
    labelled: np.ndarray  # [width, labels], the images that the user labelled, or a single column of zeros.
    corrections: np.ndarray  # [labels, classes], what each of them adds to the linear scores of similar images.
    slopes: np.ndarray  # [2], the weights of the two margins.
    offset: np.ndarray  # A scalar.

    def margins(self, features: Any, predicted: Any) -> tuple[Any, Any]:
        rows = unit(unit(features) - self.centre[None])
        scores = rows @ self.linear + self.bias[None] + _similarity(rows, self.labelled) @ self.corrections
        return _margin(scores, predicted), _margin(rows @ self.clusters, predicted)

    def log_odds(self, features: Any, predicted: Any) -> Any:
        """The logit of the probability that each of the `predicted` classes is right."""
        linear, clusters = self.margins(features, predicted)
        return self.slopes[0] * linear + self.slopes[1] * clusters + self.offset

    def confidence(self, features: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return special.expit(self.log_odds(features, predicted)).clip(min=1 / len(self.bias))

    def probabilities(self, features: Any, logits: Any) -> Any:
        """The softmax of `logits`, at a temperature for each image that gives its best class the estimated probability.

        So the order of the classes stays the model's own. It takes the arrays of NumPy and of JAX.
        """
        xp, classes, predicted = logits.__array_namespace__(), logits.shape[1], logits.argmax(axis=1)
        # The best class cannot be less probable than a guess.
        wanted = xp.clip(self.log_odds(features, predicted), 0.02 - float(np.log(classes - 1)), _SUREST)[:, None]
        gaps, others = logits.max(axis=1, keepdims=True) - logits, xp.arange(classes)[None] != predicted[:, None]
        sharpness = xp.zeros_like(gaps[:, :1])
        for _ in range(12):  # Newton's method. The function is convex, so no step overshoots.
            odds = xp.where(others, xp.exp(-sharpness * gaps), 0)
            total, slope = odds.sum(axis=1, keepdims=True), (odds * gaps).sum(axis=1, keepdims=True)
            sharpness = sharpness + (xp.log(total) + wanted) * total / (slope + 1e-20)
        odds = xp.exp(-sharpness * gaps)
        return odds / odds.sum(axis=1, keepdims=True)

    def with_mean(self, accuracy: float, features: np.ndarray, predicted: np.ndarray) -> "Calibration":
        """Changes the offset, so that the mean confidence of these predictions is `accuracy`."""
        log_odds, accuracy = self.log_odds(features, predicted), float(np.clip(accuracy, 1e-4, 1 - 1e-4))
        change = optimize.brentq(lambda change: special.expit(log_odds + change).mean() - accuracy, -1e3, 1e3)
        return self._replace(offset=np.asarray(self.offset + change, np.float32))


class Fitted(NamedTuple):
    calibration: Calibration
    doubt: float  # `DOUBT`, or less if the user's labels have narrowed it.
    agreement: float  # Its logit.
    unadapted: np.ndarray  # What the regression predicts for the target if the shift is left in.


def fit_witnesses(features: Features, prior: np.ndarray) -> Fitted:
    """Fits the witnesses. `prior` holds the shares of the target's classes, or is empty."""
    source, target, known = unit(features.source), unit(features.target), features.one_hot(features.source_labels)
    middle, frequencies = source.mean(axis=0), known.mean(axis=0)
    centred = unit(source - middle)
    linear = _ridge(centred, known - frequencies)
    unadapted = np.argmax(unit(target - middle) @ linear + frequencies, axis=1)

    def decisiveness(centre: np.ndarray) -> float:
        scores = unit(target - centre) @ linear + frequencies
        return float(_margin(scores, scores.argmax(axis=1)).mean())

    def centre_for(shares: np.ndarray) -> np.ndarray:
        return target.mean(axis=0) - shares.astype(np.float32) @ features.class_means(source) + middle

    # The shift between the domains depends on the target's class shares. Very wrong shares blur the scores.
    centre, uneven = centre_for(prior if len(prior) else frequencies), centre_for(features.one_hot(unadapted).mean(0))
    if not len(prior) and decisiveness(uneven) > _CLEARLY * decisiveness(centre):
        centre = uneven
    target = unit(target - centre)

    usable = np.flatnonzero(features.labels < features.num_classes)[:_MOST_LABELS]
    labelled, labels = unit(unit(features.labelled[usable]) - centre), features.labels[usable]
    # A Gaussian process corrects the regression, as in `methods.few_labels`. It has a closed form for leaving one out.
    inverse = np.linalg.inv(_similarity(labelled, labelled.T) + _LABEL_NOISE * np.eye(len(labels), dtype=np.float32))
    corrections = inverse @ (features.one_hot(labels) - labelled @ linear - frequencies)
    left_out = features.one_hot(labels) - corrections / inverse.diagonal()[:, None]

    scores = target @ linear + frequencies + _similarity(target, labelled.T) @ corrections
    first, smoothed, seeds = scores.argmax(axis=1), unit(smoother(target)(target)), features.class_means(centred)
    clustered = first
    for _ in range(10):
        centres = unit(features.one_hot(clustered).T @ smoothed + seeds)
        clustered = np.argmax(smoothed @ centres.T, axis=1)
    # The gate asks the regression before its correction. Labels are given where the clusters err, and would close it.
    plain = target @ linear + frequencies
    agrees, margins = clustered == first, _margin(plain, plain.argmax(axis=1))
    overturned = np.mean(~agrees[margins >= np.median(margins)]) / (1 - 1 / features.num_classes)
    clusters, agreement = np.exp(-overturned / _GATE) * centres.T, float(special.logit((agrees.mean() + 0.01) / 1.02))

    guessed, offset = left_out.argmax(axis=1), _AGREEMENT * agreement + _OFFSET
    expected = _LINEAR * _margin(left_out, guessed) + _CLUSTERS * _margin(labelled @ clusters, guessed) + offset
    change, doubt = _posterior(expected, guessed == labels)
    # The corrected regression only stands in for the model, so some doubt remains however many labels there are.
    doubt = min(DOUBT, float(np.hypot(doubt, DOUBT / 2)))
    # Not every runtime for an exported model takes empty arrays.
    labelled, corrections = (np.pad(it, ((0, int(not len(labels))), (0, 0))) for it in (labelled, corrections))
    arrays = centre, linear, frequencies, clusters, labelled.T, corrections, [_LINEAR, _CLUSTERS], offset + change
    return Fitted(Calibration(*(np.asarray(it, np.float32, order="C") for it in arrays)), doubt, agreement, unadapted)


def estimated_accuracy(confidence: np.ndarray, doubt: float) -> dict[str, Any]:
    """The mean confidence, and a range for the accuracy. It allows for chance, and for twice the `doubt`."""
    confidence = confidence.astype(float)
    value, log_odds = confidence.mean(), special.logit(confidence)
    by_chance = 2 * np.sqrt(np.sum(confidence * (1 - confidence)) + 1) / len(confidence)
    below, above = (
        np.hypot(special.expit(log_odds + error).mean() - value, by_chance) + _SLACK
        for error in (-2 * doubt, 2 * doubt)
    )
    return {"value": float(value), "interval": np.clip([value - below, value + above], 0, 1).tolist()}


def coverage_curve(confidence: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The mean of `right` over the surest image, the surest two images, and so on."""
    return np.cumsum(right[np.argsort(-confidence, kind="stable")], dtype=float) / np.arange(1, len(right) + 1)


def _similarity(rows: Any, columns: Any) -> Any:
    return rows.__array_namespace__().exp(2 * (rows @ columns - 1))


def _margin(scores: Any, predicted: Any) -> Any:
    xp = scores.__array_namespace__()
    is_predicted = xp.arange(scores.shape[1])[None] == predicted[:, None]
    return xp.where(is_predicted, scores, 0).sum(axis=1) - xp.where(is_predicted, -1e4, scores).max(axis=1)


def _ridge(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """It solves the smaller of the two equivalent systems, since given features can be very wide."""
    penalty = _RIDGE * np.eye(min(rows.shape), dtype=np.float32)
    if len(rows) < rows.shape[1]:
        return rows.T @ np.linalg.solve(rows @ rows.T + penalty, values)
    return np.linalg.solve(rows.T @ rows + penalty, rows.T @ values)


def _posterior(log_odds: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """The mean and the standard deviation of the logits' common error, given which of some predictions were right."""
    if not len(right):
        return 0.0, DOUBT
    errors = np.linspace(-12, 12, 961)
    likelihoods = special.log_expit(np.where(right, 1, -1) * (log_odds + errors[:, None])).sum(axis=1)
    # The prior is Student's t with 8 degrees of freedom. Its heavy tails let enough labels overrule the witnesses.
    weights = special.softmax(likelihoods - 4.5 * np.log1p((errors / DOUBT) ** 2 / 8))
    mean = float(weights @ errors)
    return mean, float(np.sqrt(weights @ (errors - mean) ** 2))
