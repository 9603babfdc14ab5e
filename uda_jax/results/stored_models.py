"""The models that a run stores, with all that their predictions need."""

import dataclasses

from uda_jax.data.task import Task
from uda_jax.feature_space.class_statistics import ClassStatistics
from uda_jax.feature_space.random_labels import TargetScores
from uda_jax.inference.model_file import StoredModel
from uda_jax.results.calibration import Calibrated, Calibration
from uda_jax.settings.keys import values_of
from uda_jax.tasks.inputs import Inputs


def stored_models(inputs: Inputs, task: Task, calibration: Calibration) -> tuple[StoredModel, StoredModel]:
    """Returns the selected model and the last one."""
    settings, domains, selected, last = inputs.settings, inputs.domains, calibration.selected, calibration.last
    frozen = settings.model.freeze_backbone
    model = StoredModel(
        config=values_of(settings),
        classifier=settings.methods[0][0],
        classes=list(domains.classes),
        num_targets=calibration.num_targets,
        step=selected.outputs.step,
        variables=selected.outputs.variables,
        frozen_backbone=inputs.backbone.variables if frozen else {},
        head=selected.head,
        statistics=_class_statistics(inputs, selected) if frozen else None,
        class_texts=task.class_texts,
        columns=list(domains.columns),
        scores=TargetScores.of(selected.probabilities, selected.checked),
    )
    last_model = dataclasses.replace(
        model,
        step=last.outputs.step,
        variables=last.outputs.variables,
        head=last.head,
        scores=TargetScores.of(last.probabilities, last.checked),
    )
    return model, last_model


def _class_statistics(inputs: Inputs, model: Calibrated) -> ClassStatistics:
    """A target is remembered only if the model has learned from it."""
    features = model.outputs.features
    if inputs.memory:
        statistics = inputs.memory.statistics
    else:
        statistics = ClassStatistics.of(features.source, features.source_labels, features.num_classes)
    if not (inputs.settings.adapts or len(features.labels)):
        return statistics
    return statistics.with_target(features.target[model.accepted], model.outputs.predicted[model.accepted])
