"""Features that a run has not learned, which can therefore judge it, and the zero-shot accuracy."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from uda_jax.data.rows import StoredRows
from uda_jax.evaluation.feature_space import MOST_IMAGES, Features
from uda_jax.evaluation.scores import accuracy
from uda_jax.models.backbones import NO_WEIGHTS
from uda_jax.progress import progress_bar
from uda_jax.training.config import Settings
from uda_jax.training.features import feature_extractor
from uda_jax.training.inputs import Examples, Inputs

Reader = Callable[[StoredRows], np.ndarray]  # Returns the features of some rows.

_TO_EXTRACT, _PER_CLASS = 1000, 10  # The size of a sample whose features are not cached.
_ROWS_AT_ONCE = 4096


def pretrained_reader(settings: Settings, inputs: Inputs) -> Reader | None:
    """Reads the features of the backbone as it was before the run. It is None if the backbone began as random."""
    model = settings.model
    if model.freeze_backbone:
        return lambda rows: rows[:]
    if model.weights == NO_WEIGHTS and not settings.train.start_from:
        return None
    # The starting weights have low-rank layers only if an earlier run trained them.
    start = model if inputs.warm_start and inputs.warm_start.backbone else dataclasses.replace(model, lora_rank=0)
    extract = feature_extractor(inputs.backbone, start, settings)

    def read(rows: StoredRows) -> np.ndarray:
        with progress_bar("Features before training", len(rows), "image", delay=2) as bar:
            return extract(rows, bar.update)

    return read


def sample_size(settings: Settings, num_classes: int) -> int:
    wanted = MOST_IMAGES if settings.model.freeze_backbone else max(_TO_EXTRACT, _PER_CLASS * num_classes)
    return min(wanted, MOST_IMAGES)


def sample_of(examples: Examples, read: Reader, size: int, target: np.ndarray | None = None) -> Features:
    """The features of the first images of each domain. Images are ordered by their hashes, so that sample is random.

    `target` holds the target's features, if they are already known.
    """

    def first(rows: StoredRows) -> np.ndarray:
        return read(rows.selection(np.arange(len(rows))[:size]))

    target = first(examples.whole_target) if target is None else target[:size]
    source, labelled = (first(rows) if rows else target[:0] for rows in (examples.source, examples.labelled))
    labels = examples.source_labels[:size], examples.labels[:size]
    return Features(source, labels[0], target, labelled, labels[1], examples.num_classes)


def in_parts(rows: StoredRows) -> Iterator[tuple[np.ndarray, StoredRows]]:
    """Yields the positions and the rows of parts that are small enough for the memory."""
    for part in np.array_split(np.arange(len(rows)), -(-len(rows) // _ROWS_AT_ONCE)):
        yield part, rows.selection(part)


def zero_shot_accuracy(examples: Examples, labels: np.ndarray) -> float | None:
    """The accuracy that `method=zero_shot` would have on the scored images, or None without a text tower or labels."""
    if examples.class_texts is None:
        return None
    predicted = [np.argmax(rows[:] @ examples.class_texts.T, axis=1) for _, rows in in_parts(examples.scored)]
    return accuracy(np.concatenate(predicted), labels)
