"""Scoring the target's predictions, and writing them for people."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from uda_jax._files import atomically
from uda_jax.data._domain import Domain


def accuracy(predicted: np.ndarray, target: Domain, classes: Sequence[str]) -> float | None:
    """The share that is right among the images with both a label and a predicted class, or None if there are none.

    `predicted` holds each image's position in `classes`, or -1.
    """
    pairs = zip(predicted.tolist(), target.labels, strict=True)
    right = [classes[index] == label for index, label in pairs if index >= 0 and label is not None]
    return sum(right) / len(right) if right else None


def write_predictions(path: Path, logits: np.ndarray, target: Domain, classes: Sequence[str]) -> None:
    confidences = np.max(np.asarray(jax.nn.softmax(logits)), axis=-1)
    rows = sorted(zip(target.paths, np.argmax(logits, axis=-1), confidences, strict=True))
    with atomically(path) as scratch, scratch.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "confidence"])
        writer.writerows((image, _as_text(classes[index]), f"{confidence:.6f}") for image, index, confidence in rows)


def _as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a class name as a formula. A number such as -1 is harmless as it is."""
    return f"'{cell}" if re.match(r"\s*[=+\-@]", cell) and not re.fullmatch(r"[+-]?\d+(\.\d+)?", cell) else cell
