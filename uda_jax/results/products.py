"""All that a run produces, in memory. The fifth step of a run writes it."""

from collections.abc import Sequence
from typing import NamedTuple

from uda_jax.data.domain import Domains
from uda_jax.data.task import Task
from uda_jax.evaluation.analysis import Analysis
from uda_jax.evaluation.health import Record
from uda_jax.evaluation.result_types import Result
from uda_jax.inference.model_file import StoredModel
from uda_jax.inference.predictions import header
from uda_jax.results.calibration import Calibration
from uda_jax.results.result import result_of
from uda_jax.results.stored_models import stored_models
from uda_jax.results.to_label import Suggestion, suggestions_of, to_label_table
from uda_jax.storage.spreadsheets import as_csv
from uda_jax.tasks.inputs import Inputs


class Products(NamedTuple):
    model: StoredModel
    last_model: StoredModel
    analysis: Analysis
    result: Result
    predictions_csv: bytes
    to_label_csv: bytes
    suggestions: Sequence[Suggestion] = ()


def products_of(inputs: Inputs, task: Task, calibration: Calibration, records: Sequence[Record]) -> Products:
    domains, selected = inputs.domains, calibration.selected
    model, last_model = stored_models(inputs, task, calibration)
    suggestions = suggestions_of(domains, selected)
    analysis = Analysis.of(domains, selected.probabilities, calibration.sample)
    result = result_of(inputs, task, calibration, analysis, records)
    return Products(
        model,
        last_model,
        analysis,
        result,
        predictions_csv(analysis, domains),
        as_csv(*to_label_table(domains, suggestions)),
        suggestions,
    )


def predictions_csv(analysis: Analysis, domains: Domains) -> bytes:
    classes = domains.predicted_classes
    rows = zip(domains.scored.paths, analysis.predicted, analysis.confidence, strict=True)
    return as_csv(header(), sorted((path, classes[label], f"{confidence:.6f}") for path, label, confidence in rows))
