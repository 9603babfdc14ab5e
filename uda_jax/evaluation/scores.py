"""Scoring predictions against labels. Both are positions in the classes, and -1 stands for none."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_Z = 1.959964  # All intervals are at 95%.


def positions(labels: Iterable[str | None], classes: Sequence[str]) -> np.ndarray:
    """A label that is not among `classes` counts as none."""
    position_of: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    return np.array([position_of.get(label, -1) for label in labels], np.int32)


def accuracy(predicted: np.ndarray, labels: np.ndarray) -> float | None:
    """The share that is right among the images with a prediction and a label; None if there are none."""
    scored = (predicted >= 0) & (labels >= 0)
    return float(np.mean(predicted[scored] == labels[scored])) if scored.any() else None


def confusion(predicted: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """`[label, prediction]`: how many labelled images there are of each pair."""
    pairs = (labels.astype(np.int64) * num_classes + predicted)[labels >= 0]
    return np.bincount(pairs, minlength=num_classes**2).reshape(num_classes, num_classes)


def scores(predicted: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> dict[str, Any] | None:
    """What `result.json` has under `scores`. A share of no images is None."""
    predicted, labels = predicted[labels >= 0], labels[labels >= 0]
    if not len(labels):
        return None
    right, true, given = (
        np.bincount(each, minlength=len(classes)).tolist() for each in (labels[predicted == labels], labels, predicted)
    )
    per_class = {
        name: {
            "images": count,
            "precision": hits / guesses if guesses else None,
            "recall": hits / count if count else None,
        }
        for name, hits, count, guesses in zip(classes, right, true, given, strict=True)
    }
    return {
        "images": len(labels),
        "accuracy": sum(right) / len(labels),
        "interval": _wilson_interval(sum(right), len(labels)),
        "balanced_accuracy": float(np.mean([each["recall"] for each in per_class.values() if each["images"]])),
        "per_class": per_class,
    }


def gain(before: np.ndarray, after: np.ndarray, labels: np.ndarray) -> dict[str, Any] | None:
    """The change in accuracy on the same images, with the paired interval of Agresti and Min (2005)."""
    was_right, is_right = ((predicted == labels)[labels >= 0] for predicted in (before, after))
    if not len(is_right):
        return None
    mended, broken = int(np.sum(is_right & ~was_right)), int(np.sum(was_right & ~is_right))
    count = len(is_right) + 2  # Half an image joins each of the four cells.
    centre = (mended - broken) / count
    margin = _Z * math.sqrt(mended + broken + 1 - count * centre**2) / count
    return {
        "accuracy": (mended - broken) / len(is_right),
        "interval": [max(-1.0, centre - margin), min(1.0, centre + margin)],
        "mended": mended,
        "broken": broken,
    }


def _wilson_interval(right: int, count: int) -> list[float]:
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(0.0, centre - margin), min(1.0, centre + margin)]
