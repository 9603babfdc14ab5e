"""From the features of two domains to a calibrated classifier for the target, in one call."""

from typing import NamedTuple

import jax
import numpy as np
from scipy import optimize

from uda_jax.feature_space import fitted
from uda_jax.feature_space.arrays import Array, margin, namespace, one_hot, sigmoid, softmax, unit
from uda_jax.feature_space.class_names import Names, names_of
from uda_jax.feature_space.decision import Decision, decision_of
from uda_jax.feature_space.dominance import best_vote
from uda_jax.feature_space.estimate import after_labels, evidence_of_task, expected_accuracy, shift_to_mean
from uda_jax.feature_space.features import Features
from uda_jax.feature_space.few_labels import MOST_LABELS, corrected
from uda_jax.feature_space.head import Head, Linear, Rejector, fit_classifier, fit_clusters
from uda_jax.feature_space.scaling import Scaler, fit_scaler, narrowed, widened
from uda_jax.feature_space.unknown import evidence_of, unknown_probabilities
from uda_jax.feature_space.vote import Numbers, Prepared, Voted, prepare, vote

_SOFTENING = 4.0  # The vote is nearly certain of every image, which a few labels could not overrule.
_RULED_OUT = -100.0  # The score of a class that the prior excludes.


class Solution(NamedTuple):
    head: Head
    decision: Decision
    deviation: np.ndarray  # For `estimated_accuracy`.
    unadapted: np.ndarray  # The target's classes by a linear classifier that knows only the source.
    unknown: np.ndarray  # For each target image, the probability that it is of no class, even if none is rejected.
    evidence: np.ndarray  # From `evidence_of_task`.


class Scaled(NamedTuple):
    """The two domains as the vote takes them. The target begins with the images that the user labelled."""

    scaler: Scaler
    source: Array
    known: Array
    target: Array
    names: Names | None

    @classmethod
    def of(cls, features: Features) -> "Scaled":
        source, known, scaler = features.source, features.known, fit_scaler(features.source, features.target)
        target = namespace(features.target).concat([features.labelled[:MOST_LABELS], features.target])
        names = None if features.class_texts is None else names_of(source, known, target, features.class_texts)
        return cls(scaler, narrowed(scaler(source)), known, narrowed(scaler(target)), names)

    def voted(
        self, numbers: Numbers, prior: Array | None, rows: np.ndarray | slice = slice(None)
    ) -> tuple[Prepared, Voted]:
        names = self.names and self.names._replace(logits=self.names.logits[rows])
        prepared = prepare(self.source, self.known, self.target[rows], names)
        return prepared, best_vote(prepared, numbers) if prior is None else vote(prepared, numbers, prior)


def label_target(features: Features) -> tuple[Array, Names | None]:
    """The part of `solve` that has fixed shapes, and so runs under `jit`. It returns the target's probabilities."""
    scaled, labels = Scaled.of(features), features.labels[:MOST_LABELS]
    guess = softmax(logits := scaled.voted(fitted.NUMBERS, features.prior)[1].logits)
    if len(labels):
        known = one_hot(labels, features.num_classes)
        guess = corrected(softmax(logits / _SOFTENING), scaled.target, known).probabilities
    return guess[len(labels) :], scaled.names


def solve(
    features: Features, rejects: bool, unknown: np.ndarray | None = None, numbers: Numbers | None = None
) -> Solution:
    """Labels the target, and fits a head to those labels.

    Args:
        features: The target may have up to `MOST_IMAGES` rows.
        rejects: Whether the head may predict `unknown`.
        unknown: For each target image, the probability that it is of no class, if other features have shown that.
        numbers: The fitted numbers. Only their own benchmark gives any but the shipped ones.
    """
    numbers, classes, labels = numbers or fitted.NUMBERS, features.num_classes, features.labels[:MOST_LABELS]
    scaled, count = Scaled.of(features), len(labels)
    prepared, voted = scaled.voted(numbers, features.prior)
    unadapted = prepared.probe.plain(scaled.target).argmax(axis=1)
    unknown = _unknown(scaled, prepared, voted, labels, numbers, unknown)

    # Rejected images would pull the known classes about, so the vote is taken again without them.
    rejected = rejects & (unknown >= 0.5)
    kept = ~rejected | rejected.all()
    if not kept.all():
        prepared, voted = scaled.voted(numbers, features.prior, kept)
    guess, taught = softmax(voted.logits), labels[kept[:count]]
    # An image that is labelled unknown is kept only if all images are rejected, or if a copy of it has a class.
    taught = taught[: int(np.argmin(np.append(taught < classes, False)))]
    if len(taught):
        guess, left_out = corrected(softmax(voted.logits / _SOFTENING), scaled.target[kept], one_hot(taught, classes))

    given = np.full(len(kept), classes)
    given[~rejected] = guess.argmax(axis=1)[~rejected[kept]]
    evidence = evidence_of_task(prepared, voted)
    head = _head(scaled, features, prepared, voted, given, guess, kept, unknown if rejects else None)
    # The margins rank the predictions, and the task's evidence sets the mean confidence in those of the vote.
    rows, head = (
        np.concat([features.labelled[:count], features.target])[kept],
        head._replace(slopes=np.array(numbers["margins"])),
    )
    accuracy = expected_accuracy(evidence, np.array(numbers["accuracy"]), prepared)
    head = head._replace(offset=shift_to_mean(head.log_odds(rows, guess.argmax(axis=1)), accuracy))
    deviation = np.array(numbers["deviation_if_rejecting" if rejected.any() else "deviation"])
    if len(taught):
        guessed = left_out.argmax(axis=1)
        expected = (
            head.slopes @ [head.margins(rows[: len(taught)], guessed)[0], margin(left_out, guessed) / 2] + head.offset
        )
        change, deviation = after_labels(expected, guessed == taught, deviation)
        head = head._replace(offset=head.offset + change)
    decision = decision_of(prepared, voted, guess.argmax(axis=1), scaled.names)
    head = jax.tree.map(lambda array: np.asarray(array, np.float32, order="C"), head)
    return Solution(head, decision, deviation, unadapted[count:], unknown[count:], evidence)


def _unknown(
    scaled: Scaled, prepared: Prepared, voted: Voted, labels: np.ndarray, numbers: Numbers, given: np.ndarray | None
) -> np.ndarray:
    is_unknown = labels == scaled.known.shape[1]
    if given is not None:
        return np.concat([is_unknown, given])
    evidence = evidence_of(scaled.source, scaled.known, prepared, voted.logits, scaled.names)
    unknown = unknown_probabilities(evidence, numbers)
    if not len(labels):
        return unknown
    return corrected(np.stack([1 - unknown, unknown], axis=1), scaled.target, one_hot(is_unknown, 2))[0][:, 1]


def _head(
    scaled: Scaled,
    features: Features,
    prepared: Prepared,
    voted: Voted,
    labels: np.ndarray,
    guess: np.ndarray,
    kept: np.ndarray,
    unknown: np.ndarray | None,
) -> Head:
    """It lacks its slopes and its offset. `labels` are for the whole target, and `guess` is for its `kept` rows."""
    scaler, probe, classes, width = scaled.scaler, prepared.probe, features.num_classes, features.target.shape[1]
    whole_target = scaler(np.concat([features.labelled[:MOST_LABELS], features.target]))
    shift = voted.excess / scaled.known.sum(axis=0).clip(min=1) @ scaled.known.T
    source = scaled.source if scaled.source.shape[1] == width else scaler(features.source)
    centre = whole_target[kept].mean(axis=0, keepdims=True) - shift @ source
    rows = narrowed(unit(whole_target - centre))
    # The source counts both as it is, so that the model keeps it, and as it would be in the target.
    sources = [narrowed(unit(source - middle)) for middle in (centre, source.mean(axis=0, keepdims=True))]
    classifier, left_out = fit_classifier(
        sources, features.source_labels, rows, labels, classes + (unknown is not None)
    )
    if features.prior is not None:
        classifier.bias[0, np.flatnonzero(features.prior == 0)] = _RULED_OUT
    rejector = None if unknown is None else _rejector(classifier(rows), left_out[kept], unknown)
    parts = classifier, Linear(probe.weights, probe.frequencies), fit_clusters(rows[kept], guess)
    classifier, of_probe, clusters = (part._replace(weights=widened(part.weights, width)) for part in parts)
    return Head(scaler, centre, classifier, of_probe, clusters, None, 0.0, rejector)


def _rejector(scores: np.ndarray, left_out: np.ndarray, unknown: np.ndarray) -> Rejector:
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
