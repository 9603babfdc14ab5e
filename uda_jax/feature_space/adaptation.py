"""From the features of two domains to a calibrated classifier for the target, in one call."""

from typing import NamedTuple

import jax
import numpy as np

from uda_jax.feature_space import fitted
from uda_jax.feature_space.arrays import Array, margin, one_hot, softmax, unit
from uda_jax.feature_space.class_names import Names, names_of
from uda_jax.feature_space.decision import Decision, decision_of, with_labels
from uda_jax.feature_space.dominance import best_vote
from uda_jax.feature_space.drift import TargetSummary, summarise
from uda_jax.feature_space.estimate import after_labels, evidence_of_task, expected_accuracy, shift_to_mean
from uda_jax.feature_space.features import MOST_LABELS, Features
from uda_jax.feature_space.few_labels import corrected, regressed
from uda_jax.feature_space.head import Head, Linear, fit_classifier, fit_clusters, fit_rejector
from uda_jax.feature_space.random_labels import Checked
from uda_jax.feature_space.scaling import Scaler, fit_scaler, narrowed, widened
from uda_jax.feature_space.unknown import evidence_of, unknown_probabilities
from uda_jax.feature_space.vote import Numbers, Prepared, Voted, prepare, vote

_RULED_OUT = -100.0  # The score of a class that the prior excludes.
_FOLDS = 5


class Solution(NamedTuple):
    head: Head
    decision: Decision
    deviation: np.ndarray  # For `estimated_accuracy`.
    unadapted: np.ndarray  # The target's classes by a linear classifier that knows only the source.
    unknown: np.ndarray  # For each target image, the probability that it is of no class, even if none is rejected.
    evidence: np.ndarray  # From `evidence_of_task`.
    checked: Checked | None = None  # If there are random labels.


class Scaled(NamedTuple):
    """The two domains as the vote takes them. The target is that of `Features.whole_target`."""

    scaler: Scaler
    source: Array
    known: Array
    target: Array
    names: Names | None

    @classmethod
    def of(cls, features: Features) -> "Scaled":
        source, known, scaler = features.source, features.known, fit_scaler(features.source, features.target)
        target = features.whole_target()[0]
        names = None if features.class_texts is None else names_of(source, known, target, features.class_texts)
        return cls(scaler, narrowed(scaler(source)), known, narrowed(scaler(target)), names)

    def voted(
        self, numbers: Numbers, prior: Array | None, rows: np.ndarray | slice = slice(None)
    ) -> tuple[Prepared, Voted]:
        names = self.names and self.names._replace(logits=self.names.logits[rows])
        prepared = prepare(self.source, self.known, self.target[rows], names)
        return prepared, best_vote(prepared, numbers) if prior is None else vote(prepared, numbers, prior)


class Unlabelled(NamedTuple):
    """All that is found without the user's labels. It is most of the work, and serves any choice of them."""

    features: Features
    numbers: Numbers
    rejects: bool
    rows: np.ndarray  # Those of `Features.whole_target`.
    scaled: Scaled
    prepared: Prepared
    voted: Voted
    unknown: np.ndarray
    summary: TargetSummary | None

    @classmethod
    def of(cls, features: Features, rejects: bool, unknown: np.ndarray | None, numbers: Numbers) -> "Unlabelled":
        scaled = Scaled.of(features)
        prepared, voted = scaled.voted(numbers, features.prior)
        if unknown is None:
            evidence = evidence_of(scaled.source, scaled.known, prepared, voted.logits, scaled.names)
            unknown = unknown_probabilities(evidence, numbers)
        rows, summary = features.whole_target()[0], summarise(scaled.scaler(features.target))
        unknown = np.pad(unknown, (0, len(rows) - len(unknown)))
        return cls(features, numbers, rejects, rows, scaled, prepared, voted, unknown, summary)


def label_target(features: Features) -> tuple[Array, Names | None]:
    """The part of `solve` that has fixed shapes, and so runs under `jit`. It returns the target's probabilities."""
    scaled, numbers, places = Scaled.of(features), fitted.NUMBERS, features.whole_target()[1]
    prepared, voted = scaled.voted(numbers, features.prior)
    guess = softmax(voted.logits)
    if len(places):
        known = one_hot(features.labels[:MOST_LABELS], features.num_classes)
        guess = corrected(guesses_of(prepared, voted, numbers), scaled.target, places, known, numbers).probabilities
    return guess[: len(features.target)], scaled.names


def guesses_of(prepared: Prepared, voted: Voted, numbers: Numbers) -> list[Array]:
    """The probabilities with and without adapting. The vote is nearly certain of every image, so it is softened."""
    of_vote, of_probe = numbers["label_guesses"]
    return [softmax(of_vote * voted.logits), softmax(of_probe * prepared.plain_scores)]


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
    unlabelled = Unlabelled.of(features, rejects, unknown, numbers or fitted.NUMBERS)
    return solve_with_labels(unlabelled, features.whole_target()[1], features.labels[:MOST_LABELS], features.num_random)


def solve_with_labels(unlabelled: Unlabelled, places: np.ndarray, labels: np.ndarray, num_random: int) -> Solution:
    """`places` are the labelled rows of the whole target. The first `num_random` of them were drawn at random.

    Those teach like all others. To check the result, each is also predicted by a solution that lacks its label.
    """
    (solution, final), count = _taught(unlabelled, places, labels, places[:0]), min(num_random, len(places))
    if not count:
        return solution
    rows, predicted, probabilities, changed = unlabelled.rows, [], [], []
    for fold in np.array_split(np.arange(count), min(count, _FOLDS)):
        without, classes = _taught(unlabelled, np.delete(places, fold), np.delete(labels, fold), places[fold])
        predicted.append(classes[places[fold]])
        probabilities.append(without.head(rows[places[fold]]))
        changed.append(np.delete(classes != final, places).sum() / max(len(rows) - len(places), 1))
    checked = Checked(labels[:count], np.concat(predicted), np.concat(probabilities), float(np.mean(changed)))
    return solution._replace(checked=checked)


def _taught(
    unlabelled: Unlabelled, places: np.ndarray, labels: np.ndarray, unseen: np.ndarray
) -> tuple[Solution, np.ndarray]:
    """Also returns the class of each row. The head is not fitted to the `unseen` rows, so they are as new images."""
    features, numbers, rejects, _, scaled, prepared, voted, unknown, summary = unlabelled
    classes, size, unadapted = features.num_classes, len(features.target), prepared.plain_scores.argmax(axis=1)
    if len(labels):
        guess, known = np.stack([1 - unknown, unknown], axis=1), one_hot(labels == classes, 2)
        unknown = regressed([guess], scaled.target, places, known, numbers).probabilities[:, 1]

    # Rejected images would pull the known classes about, so the vote is taken again without them.
    rejected = rejects & (unknown >= 0.5)
    kept = ~rejected | rejected.all()
    if not kept.all():
        prepared, voted = scaled.voted(numbers, features.prior, kept)
    guess, rows = softmax(voted.logits), unlabelled.rows[kept]
    decision, slopes = decision_of(prepared, voted, guess.argmax(axis=1), scaled.names), np.array(numbers["margins"])
    teaches = kept[places] & (labels < classes)
    taught, at = labels[teaches], np.cumsum(kept)[places[teaches]] - 1
    if len(taught):
        guesses, known = guesses_of(prepared, voted, numbers), one_hot(taught, classes)
        guess, left_out, weights = corrected(guesses, scaled.target[kept], at, known, numbers)
        decision = with_labels(decision, weights, float(np.mean(guess.argmax(axis=1) != voted.logits.argmax(axis=1))))
        slopes[0] *= weights.sum()  # The source's probe says no more of the confidence than of the labels.

    given = np.full(len(kept), classes)
    given[~rejected] = guess.argmax(axis=1)[~rejected[kept]]
    seen = ~np.isin(np.arange(len(kept)), unseen)
    seen |= not (seen & kept).any()
    head = _head(unlabelled._replace(prepared=prepared, voted=voted, unknown=unknown), given, guess, kept, seen)
    # The margins rank the predictions, and the task's evidence sets the mean confidence in those of the vote.
    head, evidence = head._replace(slopes=slopes, summary=summary), evidence_of_task(prepared, voted)
    accuracy = expected_accuracy(evidence, np.array(numbers["accuracy"]), prepared)
    head = head._replace(offset=shift_to_mean(head.log_odds(rows, guess.argmax(axis=1)), accuracy))
    deviation = np.array(numbers["deviation_if_rejecting" if rejected.any() else "deviation"])
    if len(taught):
        guessed = left_out.argmax(axis=1)
        expected = slopes @ [head.margins(rows[at], guessed)[0], margin(left_out, guessed) / 2] + head.offset
        change, deviation = after_labels(expected, guessed == taught, deviation)
        head = head._replace(offset=head.offset + change)
    head = jax.tree.map(lambda array: np.asarray(array, np.float32, order="C"), head)
    return Solution(head, decision, deviation, unadapted[:size], unknown[:size], evidence), given


def _head(found: Unlabelled, labels: np.ndarray, guess: np.ndarray, kept: np.ndarray, seen: np.ndarray) -> Head:
    """It lacks its slopes and its offset. `labels` are for the whole target, and `guess` is for its `kept` rows."""
    features, scaled, probe = found.features, found.scaled, found.prepared.probe
    scaler, width = scaled.scaler, features.target.shape[1]
    whole_target = scaler(found.rows)
    shift = found.voted.excess / scaled.known.sum(axis=0).clip(min=1) @ scaled.known.T
    source = scaled.source if scaled.source.shape[1] == width else scaler(features.source)
    centre = whole_target[kept].mean(axis=0, keepdims=True) - shift @ source
    rows = narrowed(unit(whole_target[seen] - centre))
    # The source counts both as it is, so that the model keeps it, and as it would be in the target.
    sources = [narrowed(unit(source - middle)) for middle in (centre, source.mean(axis=0, keepdims=True))]
    columns = features.num_classes + found.rejects
    classifier, left_out = fit_classifier(sources, features.source_labels, rows, labels[seen], columns)
    if features.prior is not None:
        classifier.bias[0, np.flatnonzero(features.prior == 0)] = _RULED_OUT
    rejector = fit_rejector(classifier(rows), left_out[kept[seen]], found.unknown[seen]) if found.rejects else None
    parts = classifier, Linear(probe.weights, probe.frequencies), fit_clusters(rows[kept[seen]], guess[seen[kept]])
    classifier, of_probe, clusters = (part._replace(weights=widened(part.weights, width)) for part in parts)
    return Head(scaler, centre, classifier, of_probe, clusters, None, 0.0, rejector)
