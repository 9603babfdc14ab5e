"""A run without a source trains on synthetic features. They are drawn from what an earlier model remembers."""

import dataclasses
import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.data.rows import Rows, rows_in_memory
from uda_jax.data.settings import FEATURES
from uda_jax.data.task import Labelled, Task
from uda_jax.errors import InputError
from uda_jax.feature_space.arrays import unit
from uda_jax.feature_space.class_statistics import ClassStatistics
from uda_jax.feature_space.features import MOST_IMAGES
from uda_jax.inference.forward import Forward
from uda_jax.inference.model import Model
from uda_jax.inference.model_file import StoredModel
from uda_jax.methods.registry import METHODS
from uda_jax.models.architectures import NO_BACKBONE
from uda_jax.progress import progress_bar
from uda_jax.settings.sections import Settings

_ASCENT_STEPS, _SURE = 100, 0.95

_log = logging.getLogger(__name__)


class Memory(NamedTuple):
    """What the earlier model knows."""

    predicted: np.ndarray  # Its classes for the target's sample. It never says `unknown` here.
    statistics: ClassStatistics
    is_guessed: bool  # Whether the statistics come from the model's own predictions, and so share its mistakes.


def lacks_source(settings: Settings) -> bool:
    """Whether the run adapts an earlier model on a frozen backbone, with no source."""
    return settings.model.freeze_backbone and not settings.data.source.strip()


def with_synthetic_source(task: Task, memory: Memory, seed: int) -> Task:
    features, labels = memory.statistics.drawn(seed)
    return task._replace(source=Labelled(rows_in_memory(features), labels))


def memory_of(model: StoredModel, features: Rows, pixels: Rows) -> Memory:
    """`features` and `pixels` are the target's.

    If the model has no statistics, they are computed from the target, with the model's predictions as labels.
    """
    rows, classes = features[:MOST_IMAGES], len(model.classes)
    if model.statistics and (width := model.statistics.rest.shape[1]) != rows.shape[1]:
        raise InputError(
            f"The features are {rows.shape[1]} wide, but the model was trained on features that are {width} wide. "
            "Compute them in the same way as for training."
        )
    if reads_maps := model.classifier in METHODS and "maps" in METHODS[model.classifier].needs:
        images = (pixels[row] for row in range(len(rows)))
        with progress_bar("Predicting before adaptation", len(rows), "image", iterable=images, delay=2) as bar:
            probabilities = Model(model)._predict_pixels(("", image) for image in bar).probabilities
    else:
        probabilities = Model(_without_backbone(model)).predict(rows).probabilities
    predicted = probabilities[:, :classes].argmax(axis=1)
    if model.statistics:
        return Memory(predicted, model.statistics, is_guessed=False)

    _log.warning(
        "The model has no statistics of its classes, so it adapts from its own predictions, and may gain less. A run "
        "on a frozen backbone has them, and so has its export if that was made with --adaptable."
    )
    rejected = probabilities.argmax(axis=1) == classes
    known = rejected == rejected.min()
    statistics = ClassStatistics.of(rows[known], predicted[known], classes)
    if len(absent := np.flatnonzero(statistics.counts[0] == 0)) and not reads_maps:
        statistics.means[0, absent] = _imagined(_without_backbone(model), rows, absent)
        statistics.counts[0, absent] = np.ceil(len(rows) / classes)
    return Memory(predicted, statistics, is_guessed=True)


def _without_backbone(model: StoredModel) -> StoredModel:
    """The model's layers above the backbone, as a model that takes features."""
    config = model.config | {"data.dataset": FEATURES, "model.backbone": NO_BACKBONE, "model.lora_rank": 0}
    variables = {
        kind: {name: layers for name, layers in each.items() if name != "backbone"}
        for kind, each in model.variables.items()
    }
    return dataclasses.replace(model, config=config, variables=variables, frozen_backbone={})


def _imagined(model: StoredModel, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """A point that the model gives to each of `classes`, found by gradient ascent from the mean of `rows`.

    Without such points, adapting would make the model forget the classes that the new images happen to lack.
    """
    forward, middle = Forward(model), rows.mean(axis=0, keepdims=True)
    stride = max(np.linalg.norm(rows - middle, axis=1).mean(), np.linalg.norm(middle) / 2) / 25

    def log_probabilities(points: jax.Array) -> tuple[jax.Array, jax.Array]:
        each = jax.nn.log_softmax(forward.logits(forward.weights, points))[np.arange(len(classes)), classes]
        return each.sum(), each

    def ascend(_: int, points: jax.Array) -> jax.Array:
        gradients, each = jax.grad(log_probabilities, has_aux=True)(points)
        return points + stride * unit(gradients) * (each < jnp.log(_SURE))[:, None]

    return np.asarray(jax.lax.fori_loop(0, _ASCENT_STEPS, ascend, np.repeat(middle, len(classes), axis=0)))
