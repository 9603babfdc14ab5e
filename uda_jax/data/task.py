"""All that training and calibration know of the data."""

from typing import NamedTuple

import numpy as np
from flax.typing import VariableDict

from uda_jax.data.rows import Indices, Rows


class Labelled(NamedTuple):
    """Some rows and the class of each."""

    rows: Rows
    labels: np.ndarray

    def selection(self, indices: Indices) -> "Labelled":
        return Labelled(self.rows.selection(indices), self.labels[indices])


class Task(NamedTuple):
    """The rows are pixels, or the features of a frozen backbone. A task holds no path, and no label that scores."""

    num_classes: int
    source: Labelled
    target: Rows
    scored: Rows  # The images whose predictions are reported: the target's test set, or else the whole target.
    labelled: Labelled  # The images of `data.target_labelled`, but for `random`. The label `num_classes` means unknown.
    random: Labelled  # Those that are a random sample. They measure the model, so no network trains on their labels.
    monitored: Labelled  # The source's own images, on which an evaluation measures the accuracy.
    held_out: Labelled  # Source images that never train, for the validators that need some.
    target_ids: np.ndarray  # The position of each row of `target` in the target as the user gave it.
    class_prior: np.ndarray  # The shares of the target's classes. It is empty if they are not known.
    class_texts: np.ndarray | None  # `[classes, width]`, the class names in the space of the features.
    variables: VariableDict  # The weights to start from. Layers that they lack start at random.
    source_pool: np.ndarray | None = None  # The rows of `source` that batches draw from. Some may be listed repeatedly.

    @classmethod
    def of(cls, source: Labelled, target: Rows, num_classes: int) -> "Task":
        """A task with nothing but two domains."""
        none, ids = source.selection(slice(0)), np.arange(len(target))
        return cls(num_classes, source, target, target, none, none, source, none, ids, np.zeros(0), None, {})
