"""Fits every number of `auto` that was not set by hand, and writes them to `uda_jax/feature_space/fitted.py`.

    python benchmarks/fit_auto.py --workdir=runs/field --data=data

`--data` is as for real_shifts.py. The numbers are fitted once on all datasets, and once more without each of them.
The latter go to `benchmarks/left_out.json`, so that the other benchmarks can measure a dataset with numbers that have
not seen it.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fit_labels import fit_labels
from fit_vote import START, fit_vote
from real_shifts import LEFT_OUT
from scipy import special
from shift_cases import DATASETS, Case, closed_cases, one_class_cases, open_cases
from shift_features import Bench
from sklearn.linear_model import LogisticRegression

from uda_jax.feature_space import fitted
from uda_jax.feature_space.adaptation import Scaled, solve
from uda_jax.feature_space.checks import reverse_loss
from uda_jax.feature_space.dominance import both_votes
from uda_jax.feature_space.estimate import estimated_accuracy
from uda_jax.feature_space.unknown import evidence_of, evidence_of_scores, unknown_probabilities
from uda_jax.feature_space.vote import prepare
from uda_jax.models.backbones import BEST_BACKBONE, FAST_BACKBONE
from uda_jax.runtime.backend import keep_compiled_programs

_ALL = "all"
_MOST_ROWS = 800  # Of each domain of a case, once the votes are fitted.
_WEIGHTS = {"whole": 1.0, "unknown": 2.0, "with texts": 0.5}  # Any other kind has 0.4. The last is a factor.
_COST = 0.045  # The share of the pairs' targets that rejection may make wrong, on average, though nothing is unknown.
_INSIDE = np.array([0.92, 0.97])  # The share of the cases whose accuracy is not below, and not above, their range.
_FALSE_ALARMS, _HARMLESS = 0.025, 0.02
_MODULE = """\
\"\"\"The fitted numbers. `benchmarks/fit_auto.py` writes this file, so do not edit it.\"\"\"

from typing import Any

# ruff: noqa: E501
# fmt: off
NUMBERS: dict[str, Any] = {{
{entries}}}
"""

Arrays = Sequence[np.ndarray]
Folds = dict[str, dict[str, Any]]  # The numbers, by the dataset that was left out.


class Outcome(NamedTuple):
    """What the numbers that have not seen a case's dataset make of it."""

    margins: np.ndarray  # [rows, 2], for the predictions of `auto` and then for those of an unadapted classifier.
    right: np.ndarray
    evidence: np.ndarray
    reverse_loss: float


def seen_by(fold: str, cases: Sequence[Case], values: Sequence[Any]) -> list[Any]:
    return [value for case, value in zip(cases, values, strict=True) if fold not in case.datasets]


def weights_of(cases: Sequence[Case]) -> list[float]:
    return [_WEIGHTS.get(case.kind, 0.4) * (1 if case.texts is None else _WEIGHTS["with texts"]) for case in cases]


def logistic(fold: str, cases: Sequence[Case], evidence: Arrays, truth: Arrays, shares: Arrays = ()) -> Any:
    """A logistic regression in which a case's weight does not depend on its size. `shares` divide it among its rows."""
    shares = shares or [np.full(len(labels), 1 / len(labels)) for labels in truth]
    weights = [400 * weight * share for weight, share in zip(weights_of(cases), shares, strict=True)]
    rows, answers, counted = (np.concatenate(seen_by(fold, cases, values)) for values in (evidence, truth, weights))
    model = LogisticRegression(C=0.3, fit_intercept=False, solver="newton-cholesky")
    return model.fit(rows.astype(float), answers, counted).coef_[0]


def fit_dominance(cases: Sequence[Case], folds: Folds) -> None:
    """A case counts as much as choosing the better of the two votes gains on it."""
    evidence, gains = [], []
    for case in cases:
        scaled = Scaled.of(case.features)
        *votes, its = both_votes(prepare(*scaled[1:]), folds[case.datasets[0]])
        evidence.append(its[None])
        gains.append(np.diff([np.mean(vote.logits.argmax(axis=1) == case.labels) for vote in votes]))
    for fold, numbers in folds.items():
        numbers["dominance"] = logistic(
            fold, cases, evidence, [gain > 0 for gain in gains], [10 * abs(gain) for gain in gains]
        )


def fit_unknown(cases: Sequence[Case], folds: Folds) -> None:
    evidence, right = [], []
    for case in cases:
        scaled = Scaled.of(case.features)
        prepared, voted = scaled.voted(folds[case.datasets[0]], None)
        evidence.append(evidence_of(scaled.source, scaled.known, prepared, voted.logits, scaled.names))
        right.append(voted.logits.argmax(axis=1) == case.labels)
    truth = [case.labels == case.num_classes for case in cases]
    for fold, numbers in folds.items():
        numbers["unknown"] = logistic(fold, cases, evidence, truth)
        second = [evidence_of_scores(rows, numbers["unknown"]) for rows in evidence]
        numbers["valley"] = logistic(fold, cases, second, truth)
        whole = [position for position, case in enumerate(cases) if case.kind == "whole" and fold not in case.datasets]
        hard = [
            position
            for position in whole
            if cases[position].texts is None and "office31" not in cases[position].datasets
        ]
        logits = [second[position] @ numbers["valley"] for position in hard]

        def cost(change: float, hard: list[int] = hard, logits: list[np.ndarray] = logits) -> float:
            return np.mean(
                [np.mean(right[position] & (own + change > 0)) for position, own in zip(hard, logits, strict=True)]
            )

        change = max(change for change in np.linspace(-3, 0.5, 71) if cost(change) <= _COST)
        numbers["valley"][-2:] += -change, change  # It does not apply where class names work.
        shares = [np.mean(unknown_probabilities(evidence[position], numbers) ** 2) for position in whole]
        numbers["unknown_warning"] = np.quantile(shares, 1 - _FALSE_ALARMS)


def fit_confidence(cases: Sequence[Case], folds: Folds) -> None:
    """Also fits the limit of the `harm` warning."""
    outcomes = []
    for case in cases:
        solution = solve(features := case.features, rejects=False, numbers=folds[case.datasets[0]])
        both = solution.head.logits(case.target).argmax(axis=1), solution.unadapted
        margins = np.concatenate([np.column_stack(solution.head.margins(case.target, predicted)) for predicted in both])
        right = np.concatenate([predicted == case.labels for predicted in both])
        outcomes.append(Outcome(margins, right, solution.evidence, reverse_loss(features, *both)))
    shares = [
        outcome.right.reshape(2, -1).mean(axis=1) for outcome in outcomes
    ]  # Of `auto`, and of the unadapted classifier.
    # For the accuracy, a case is two rows, a right one and a wrong one, which count as much as their shares.
    of_tasks = [np.tile(outcome.evidence, (2, 1)) for outcome in outcomes]
    answers, counts = [np.array([True, False])] * len(cases), [np.array([share[0], 1 - share[0]]) for share in shares]
    # For the margins, the true accuracy is given, so that they explain only how the images of one task differ.
    levels = special.logit(np.clip(shares, 0.02, 0.98))[:, 0]
    of_images = [
        np.column_stack(
            [
                outcome.margins - outcome.margins[: len(case.labels)].mean(axis=0),
                np.tile([level, 1], (len(outcome.right), 1)),
            ]
        )
        for case, outcome, level in zip(cases, outcomes, levels, strict=True)
    ]
    for fold, numbers in folds.items():
        numbers["accuracy"] = logistic(fold, cases, of_tasks, answers, counts)
        numbers["margins"] = logistic(fold, cases, of_images, [outcome.right for outcome in outcomes])[:2]
        seen = seen_by(fold, cases, [*zip(outcomes, shares, strict=True)])
        harmless = [outcome.reverse_loss for outcome, (after, before) in seen if after > before - _HARMLESS]
        numbers["harm"] = np.quantile(harmless, 1 - _FALSE_ALARMS)
    errors = [
        (np.full(len(case.labels), special.expit(outcome.evidence @ folds[case.datasets[0]]["accuracy"])), share[0])
        for case, outcome, share in zip(cases, outcomes, shares, strict=True)
    ]
    fit_deviation("deviation", cases, errors, folds)


def fit_deviation_if_rejecting(cases: Sequence[Case], folds: Folds) -> None:
    errors = []
    for case in cases:
        probabilities = solve(case.features, rejects=True, numbers=folds[case.datasets[0]]).head(case.target)
        errors.append((probabilities.max(axis=1), np.mean(probabilities.argmax(axis=1) == case.labels)))
    fit_deviation("deviation_if_rejecting", cases, errors, folds)


def fit_deviation(name: str, cases: Sequence[Case], errors: Sequence[tuple[np.ndarray, float]], folds: Folds) -> None:
    """The least deviation in each direction with which few accuracies of left-out datasets fall outside their range."""
    grid, needed = np.linspace(0, 1.5, 151), []
    for confidence, accuracy in errors:
        low, high = np.transpose([estimated_accuracy(confidence, deviation)["interval"] for deviation in grid])
        needed.append(
            [grid[np.argmax(np.append(is_inside[:-1], True))] for is_inside in (low <= accuracy, high >= accuracy)]
        )
    for fold, numbers in folds.items():
        values, weights = (np.array(seen_by(fold, cases, values)) for values in (needed, weights_of(cases)))
        numbers[name] = np.quantile(values, _INSIDE, axis=0, weights=weights, method="inverted_cdf").diagonal()


def with_noise(case: Case) -> Case:
    """The target has the source's mean and spread, but nothing of its classes."""
    noise = np.random.default_rng(0).standard_normal(case.target.shape, np.float32)
    return case._replace(kind="noise", target=case.source.mean(axis=0) + case.source.std(axis=0) * noise)


def shortened(case: Case, rows: int = _MOST_ROWS) -> Case:
    order = np.random.default_rng(0).permutation(len(case.labels))[:rows]
    return case._replace(target=case.target[order], labels=case.labels[order])


def rounded(numbers: dict[str, Any]) -> dict[str, Any]:
    return {name: np.round(np.asarray(values, float), 3).tolist() for name, values in sorted(numbers.items())}


def fit_without_labels(benches: Sequence[Bench], copies: dict[str, int], stored: Folds | None) -> Folds:
    """If numbers are `stored`, the votes keep theirs."""
    closed = [case for bench in benches for case in closed_cases(bench, copies[bench.backbone])]
    names = [*DATASETS, _ALL]
    if stored:
        folds = {name: {key: numbers[key] for key in START} for name, numbers in stored.items()}
    else:
        votes = fit_vote(closed, names)
        folds = {name: {key: values[row] for key, values in votes.items()} for row, name in enumerate(names)}
    for numbers in folds.values():  # `solve` reads these before they are fitted, but nothing here depends on them.
        numbers |= {"margins": [0, 0], "accuracy": [0] * 7, "deviation": [0, 0], "deviation_if_rejecting": [0, 0]}

    closed = list(map(shortened, closed))
    # The whole tasks count twice here, so that the usual case does not pay for the rare one.
    fit_dominance(
        [*closed, *(case for case in closed if case.kind == "whole"), *map(shortened, one_class_cases(benches[0]))],
        folds,
    )
    with_unknown = [shortened(case) for bench in benches for case in open_cases(bench)]
    with_unknown += [case for case in closed if case.kind in ("whole", "absent", "no shift")]
    fit_unknown(with_unknown, folds)
    fit_confidence([*closed, *(with_noise(case) for case in closed[::16])], folds)
    fit_deviation_if_rejecting(with_unknown[::3], folds)

    return folds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--keep-votes", action="store_true", help="fit only the other numbers, which is quicker")
    parser.add_argument("--only-labels", action="store_true", help="fit only the numbers for a few labels")
    parser.add_argument("--for-default", action="store_true", help="use the default backbone in place of SigLIP")
    arguments = parser.parse_args()
    copies = {FAST_BACKBONE: 5} | ({BEST_BACKBONE: 2} if arguments.for_default else {"siglip_base": 1})  # Of each task.
    if arguments.for_default:
        _WEIGHTS["with texts"] = 1.0
    keep_compiled_programs()
    benches = [Bench(arguments.workdir, arguments.data, backbone) for backbone in copies]
    folds = json.loads(LEFT_OUT.read_text()) | {_ALL: dict(fitted.NUMBERS)}
    if not arguments.only_labels:
        folds = fit_without_labels(benches, copies, folds if arguments.keep_votes else None)
    fit_labels([shortened(case, 400) for case in closed_cases(benches[0], 2)], folds)

    entries = "".join(f'    "{name}": {values},\n' for name, values in rounded(folds.pop(_ALL)).items())
    Path(fitted.__file__).write_text(_MODULE.format(entries=entries))
    lines = [f"  {json.dumps(name)}: {json.dumps(rounded(numbers))}" for name, numbers in folds.items()]
    LEFT_OUT.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
