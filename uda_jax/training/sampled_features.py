"""Takes from a task the features that `uda_jax.feature_space` works on."""

from collections.abc import Callable

import numpy as np

from uda_jax.data.rows import Rows
from uda_jax.data.task import Task
from uda_jax.feature_space.features import MOST_IMAGES, Features
from uda_jax.settings.sections import Settings

Reader = Callable[[Rows], np.ndarray]  # Returns the features of some rows.

_TO_EXTRACT, _PER_CLASS = 1000, 10  # The size of a sample whose features are not cached.
_SOURCE_VALUES = 2**25


def read_as_they_are(rows: Rows) -> np.ndarray:
    """The `Reader` for a frozen backbone, whose task already consists of features."""
    return rows[:]


def sample_size(settings: Settings, task: Task) -> int:
    wanted = MOST_IMAGES if settings.model.freeze_backbone else max(_TO_EXTRACT, _PER_CLASS * task.num_classes)
    return min(wanted, MOST_IMAGES)


def features_of(
    settings: Settings, task: Task, read: Reader, *, size: int = 0, target: np.ndarray | None = None
) -> Features:
    """The features of the first images of each domain. Images are ordered by their hashes, so that sample is random.

    `size` replaces `sample_size`, and `target` holds the target's features if they are already known.
    """
    size = size or sample_size(settings, task)
    target = read(task.target.selection(slice(size))) if target is None else target[:size]
    # Cached features cost only memory, so more of the source is taken. A rare class must not be left out by chance.
    most = max(size, _SOURCE_VALUES // target.shape[1]) if settings.model.freeze_backbone else size
    of_classes = [np.flatnonzero(task.source.labels == label)[:_PER_CLASS] for label in range(task.num_classes)]
    source = task.source.selection(np.union1d(np.arange(len(task.source.rows))[:most], np.concatenate(of_classes)))
    # A solution in closed form can be found again without some labels, so it learns from the random ones too.
    random = task.random.selection(slice(size if settings.is_closed_form else 0))
    parts = source, random, task.labelled.selection(slice(size))
    of_source, *of_labelled = (read(part.rows) if len(part.rows) else target[:0] for part in parts)
    labelled = np.concatenate(of_labelled), np.concatenate([part.labels for part in parts[1:]])
    texts = task.class_texts if vars(settings.methods[0][1]).get("class_names", True) else None
    prior = task.class_prior.astype(np.float32) if len(task.class_prior) else None
    return Features(of_source, source.labels, target, *labelled, task.num_classes, texts, prior, len(random.rows))
