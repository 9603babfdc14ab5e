"""The second step of a run. Each special kind of data is a function that makes an ordinary task of it."""

import math
import operator
from collections.abc import Callable

import numpy as np

from uda_jax.data.rows import concatenated
from uda_jax.data.task import Labelled, Task
from uda_jax.errors import InputError
from uda_jax.progress import elapsed_shown
from uda_jax.tasks.inputs import Inputs, pretrained_reader
from uda_jax.tasks.unknown import find_unknown, without_unknown
from uda_jax.tasks.without_source import with_synthetic_source
from uda_jax.training.state import needs_source

_MOST_REPEATS = 50

Arrays = dict[str, np.ndarray]
Remember = Callable[[Callable[[], Arrays]], Arrays]


def transform(inputs: Inputs, task: Task, remember: Remember = operator.call) -> tuple[Task, Task]:
    """Returns the task that the model is calibrated on, and the task that it trains on.

    `remember` calls a function, or returns what that gave when the run began. So a resumed run leaves out the same
    images, whatever its machine's rounding.
    """
    settings = inputs.settings
    if inputs.memory:
        task = with_synthetic_source(task, inputs.memory, settings.run.seed)
    if settings.train.holdout:
        task = with_holdout(task, settings.train.holdout, settings.run.seed)
    if settings.is_closed_form:  # It rejects unknown images, and uses the labels, by itself.
        return task, task

    training = with_labels_in_source(task)
    # Without pretrained features, all images train, and unknown ones are recognised only afterwards.
    if settings.data.unknown_classes and (read := pretrained_reader(inputs)):
        with elapsed_shown("Looking for unknown classes"):
            training = without_unknown(training, **remember(lambda: find_unknown(settings, task, read)))
    if inputs.memory and not needs_source(settings):
        training = training._replace(source=training.source.selection(slice(0)))
    return task, training


def with_holdout(task: Task, share: float, seed: int) -> Task:
    """Moves that share of each class out of the source. A class keeps at least one image."""
    labels = task.source.labels
    order, held = np.random.default_rng(seed).permutation(len(labels)), np.zeros(len(labels), bool)
    for label in range(task.num_classes):
        members = order[labels[order] == label]
        held[members[: min(math.ceil(share * len(members)), len(members) - 1)]] = True
    if not held.any():
        raise InputError("train.holdout: no class has an image to spare. Choose a validator that needs none.")
    source = task.source.selection(~held)
    return task._replace(source=source, monitored=source, held_out=task.source.selection(held))


def with_labels_in_source(task: Task) -> Task:
    """Adds the labelled target images that have a class to the end of the source.

    A few of them would seldom be drawn among a large source, so they make up a fifth of the pool, within limits.
    """
    labelled = task.labelled.selection(task.labelled.labels < task.num_classes)
    if not (count := len(labelled.rows)):
        return task._replace(labelled=labelled)
    size = len(task.source.rows)
    repeats = np.clip(size // (4 * count), 1, _MOST_REPEATS)
    pool = np.concatenate([np.arange(size), np.tile(size + np.arange(count), repeats)])
    source = Labelled(concatenated([task.source.rows, labelled.rows]), np.append(task.source.labels, labelled.labels))
    return task._replace(source=source, labelled=labelled, source_pool=pool)
