"""Scores predictions against labels. Both are given as class indices, where -1 means "none"."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import stats
from sklearn.metrics import confusion_matrix

from uda_jax.evaluation.result_types import Gain, Scores

_Z = 1.959964  # The normal quantile for a 95% confidence interval.


def positions(labels: Iterable[str | None], classes: Sequence[str]) -> np.ndarray:
    """Returns the index of each label in `classes`, or -1 if the label is None or is not among them."""
    position_of: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    return np.array([position_of.get(label, -1) for label in labels], np.int32)


def accuracy(predicted: np.ndarray, labels: np.ndarray) -> float | None:
    """Returns the accuracy on the images that have both a prediction and a label, or None if there are none."""
    scored = (predicted >= 0) & (labels >= 0)
    return float(np.mean(predicted[scored] == labels[scored])) if scored.any() else None


def confusion(predicted: np.ndarray, labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Returns the confusion matrix of the labelled images, as counts indexed by `[label, prediction]`."""
    return confusion_matrix(labels[labels >= 0], predicted[labels >= 0], labels=range(num_classes))


def scores(
    predicted: np.ndarray, labels: np.ndarray, classes: Sequence[str], has_unknown: bool = False
) -> Scores | None:
    """Returns the `scores` entry of `result.json`, or None if no image has a label.

    A class's precision is None if the class was never predicted, and its recall is None if it has no images. With
    `has_unknown`, the last class stands for all classes that the source lacks.
    """
    predicted, labels = predicted[labels >= 0], labels[labels >= 0]
    if not len(labels):
        return None
    right, true, given = (
        np.bincount(each, minlength=len(classes)).tolist() for each in (labels[predicted == labels], labels, predicted)
    )
    precisions, recalls = (
        [hits / count if count else None for hits, count in zip(right, counts, strict=True)] for counts in (given, true)
    )
    found = Scores(
        images=len(labels),
        accuracy=sum(right) / len(labels),
        interval=list(map(float, stats.binomtest(sum(right), len(labels)).proportion_ci(method="wilson"))),
        balanced_accuracy=float(np.mean([recall for recall in recalls if recall is not None])),
        per_class={
            name: {"images": count, "precision": precision, "recall": recall}
            for name, count, precision, recall in zip(classes, true, precisions, recalls, strict=True)
        },
    )
    if not has_unknown:
        return found
    # The H-score of Fu et al. (ECCV 2020), and its two parts. Each is None if the images that it needs are lacking.
    shared, unknown = [recall for recall in recalls[:-1] if recall is not None], recalls[-1]
    known = float(np.mean(shared)) if shared else None
    harmonic = None if known is None or unknown is None else 2 * known * unknown / (known + unknown or 1)
    return found | {"h_score": harmonic, "known_accuracy": known, "unknown_recall": unknown}


def gain(before: np.ndarray, after: np.ndarray, labels: np.ndarray) -> Gain | None:
    """Returns the change in accuracy on the same images, with the paired interval of Agresti and Min (2005).

    `mended` counts the predictions that were wrong before and are right after, and `broken` counts the opposite. The
    result is None if no image has a label.
    """
    was_right, is_right = ((predicted == labels)[labels >= 0] for predicted in (before, after))
    if not len(is_right):
        return None
    mended, broken = int(np.sum(is_right & ~was_right)), int(np.sum(was_right & ~is_right))
    count = len(is_right) + 2  # Agresti and Min add 0.5 to each cell of the 2 × 2 table of right and wrong.
    centre = (mended - broken) / count
    margin = _Z * math.sqrt(mended + broken + 1 - count * centre**2) / count
    return {
        "accuracy": (mended - broken) / len(is_right),
        "interval": [max(-1.0, centre - margin), min(1.0, centre + margin)],
        "mended": mended,
        "broken": broken,
    }
