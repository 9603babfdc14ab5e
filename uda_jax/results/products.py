"""All that a run produces, in memory. The fifth step of a run writes it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from uda_jax.data.domain import Domains
from uda_jax.data.task import Task
from uda_jax.evaluation.analysis import Analysis
from uda_jax.evaluation.health import Record
from uda_jax.evaluation.result_types import Result
from uda_jax.feature_space.class_statistics import ClassStatistics
from uda_jax.inference.model_file import StoredModel
from uda_jax.inference.predictions import header
from uda_jax.results.calibration import Calibrated, Calibration
from uda_jax.results.result import result_of
from uda_jax.results.to_label import to_label_csv
from uda_jax.settings.keys import values_of
from uda_jax.storage.spreadsheets import as_csv
from uda_jax.tasks.inputs import Inputs


class Products(NamedTuple):
    model: StoredModel
    last_model: StoredModel
    analysis: Analysis
    result: Result
    predictions_csv: bytes
    to_label_csv: bytes


def products_of(inputs: Inputs, task: Task, calibration: Calibration, records: Sequence[Record]) -> Products:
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
    )
    last_model = dataclasses.replace(model, step=last.outputs.step, variables=last.outputs.variables, head=last.head)
    analysis = Analysis.of(domains, selected.probabilities, calibration.sample)
    result = result_of(inputs, task, calibration, analysis, records)
    return Products(
        model, last_model, analysis, result, predictions_csv(analysis, domains), to_label_csv(domains, selected)
    )


def predictions_csv(analysis: Analysis, domains: Domains) -> bytes:
    classes = domains.predicted_classes
    rows = zip(domains.scored.paths, analysis.predicted, analysis.confidence, strict=True)
    return as_csv(header(), sorted((path, classes[label], f"{confidence:.6f}") for path, label, confidence in rows))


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
