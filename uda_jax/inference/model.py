"""Loads the model of a finished run, and computes class probabilities for new images."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import flax.errors
import jax
import numpy as np
from PIL import Image

from uda_jax.data.columns import Reading
from uda_jax.data.feature_columns import features_in_frame
from uda_jax.data.feature_files import checked_rows, read_features
from uda_jax.data.given import decoded_as_given
from uda_jax.data.in_memory import NewImage
from uda_jax.data.new_images import decoded, for_new_images, list_new_images
from uda_jax.errors import InputError
from uda_jax.feature_space.head import Head
from uda_jax.inference.exported_model import is_export, read_exported
from uda_jax.inference.forward import Forward
from uda_jax.inference.model_file import StoredModel, read_model
from uda_jax.inference.predictions import Predictions
from uda_jax.storage.buckets import failures_as_os_errors
from uda_jax.storage.files import located
from uda_jax.training.row_mapping import ROWS_PER_DEVICE


class Model:
    """A trained model. Use `uda_jax.load` to get one.

    Attributes:
        classes: The names of its classes. If it was trained with `data.unknown_classes`, the last one is `unknown`.
        step: The training step at which its weights were saved.
    """

    def __init__(self, stored: StoredModel) -> None:
        forward = Forward(stored, runs_here=True)
        self.classes, self.step = stored.predicted_classes, stored.step
        self._is_calibrated, self._has_unknown = stored.head is not None, len(self.classes) > len(stored.classes)
        self._data = for_new_images(forward.data)
        self._columns, self._thresholds = stored.columns, stored.thresholds
        self._summary = stored.head.summary if isinstance(stored.head, Head) else None
        reads_its_input = stored.config["model.freeze_backbone"]
        self._width = stored.head.centre.shape[1] if reads_its_input and isinstance(stored.head, Head) else None
        if isinstance(stored.head, Head) and stored.is_closed_form and not self._data.has_images:
            self._forward: Callable[[np.ndarray], dict[str, np.ndarray]] = functools.partial(
                _without_compiling, stored.head
            )
        else:
            self._forward = forward.on_batches(functools.partial(forward, for_drift=True))

    def predict(self, images: NewImage | Iterable[NewImage]) -> Predictions:
        """Classifies images, which are resized and cropped as in the run's evaluations.

        Args:
            images: One image, an iterable of images, an array `[images, height, width, channels]`, or the path of a
                folder, an archive, a list file or a CSV file. An image can be a file, a Pillow image, or a uint8
                array `[height, width]` or `[height, width, channels]`. If the run was trained on features, pass
                features instead, as a file, an array `[images, width]` or a data frame. Columns that have names are
                matched by them.

        Returns:
            One row for each image, in the order given. The images of a folder are sorted by file name.

        Raises:
            InputError: If there are no images, or if an image cannot be read.
        """
        if not self._data.has_images:
            return self._predict_features(images)
        if isinstance(images, str | os.PathLike):
            with failures_as_os_errors():
                return self._predict_pixels(
                    decoded(list_new_images("images", images, self.classes, self._data), self._data)
                )
        alone = isinstance(images, Image.Image) or getattr(images, "ndim", None) in (2, 3)
        several: Any = [images] if alone else images
        return self._predict_pixels(decoded_as_given(several, self._data))

    def _predict_features(self, features: object, paths: Sequence[str] = ()) -> Predictions:
        if isinstance(features, str | os.PathLike):
            with failures_as_os_errors():
                file = read_features(Reading("images", self._data, columns=self._columns), features)
            features, paths = file.rows, file.paths
        features = features_in_frame(features, self._columns)
        try:
            rows = checked_rows(features)
        except ValueError as error:
            raise InputError(
                f"This model takes features, but {error}. Compute them in the same way as for training."
            ) from error
        if self._width in (None, rows.shape[1]):
            with contextlib.suppress(flax.errors.ScopeParamShapeError):
                return self._predict_pixels(zip(paths or map(str, range(len(rows))), rows, strict=True))
        raise InputError(
            f"The features are {rows.shape[1]} wide, but the model was trained on features of another width. "
            "Compute them in the same way as for training."
        )

    def _predict_pixels(self, named_pixels: Iterator[tuple[str, np.ndarray]]) -> Predictions:
        paths: list[str] = []
        chunks = []
        while chunk := list(itertools.islice(named_pixels, ROWS_PER_DEVICE)):
            names, pixels = zip(*chunk, strict=True)
            # A last, short chunk is filled up, so that it does not need a program of its own.
            outputs = self._forward(np.stack([*pixels, *pixels[-1:] * (ROWS_PER_DEVICE - len(chunk) if paths else 0)]))
            chunks.append({name: rows[: len(chunk)] for name, rows in outputs.items()})
            paths += names
        if not paths:
            raise InputError("There is no image to predict. Give at least one readable image.")
        outputs = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
        drift = self._summary.drift(outputs.pop("coordinates")) if self._summary else None
        return Predictions(self.classes, paths, **outputs, drift=drift, thresholds=self._thresholds)


def _without_compiling(head: Head, features: np.ndarray) -> dict[str, np.ndarray]:
    """At one size, a row is rounded alike whether or not it comes alone."""
    padded = features.take(range(max(len(features), ROWS_PER_DEVICE)), axis=0, mode="clip")
    outputs = {"probabilities": head(padded), "features": head.rows(padded)} | head.for_drift(padded)
    return {name: rows[: len(features)] for name, rows in outputs.items()}


def load(workdir: str | os.PathLike[str], checkpoint: str = "selected") -> Model:
    """Loads the model of a finished run, or an export.

    Only the file of its weights is read. The training data is not needed, and nothing is downloaded.

    Args:
        workdir: The run's folder or the export's, on a disk or under `gs://`.
        checkpoint: `selected` for the checkpoint that the run's validator chose, or `last` for the last step.

    Raises:
        InputError: If the folder holds neither a finished run nor an export.
    """
    return Model(read_stored(workdir, checkpoint))


def read_stored(workdir: str | os.PathLike[str], checkpoint: str) -> StoredModel:
    with failures_as_os_errors():
        if not is_export(folder := located("The workdir", workdir)):
            return read_model(folder, checkpoint)
        if checkpoint != "selected":
            raise InputError(f"{folder} is an export, which holds only one model. Leave out the checkpoint.")
        return read_exported(folder)
