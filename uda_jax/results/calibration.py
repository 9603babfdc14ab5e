"""The fourth step of a run. It fits the head that turns the model's logits into calibrated probabilities.

A model's own features would only confirm its mistakes. So the evidence comes from the backbone as it was before the
run, if that was pretrained.
"""

from typing import NamedTuple

import flax.serialization
import numpy as np
from scipy import special

from uda_jax.data.task import Task
from uda_jax.evaluation.validation import RowOutputs, Sample
from uda_jax.feature_space.adaptation import Solution, solve
from uda_jax.feature_space.estimate import after_labels, shift_to_mean
from uda_jax.feature_space.features import Features
from uda_jax.feature_space.head import Head
from uda_jax.feature_space.random_labels import Checked
from uda_jax.models.layers import Variables
from uda_jax.settings.sections import Settings
from uda_jax.tasks.inputs import Inputs, pretrained_reader
from uda_jax.training.sampled_features import features_of, read_as_they_are, sample_size
from uda_jax.training.snapshot import Fitted, Snapshot
from uda_jax.training.state import as_numpy


class ModelOutputs(NamedTuple):
    """All that calibration needs of the model at one step, in NumPy arrays."""

    step: int
    variables: Variables
    scored: RowOutputs
    features: Features  # The head's input: a frozen backbone's features, or those of the classification layer.
    logits: np.ndarray  # For `features.target`.
    random: RowOutputs | None  # The head's input and the logits, for the random labels that a network was not given.

    @property
    def predicted(self) -> np.ndarray:
        return self.logits.argmax(axis=1)


class FitOutputs(NamedTuple):
    selected: ModelOutputs
    last: ModelOutputs
    sample: Sample  # The validators' sample, from the selected model.
    num_targets: int  # The number of target images that trained.
    solution: Solution | None


class Calibrated(NamedTuple):
    outputs: ModelOutputs
    head: Head
    probabilities: np.ndarray  # For the scored images.
    accepted: np.ndarray  # Marks the rows of `outputs.features.target` that are not rejected.
    checked: Checked | None


class Calibration(NamedTuple):
    selected: Calibrated
    last: Calibrated
    sample: Sample
    num_targets: int
    solution: Solution  # For `reference`, or else for the selected model's own features.
    reference: Features | None  # The pretrained features, if there are any and they have a source.


def outputs_of(settings: Settings, task: Task, fitted: Fitted) -> FitOutputs:
    """Runs the selected model and the last one. Every host takes part."""
    size = sample_size(settings, task)

    def run(model: Snapshot) -> ModelOutputs:
        target = model.scored if task.scored is task.target else model.outputs(task.target.selection(slice(size)))
        if settings.model.freeze_backbone:
            features = features_of(settings, task, read_as_they_are)
        else:
            features = features_of(settings, task, lambda rows: model.outputs(rows).features, target=target.features)
        variables = as_numpy(flax.serialization.to_state_dict(model.variables))
        random = None
        if len(rows := task.random.rows) and not settings.is_closed_form:
            random = model.outputs(rows)
            random = random._replace(features=rows[:]) if settings.model.freeze_backbone else random
        return ModelOutputs(model.step, variables, model.scored, features, target.logits[:size], random)

    last = run(fitted.last)
    selected = last if fitted.selected is fitted.last else run(fitted.selected)
    return FitOutputs(selected, last, fitted.selected.sample, len(fitted.last.task.target), fitted.solution)


def calibrate(inputs: Inputs, task: Task, outputs: FitOutputs) -> Calibration:
    settings, selected = inputs.settings, outputs.selected
    frozen, rejects = settings.model.freeze_backbone, settings.data.unknown_classes
    pretrained = selected.features if frozen else None
    if not frozen and (read := pretrained_reader(inputs)):
        pretrained = features_of(settings, task, read)
    reference = pretrained if pretrained and len(pretrained.source) else None
    of_reference = outputs.solution or (solve(reference, rejects) if reference else None)

    def calibrated(model: ModelOutputs) -> tuple[Calibrated, Solution]:
        def solved(features: Features, unknown: np.ndarray | None = None) -> Solution:
            if not len(features.source):  # The model's own predictions then replace the source's labels.
                features = features._replace(source=features.target, source_labels=model.predicted)
            return solve(features, rejects, unknown)

        own, solution = model.features, of_reference or solved(pretrained or model.features)
        has_changed = pretrained is not None and not frozen
        head = solved(own, solution.unknown).head if has_changed else solution.head
        accepted = head.unknown(own.target) < 0.5
        accepted |= not accepted.any()
        if pretrained and has_changed:
            # The model's own features only rank the predictions. The pretrained ones set their mean confidence.
            accuracy = confidence_of(solution.head, pretrained.target, model.predicted)[accepted].mean()
            change = shift_to_mean(head.log_odds(own.target, model.predicted)[accepted], accuracy)
            head = head._replace(offset=np.asarray(head.offset + change, np.float32))
        checked = solution.checked
        if model.random:
            head, checked = _measured(head, model.random, task.random.labels, solution.deviation)
        parts = [
            head.probabilities(rows[:] if frozen else model.scored.features[part], model.scored.logits[part])
            for part, rows in task.scored.in_parts()
        ]
        return Calibrated(model, head, np.concatenate(parts), accepted, checked), solution

    best, solution = calibrated(selected)
    last = best if outputs.last is selected else calibrated(outputs.last)[0]
    return Calibration(best, last, outputs.sample, outputs.num_targets, solution, reference)


def _measured(head: Head, random: RowOutputs, labels: np.ndarray, deviation: np.ndarray) -> tuple[Head, Checked]:
    """Checks the model against random labels, and then adjusts its mean confidence to them."""
    probabilities, predicted = head.probabilities(*random), random.logits.argmax(axis=1)
    known = labels < random.logits.shape[1]
    change, _ = after_labels(head.log_odds(random.features, predicted)[known], (predicted == labels)[known], deviation)
    head = head._replace(offset=np.asarray(head.offset + change, np.float32))
    return head, Checked(labels, probabilities.argmax(axis=1), head.probabilities(*random))


def confidence_of(head: Head, features: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return special.expit(head.log_odds(features, predicted)).clip(min=1 / head.probe.bias.shape[1])
