"""Scoring the target's predictions, and writing them for people."""

from collections.abc import Sequence

import jax
import numpy as np

from uda_jax._files import Location
from uda_jax._spreadsheets import write_csv
from uda_jax.data._domain import Domain


def accuracy(predicted: np.ndarray, target: Domain, classes: Sequence[str]) -> float | None:
    """The share that is right among the images with a prediction and a label in `classes`; None if there are none.

    `predicted` holds each image's position in `classes`, or -1.
    """
    pairs, known = zip(predicted.tolist(), target.labels, strict=True), set(classes)
    right = [classes[index] == label for index, label in pairs if index >= 0 and label in known]
    return sum(right) / len(right) if right else None


def write_predictions(path: Location, logits: np.ndarray, target: Domain, classes: Sequence[str]) -> None:
    confidences = np.max(np.asarray(jax.nn.softmax(logits)), axis=-1)
    rows = sorted(zip(target.paths, np.argmax(logits, axis=-1), confidences, strict=True))
    cells = ((image, classes[index], f"{confidence:.6f}") for image, index, confidence in rows)
    write_csv(path, ["path", "label", "confidence"], cells)
