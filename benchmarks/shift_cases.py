"""Copies of the real shifts with uneven, absent and unknown classes. Target labels build them, and score them."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from real_shifts import OFFICE, PAIRS, dataset_of
from shift_features import Bench, Rows

from uda_jax.feature_space.features import Features

DATASETS = list(dict.fromkeys(map(dataset_of, PAIRS + OFFICE)))


class Case(NamedTuple):
    """A target label that equals the number of classes means unknown."""

    datasets: tuple[str, ...]
    kind: str
    source: np.ndarray
    source_labels: np.ndarray
    target: np.ndarray
    labels: np.ndarray
    texts: np.ndarray | None

    @classmethod
    def of(cls, datasets: tuple[str, ...], kind: str, source: Rows, target: Rows) -> "Case":
        classes, known = np.unique(source.labels, return_inverse=True)
        labels = np.where(np.isin(target.labels, classes), np.searchsorted(classes, target.labels), len(classes))
        texts = np.stack([source.texts[name] for name in classes]) if source.texts else None
        return cls(datasets, kind, source.features, known, target.features, labels, texts)

    @property
    def num_classes(self) -> int:
        return int(self.source_labels.max()) + 1

    @property
    def features(self) -> Features:
        source, labels, target = self.source, self.source_labels, self.target
        return Features(source, labels, target, target[:0], labels[:0], self.num_classes, self.texts)


def thinned(target: Rows, shares: np.ndarray, random: np.random.Generator) -> Rows:
    """Drops images, so that the classes get these shares in a random order. A rare class may keep fewer."""
    _, labels, counts = np.unique(target.labels, return_inverse=True, return_counts=True)
    chances = (random.permutation(shares) / counts)[labels]
    return target.where(random.random(len(labels)) * np.quantile(chances[chances > 0], 0.8) < chances)


def ten_to_one(target: Rows, random: np.random.Generator) -> Rows:
    return thinned(target, np.geomspace(1, 0.1, len(set(target.labels))), random)


def without_every_third_class(source: Rows, first: int) -> Rows:
    return source.of_classes(name for number, name in enumerate(sorted(set(source.labels))) if number % 3 != first)


def closed_cases(bench: Bench, copies: int) -> Iterator[Case]:
    """Each task as it is, and with other class shares in the target. For no shift, the source is split in two."""
    for task in PAIRS + OFFICE:
        (source, target), random, name = bench.domains(task), _random(task), (dataset_of(task),)
        count, half = len(set(source.labels)), random.random(len(source.labels)) < 0.5
        yield Case.of(name, "whole", source, target)
        others = [
            ("10 to 1", source, ten_to_one(target, random)),
            ("absent", source, thinned(target, (np.arange(count) >= count // 3) + 0.05 * (count == 2), random)),
            ("one class", source, thinned(target, np.r_[9 * (count - 1), np.ones(count - 1)], random)),
            ("10 to 1", source, ten_to_one(target, random)),
            ("no shift", source.where(half), source.where(~half)),
        ]
        yield from (Case.of(name, *each) for each in others[:copies] if len(set(each[1].labels)) == count)


def nearly_one_class(target: Rows, name: str, random: np.random.Generator) -> Rows:
    """All images of the class, and enough others to make up 5% of the result."""
    is_main = target.labels == name
    rare = random.choice(np.flatnonzero(~is_main), max(1, round(is_main.sum() / 19)), replace=False)
    return target.where(np.concatenate([np.flatnonzero(is_main), rare]))


def one_class_cases(bench: Bench) -> Iterator[Case]:
    for task in PAIRS + OFFICE:
        (source, target), random = bench.domains(task), _random(task)
        for name in random.choice(target.labels, 2):
            yield Case.of((dataset_of(task),), "nearly one class", source, nearly_one_class(target, name, random))


def open_cases(bench: Bench) -> Iterator[Case]:
    """Each task with a third of the classes unknown, with most of them unknown, and with another dataset's images."""
    tasks = PAIRS + OFFICE
    for number, task in enumerate(tasks):
        (source, target), random, name = bench.domains(task), _random(task), (dataset_of(task),)
        classes = random.permutation(sorted(set(source.labels)))
        if len(classes) > 3:
            third = len(classes) // 3
            yield from (
                Case.of(name, "unknown", without_every_third_class(source, third), target) for third in range(3)
            )
            yield Case.of(name, "unknown", source.of_classes(classes[third:]), target)
            for order in (classes, classes[::-1], np.roll(classes, third))[: 3 if source.texts else 1]:
                yield Case.of(name, "unknown", source.of_classes(order[:-third]), target.of_classes(order[third:]))
        if len(classes) > 9:
            yield Case.of(name, "unknown", source.of_classes(classes[:third]), target)
        other = tasks[(number + 9) % len(tasks)]
        foreign = bench.domains(other)[1].where(np.arange(min(len(target.labels) // 4, 100)))
        features, labels = [target.features, foreign.features], [target.labels, np.full(len(foreign.labels), "?")]
        mixed = Rows(np.concatenate(features), np.concatenate(labels), target.texts)
        yield Case.of((*name, dataset_of(other)), "foreign", source, mixed)


def _random(task: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(task.encode()))
