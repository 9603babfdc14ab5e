"""A model's predictions for some images, and the rows of `predictions.csv`."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np


@dataclasses.dataclass(frozen=True)
class Predictions:
    """A model's predictions, with one row for each image.

    Attributes:
        classes: The names of the columns of `probabilities`.
        paths: The path of each image. For an image that is not a file, this is its position among the inputs.
        probabilities: `[images, classes]`. They are calibrated for images like the run's target, unless the model's
            file has format version 1.
        features: `[images, width]`, the input of the model's classification layer.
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
        """The probability of each image's most probable class."""
        return self.probabilities.max(axis=1)


def header(top_k: int = 1) -> list[str]:
    """Returns the column names of a table with the `top_k` most probable classes of each image."""
    further = (f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "confidence"))
    return ["path", "label", "confidence", *further]


def cells(
    paths: Sequence[str], probabilities: np.ndarray, classes: Sequence[str], top_k: int = 1, floor: float = 0.0
) -> Iterator[list[str]]:
    """Yields the table's row for each image. A label is left blank if the probability beside it is below `floor`."""
    for path, row in zip(paths, probabilities, strict=True):
        best = [row.argmax()] if top_k == 1 else np.argsort(-row, kind="stable")[:top_k]
        shown = [(classes[index], f"{row[index]:.6f}") for index in best]
        yield [path, *(cell for name, text in shown for cell in (name if float(text) >= floor else "", text))]
