"""Measures what a few labels gain and guarantee, and how well drift is detected. It prints a Markdown table.

    python benchmarks/decisions.py labels --workdir=runs/field --data=data

`--data` is as for real_shifts.py. Target labels only answer `to_label.csv`, build the cases and score. Each task is
measured with the numbers that were fitted without its dataset. The seed orders the target's images.
"""

import numpy as np
from fit_labels import suggested
from real_shifts import OFFICE, PAIRS, dataset_of
from shift_cases import Case, ten_to_one, without_every_third_class
from shift_features import Bench
from shift_tables import Figures, Tables, measure
from sklearn.linear_model import LogisticRegression

from uda_jax.feature_space import fitted
from uda_jax.feature_space.adaptation import Solution, Unlabelled, solve_with_labels
from uda_jax.feature_space.arrays import unit
from uda_jax.feature_space.estimate import estimated_accuracy, estimated_per_class
from uda_jax.feature_space.random_labels import TargetScores, guaranteed

_DRAWS, _RANDOM_LABELS, _RECALL, _BATCH = 200, 60, 0.9, 50


def shuffled(bench: Bench, task: str, seed: int) -> Case:
    source, target = bench.domains(task)
    return Case.of((), "", source, target.where(np.random.default_rng(seed).permutation(len(target.labels))[:1000]))


def without_labels(case: Case) -> Unlabelled:
    return Unlabelled.of(case.features, False, None, fitted.NUMBERS)


def solved(unlabelled: Unlabelled, case: Case, rows: list[int] | np.ndarray, num_random: int = 0) -> Solution:
    places = np.array(rows, int)
    return solve_with_labels(unlabelled, places, case.labels[places], num_random)


def on_the_rest(probabilities: np.ndarray, case: Case, rows: list[int] | np.ndarray) -> float:
    return 100 * np.delete(probabilities.argmax(axis=1) == case.labels, np.array(rows, int)).mean()


def regression(case: Case, rows: np.ndarray) -> np.ndarray:
    """Each domain is centred on its own mean. The labelled images weigh as much as the whole source."""
    source, target = (unit(each - each.mean(axis=0)) for each in (case.source, case.target))
    weights = np.r_[np.ones(len(source)), np.full(len(rows), len(source) / len(rows))]
    model = LogisticRegression(C=3, max_iter=1000)
    return model.fit(np.r_[source, target[rows]], np.r_[case.source_labels, case.labels[rows]], weights).predict_proba(
        target
    )


def labels(bench: Bench, task: str, seed: int) -> Figures:
    """Every figure is on the images that got no label. A target of 100 images gets at most 50 labels."""
    case, random = shuffled(bench, task, seed), np.arange(30)
    unlabelled, most = without_labels(case), len(case.labels) // 2

    def after(*rounds: int) -> tuple[float, list[int]]:
        rows: list[int] = []
        for count in rounds:
            rows += suggested(unlabelled, case.labels, rows, min(count, most - len(rows)))[0]
        return on_the_rest(solved(unlabelled, case, rows).head(case.target), case, rows), rows

    before, (thirty, rows) = solved(unlabelled, case, []).head(case.target), after(30)
    estimate = 100 * np.delete(solved(unlabelled, case, rows).head(case.target), rows, axis=0).max(axis=1).mean()
    return {
        "No labels": on_the_rest(before, case, []),
        "Regression, 30 random": on_the_rest(regression(case, random), case, random),
        "30 random": on_the_rest(solved(unlabelled, case, random).head(case.target), case, random),
        "10": after(10)[0],
        "30": thirty,
        "3 × 10": after(10, 10, 10)[0],
        "100": after(100)[0],
        "Gain of 30 on the same images": thirty - on_the_rest(before, case, rows),
        "Error of the estimate with 30": abs(estimate - thirty),
    }


def unknown(bench: Bench, task: str, seed: int) -> Figures:
    """Every third class is unknown, and the seed says which. Both figures are on the images that got no label."""
    source, target = bench.domains(task)
    order = np.random.default_rng(seed).permutation(len(target.labels))
    case = Case.of((), "", without_every_third_class(source, seed % 3), target.where(order))
    unlabelled = Unlabelled.of(case.features, True, None, fitted.NUMBERS)
    rows = suggested(unlabelled, case.labels, [], 30)[0]
    return {
        name: on_the_rest(solved(unlabelled, case, given).head(case.target), case, rows)
        for name, given in (("No labels", []), ("30", rows))
    }


def guarantees(bench: Bench, task: str, seed: int) -> Figures:
    """A quarter of the target is set aside as new images. Each draw has 10, 30 or 60 random labels in turn.

    The recall is that of the new images, for each class that has enough labels, or else with the guessed threshold.
    """
    whole, random = shuffled(bench, task, seed), np.random.default_rng(seed)
    cut = len(whole.labels) // 4
    case = whole._replace(target=whole.target[cut:], labels=whole.labels[cut:])
    new, truth, unlabelled = whole.target[:cut], whole.labels[:cut], without_labels(case)
    found: dict[str, list[float]] = {name: [] for name in ("Inside", "Width", "Conformal", "Guessed")}
    for draw in range(_DRAWS):
        count = min((10, 30, _RANDOM_LABELS)[draw % 3], len(case.labels) // 2)
        rows = random.permutation(len(case.labels))[:count]
        solution = solved(unlabelled, case, rows, count)
        probabilities = solution.head(case.target)
        accuracy = on_the_rest(probabilities, case, rows) / 100
        guessed = estimated_accuracy(np.delete(probabilities, rows, axis=0).max(axis=1), solution.deviation)
        low, high = guaranteed(guessed, solution.checked, len(case.labels) - count)["interval"]
        found["Inside"].append(low <= accuracy <= high)
        found["Width"].append(high - low)
        scores, of_new = TargetScores.of(probabilities, solution.checked), solution.head(new)
        for label in np.unique(truth):
            threshold, members = scores.threshold(label, _RECALL), of_new[truth == label]
            recall = np.mean((members[:, label] >= threshold.value) | (members.argmax(axis=1) == label))
            found["Conformal" if threshold.is_conformal else "Guessed"].append(recall)
    return {name: 100 * np.mean(values) if values else np.nan for name, values in found.items()}


def recall(bench: Bench, task: str, seed: int) -> Figures:
    """Without any label: how far off each class's estimates are, and what a guessed threshold finds."""
    case = shuffled(bench, task, seed)
    probabilities = solved(without_labels(case), case, []).head(case.target)
    predicted, scores, rows = probabilities.argmax(axis=1), TargetScores.of(probabilities, None), []
    for label, estimate in enumerate(
        estimated_per_class(probabilities, list(map(str, range(case.num_classes)))).values()
    ):
        members, flagged = case.labels == label, predicted == label
        lowered = flagged | (probabilities[:, label] >= scores.threshold(label, _RECALL).value)
        precision = abs(estimate["precision"] - members[flagged].mean()) if flagged.any() else 0
        rows.append(
            [
                abs(estimate["recall"] - flagged[members].mean()),
                precision,
                flagged[members].mean(),
                lowered[members].mean(),
            ]
        )
    names = "Error of the recall", "Error of the precision", "Recall", "With a guessed threshold"
    return dict(zip(names, 100 * np.mean(rows, axis=0), strict=True))


def drift(bench: Bench, task: str, seed: int) -> Figures:
    """Half of the target is held out. The last two columns count single images whose confidence is lowered."""
    (source, target), random = bench.domains(task), np.random.default_rng(seed)
    seen, held_out = (target.where(rows) for rows in np.array_split(random.permutation(len(target.labels))[:1000], 2))
    case = Case.of((), "", source, seen)
    head = solved(without_labels(case), case, []).head
    summary = head.summary
    assert summary
    others = [bench.domains(other)[1].features for other in PAIRS if dataset_of(other) != dataset_of(task)]

    def detected(batches: list[np.ndarray]) -> float:
        drawn = (batch[random.permutation(len(batch))[:_BATCH]] for batch in batches)
        return 100 * np.mean([summary.drift(head.for_drift(rows)["coordinates"])["detected"] for rows in drawn])

    def lowered(features: np.ndarray) -> float:
        return 100 * np.mean(summary.familiarity(head.scaler(features)) < 0.5)

    return {
        "Held out": detected([held_out.features] * 20),
        "The target itself": 100.0 * summary.drift(head.for_drift(seen.features)["coordinates"])["detected"],
        "Another dataset": detected(others),
        "The other domain": detected([source.features] * 20),
        "Shares of 10 to 1": detected([ten_to_one(held_out, random).features for _ in range(20)]),
        "One held-out image": lowered(held_out.features),
        "One of another dataset": lowered(np.concatenate(others)),
    }


TABLES: Tables = {
    "labels": (labels, PAIRS + OFFICE),
    "unknown": (unknown, PAIRS[10:]),  # The others have too few classes.
    "guarantees": (guarantees, PAIRS),
    "recall": (recall, PAIRS),
    "drift": (drift, PAIRS + OFFICE),
}


if __name__ == "__main__":
    measure(__doc__, TABLES)
