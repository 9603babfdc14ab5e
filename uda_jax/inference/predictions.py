"""A model's predictions for some images, and the rows of `predictions.csv`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from uda_jax.feature_space.drift import Drift


@dataclasses.dataclass(frozen=True)
class Predictions:
    """A model's predictions, with one row for each image.

    Attributes:
        classes: The names of the columns of `probabilities`.
        paths: The path of each image. For an image that is not a file, this is its position among the inputs.
        probabilities: `[images, classes]`. They are calibrated for images like the run's target, unless the model's
            file has format version 1.
        features: `[images, width]`, the input of the model's classification layer.
        drift: Whether these images, taken together, differ from the run's target, as `detected` and `p_value`. If they
            do, the confidence cannot be trusted. It is None if the model has no summary of its target.
        thresholds: The probability from which an image gets a class even if another class is more probable. Only an
            export that was made with `--recall` has one.
    """

    classes: Sequence[str]
    paths: Sequence[str]
    probabilities: np.ndarray
    features: np.ndarray
    drift: Drift | None = None
    thresholds: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def indices(self) -> np.ndarray:
        """The position of each image's label in `classes`."""
        indices = self.probabilities.argmax(axis=1)
        for name, threshold in self.thresholds.items():
            indices[self.probabilities[:, self.classes.index(name)] >= threshold] = self.classes.index(name)
        return indices

    @property
    def labels(self) -> list[str]:
        """The name of each image's most probable class, or of the class whose threshold it reaches."""
        return [self.classes[index] for index in self.indices]

    @property
    def confidence(self) -> np.ndarray:
        """The probability of each image's label."""
        return np.take_along_axis(self.probabilities, self.indices[:, None], axis=1)[:, 0]


def header(top_k: int = 1) -> list[str]:
    """Returns the column names of a table with the `top_k` most probable classes of each image."""
    further = (f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "confidence"))
    return ["path", "label", "confidence", *further]


def cells(predictions: Predictions, top_k: int = 1, floor: float = 0.0) -> Iterator[list[str]]:
    """Yields the table's row for each image. A label is left blank if the probability beside it is below `floor`."""
    classes = predictions.classes
    for path, row, label in zip(predictions.paths, predictions.probabilities, predictions.indices, strict=True):
        others = np.argsort(-row, kind="stable")[:top_k] if top_k > 1 else ()
        best = [label, *(index for index in others if index != label)][:top_k]
        shown = [(classes[index], f"{row[index]:.6f}") for index in best]
        yield [path, *(cell for name, text in shown for cell in (name if float(text) >= floor else "", text))]
