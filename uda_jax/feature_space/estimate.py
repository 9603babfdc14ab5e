"""The accuracy that can be expected without target labels, and how far off that estimate may be."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np
from scipy import optimize, special

from uda_jax.feature_space.arrays import margin
from uda_jax.feature_space.vote import Prepared, Voted

_LEAST_SKILL = 0.4  # A run is `uncertain` if its range begins less far than this on the way from a guess to 100%.
_LEAST_SPREAD = 0.1  # Of the target, relative to that of the source's class means.
_WIDEST = 0.5  # A wider range says nothing.


class Estimate(TypedDict):
    value: float
    interval: list[float]
    # If the range is a confidence interval: the labels that it rests on, and how many more would halve it.
    random_labels: NotRequired[int]
    labels_to_halve: NotRequired[int]


def evidence_of_task(prepared: Prepared, voted: Voted) -> np.ndarray:
    """What a task tells of the vote's accuracy. Times the fitted weights, it is the logit of that accuracy."""
    predicted, probe, classes = voted.logits.argmax(axis=1), prepared.probe, voted.logits.shape[1]
    agreement = np.mean(prepared.plain_scores.argmax(axis=1) == predicted)
    shares = np.bincount(predicted, minlength=classes) / len(predicted)
    evidence = {
        "agreement with the plain probe": special.logit((agreement + 0.02) / 1.04),
        "margin of the vote": margin(voted.logits).clip(max=30).mean() / 10,
        "margin of the centred probe": margin(prepared.centred_scores(voted.excess)).mean(),
        "largest share": shares.max(),
        "change in the shares": np.abs(shares - probe.frequencies[0]).sum() / 2,
        "match": np.log(voted.match.clip(min=0.02)),
        "constant": 1,
    }
    return np.array([*evidence.values()])


def expected_accuracy(evidence: np.ndarray, weights: np.ndarray, prepared: Prepared) -> float:
    """A target whose rows hardly differ can be moved onto any class, so there the evidence counts less."""
    guess, spread = 1 / prepared.probe.frequencies.shape[1], np.median(prepared.scaled.squares) ** 0.5
    counted = min(spread / (_LEAST_SPREAD * np.linalg.norm(prepared.scaled.means, axis=1).mean() + 1e-6), 1)
    return float(guess + counted * max(special.expit(evidence @ weights) - guess, 0))


def estimated_accuracy(confidence: np.ndarray, deviation: np.ndarray) -> Estimate:
    """The mean confidence `p`, and a range for the accuracy.

    The range allows for chance, and for an error of `deviation · √(p (1 − p))`. `deviation` is the standard deviation
    of the estimate's logit, with one number for each direction.
    """
    confidence = confidence.astype(float)
    value, by_chance = confidence.mean(), 2 * np.sqrt(np.sum(confidence * (1 - confidence)) + 1) / len(confidence)
    interval = value + np.array([-1, 1]) * np.hypot(deviation * np.sqrt(max(value * (1 - value), 0.01)), by_chance)
    return {"value": float(value), "interval": interval.clip(0, 1).tolist()}


def estimated_per_class(probabilities: np.ndarray, classes: Sequence[str]) -> dict[str, dict[str, float | None]]:
    """Each class's recall and precision, if every image's class is drawn from its `probabilities`."""
    predicted = probabilities.argmax(axis=1)
    right = np.bincount(predicted, probabilities.max(axis=1), len(classes))
    totals = {"recall": probabilities.sum(axis=0, dtype=float), "precision": np.bincount(predicted, None, len(classes))}
    return {
        name: {kind: float(right[label] / total[label]) if total[label] else None for kind, total in totals.items()}
        for label, name in enumerate(classes)
    }


def is_uncertain(estimate: Estimate, num_classes: int) -> bool:
    skill = (num_classes * estimate["interval"][0] - 1) / (num_classes - 1)
    return skill < _LEAST_SKILL or says_nothing(estimate)


def says_nothing(estimate: Estimate) -> bool:
    return bool(np.ptp(estimate["interval"]) > _WIDEST)


def shift_to_mean(log_odds: np.ndarray, mean: float) -> float:
    """What must be added to all `log_odds`, so that their probabilities have that mean."""
    mean = float(np.clip(mean, 1e-4, 1 - 1e-4))
    return optimize.brentq(lambda change: special.expit(log_odds + change).mean() - mean, -1e3, 1e3)


def after_labels(log_odds: np.ndarray, right: np.ndarray, deviation: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns the common error of all logits, and the remaining deviation, given which predictions were right."""
    errors, scale = np.linspace(-12, 12, 961), deviation.mean()
    likelihoods = special.log_expit(np.where(right, 1, -1) * (log_odds + errors[:, None])).sum(axis=1)
    # The prior is Student's t with 8 degrees of freedom. Its heavy tails let enough labels overrule the estimate.
    weights = special.softmax(likelihoods - 4.5 * np.log1p((errors / scale) ** 2 / 8))
    mean = float(weights @ errors)
    # The labels test a classifier that only resembles the model, so some error remains however many there are.
    return mean, np.minimum(deviation, np.hypot(np.sqrt(weights @ (errors - mean) ** 2), scale / 2))


def coverage_curve(confidence: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The mean of `right` over the surest image, the surest two images, and so on."""
    return np.cumsum(right[np.argsort(-confidence, kind="stable")], dtype=float) / np.arange(1, len(right) + 1)
