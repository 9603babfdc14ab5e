"""The model at one step of training, and its outputs. Computing those takes every host."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from uda_jax.data.rows import Rows
from uda_jax.data.task import Task
from uda_jax.evaluation.health import vital_signs
from uda_jax.evaluation.validation import VALIDATORS, RowOutputs, Sample, metric_of, running
from uda_jax.feature_space.adaptation import Solution
from uda_jax.models.layers import Variables
from uda_jax.settings.sections import Settings
from uda_jax.training.rounds import predict_with
from uda_jax.training.row_mapping import ROWS_PER_DEVICE, RowMapper
from uda_jax.training.sharding import Parallelism
from uda_jax.training.state import TrainState

_SOURCE_IMAGES = 1000
_ROWS_PER_PART = 2**14
_FEATURE_ROWS = 512  # Cached features go in large chunks, because a call costs more than computing a small one.


@dataclasses.dataclass(frozen=True)
class Snapshot:
    settings: Settings
    task: Task
    step: int
    variables: Variables
    predict: Callable[[Variables, Rows], tuple[np.ndarray, np.ndarray]]  # Returns the features and the logits.

    def outputs(self, rows: Rows) -> RowOutputs:
        return RowOutputs(*self.predict(self.variables, rows))

    @functools.cached_property
    def scored(self) -> RowOutputs:
        """Above a frozen backbone, the features are dropped: nothing needs them, and they may not fit in memory."""
        width = 0 if self.settings.model.freeze_backbone else None
        parts = (self.outputs(rows) for _, rows in self.task.scored.in_parts(_ROWS_PER_PART))
        kept = [(features[:, :width].copy(), logits) for features, logits in parts]
        return RowOutputs(*map(np.concatenate, zip(*kept, strict=True)))

    @functools.cached_property
    def sample(self) -> Sample:
        """The outputs for a seeded sample of each domain, which is the same at every step."""
        task, seed, limit = self.task, self.settings.run.seed, self.settings.train.validation_images
        random = np.random.default_rng(seed)
        indices = random.permutation(len(task.target))[:limit]
        source = task.monitored.selection(random.permutation(len(task.monitored.rows))[: min(limit, _SOURCE_IMAGES)])
        held_out = task.held_out.selection(random.permutation(len(task.held_out.rows))[:limit])
        target = self.outputs(task.target.selection(indices))

        def outputs(rows: Rows) -> RowOutputs:
            return self.outputs(rows) if len(rows) else RowOutputs(target.features[:0], target.logits[:0])

        ids = task.target_ids[indices]
        return Sample(outputs(source.rows), source.labels, target, ids, outputs(held_out.rows), held_out.labels, seed)


class Fitted(NamedTuple):
    selected: Snapshot
    last: Snapshot
    solution: Solution | None = None  # That for a frozen backbone's features, if fitting has found it already.


def validation_figures(settings: Settings, sample: Sample) -> dict[str, float]:
    """What an evaluation logs. None of it uses the target's labels."""
    names = running(settings.train.validator, settings.train.other_validators)
    scores = {metric_of(name): VALIDATORS[name].score(sample) for name in names}
    return vital_signs(sample) | {name: score for name, score in scores.items() if math.isfinite(score)}


def features_and_logits(state: TrainState, parallelism: Parallelism) -> RowMapper:
    predict, rows = predict_with(state), ROWS_PER_DEVICE
    if state.settings.model.freeze_backbone:
        rows = max(rows, _FEATURE_ROWS // len(parallelism.devices))
    return RowMapper(lambda variables, inputs: predict(variables, inputs)[:2], parallelism.by_rows, rows)
