"""What a model says of some images, and the CSV file of that."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Predictions:
    """One row for each image.

    Attributes:
        classes: The names of the columns of `probabilities`.
        paths: Each image's file, or its position among the inputs if it has none.
        probabilities: `[images, classes]`. They are uncalibrated: adaptation makes a model surer than it is right.
        features: `[images, width]`, the layer below the classifier.
    """

    classes: Sequence[str]
    paths: Sequence[str]
    probabilities: np.ndarray
    features: np.ndarray

    @property
    def labels(self) -> list[str]:
        """The name of each image's most probable class."""
        return [self.classes[index] for index in self.probabilities.argmax(axis=1)]

    @property
    def confidence(self) -> np.ndarray:
        """The probability of that class."""
        return self.probabilities.max(axis=1)


def header(top_k: int = 1) -> list[str]:
    further = (f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "confidence"))
    return ["path", "label", "confidence", *further]


def cells(
    paths: Sequence[str], probabilities: np.ndarray, classes: Sequence[str], top_k: int = 1, floor: float = 0.0
) -> Iterator[list[str]]:
    """The rows under `header`. A class whose probability is below `floor` is left blank."""
    for path, row in zip(paths, probabilities, strict=True):
        best = [row.argmax()] if top_k == 1 else np.argsort(-row, kind="stable")[:top_k]
        yield [path, *(cell for it in best for cell in (classes[it] if row[it] >= floor else "", f"{row[it]:.6f}"))]
