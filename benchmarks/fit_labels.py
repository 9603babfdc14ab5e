"""Fits the numbers with which `auto` uses a few labels. fit_auto.py is the command."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import qmc
from shift_cases import Case

from uda_jax.feature_space.adaptation import Unlabelled, guesses_of, solve_with_labels
from uda_jax.feature_space.arrays import one_hot
from uda_jax.feature_space.few_labels import corrected
from uda_jax.feature_space.suggestions import RANDOM, choose

# The lowest and the highest value that is tried for each number.
_RANGES: dict[str, list[tuple[float, float]]] = {
    "label_guesses": [(0.15, 0.6), (2.5, 10)],
    "label_kernel": [(0.4, 2), (0.1, 1), (0.7, 4), (0.5, 6)],
    "label_spread": [(3, 12), (4, 14)],
}
_CANDIDATES, _BEST = 128, 12
_COUNTS = {"whole": (10, 30, 100)}  # Any other kind of case gets 30 labels.
_LOSS = 3  # A point that labels cost counts as much as so many that they gain.


def suggested(unlabelled: Unlabelled, truth: np.ndarray, known: Sequence[int], count: int) -> tuple[list[int], int]:
    """The first rows of `to_label.csv` after a run with the labels of the rows `known`, and how many are random.

    The random ones come first.
    """
    places, target = np.array(known, int), unlabelled.features.target
    head, free = solve_with_labels(unlabelled, places, truth[places], 0).head, np.delete(np.arange(len(truth)), places)
    chosen = choose(head.rows(target[free]), head(target[free]).max(axis=1), head.rows(target[places]))[:count]
    chosen.sort(key=lambda each: each[1] != RANDOM)
    return [int(free[row]) for row, _ in chosen], sum(reason == RANDOM for _, reason in chosen)


def fit_labels(cases: Sequence[Case], folds: dict[str, dict[str, Any]]) -> None:
    """Tries one fixed set of candidates. A fold takes the geometric mean of those that are best on its datasets."""
    logs = qmc.scale(qmc.Sobol(8, rng=0).random(_CANDIDATES), *np.log(np.concatenate(list(_RANGES.values()))).T)
    gains, datasets = [], []
    for case in cases:
        unlabelled = Unlabelled.of(case.features, False, None, folds[case.datasets[0]])
        for count in (count for count in _COUNTS.get(case.kind, (30,)) if count <= len(case.labels) / 2):
            places = np.array(suggested(unlabelled, case.labels, (), count)[0])
            gains.append([_gain(unlabelled, case, places, _numbers(each)) for each in logs])
            datasets.append(case.datasets[0])
    values = np.minimum(gains, _LOSS * np.array(gains))
    for fold, numbers in folds.items():
        numbers |= _numbers(logs[values[np.array(datasets) != fold].mean(axis=0).argsort()[-_BEST:]].mean(axis=0))


def _numbers(logs: np.ndarray) -> dict[str, list[float]]:
    values = iter(np.exp(logs).tolist())
    return {name: [next(values) for _ in ranges] for name, ranges in _RANGES.items()}


def _gain(unlabelled: Unlabelled, case: Case, places: np.ndarray, numbers: dict[str, list[float]]) -> float:
    guesses, known = (
        guesses_of(unlabelled.prepared, unlabelled.voted, numbers),
        one_hot(case.labels[places], case.num_classes),
    )
    after = corrected(guesses, unlabelled.scaled.target, places, known, numbers).probabilities
    right_after, right_before = (each.argmax(axis=1) == case.labels for each in (after, guesses[0]))
    return np.delete(right_after.astype(int) - right_before, places).mean()
