"""What a run leaves in its workdir once training is over."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from uda_jax.evaluation import predictions
from uda_jax.evaluation import scores as scores_module
from uda_jax.evaluation.analysis import Analysis
from uda_jax.evaluation.health import Record, warnings_of
from uda_jax.evaluation.model_file import StoredModel, Variables, write_model
from uda_jax.evaluation.validation import Sample, metric_of
from uda_jax.methods.registry import METHODS
from uda_jax.spreadsheets import write_csv
from uda_jax.training import config
from uda_jax.training.inputs import Inputs
from uda_jax.training.loop import TARGET_ACCURACY
from uda_jax.training.workdir import Workdir


class Outcome(NamedTuple):
    step: int  # These four are of the selected checkpoint.
    variables: Variables
    logits: np.ndarray
    sample: Sample
    target_indices: np.ndarray  # Of the sample's images.
    last: Variables


def write_outcome(
    workdir: Workdir,
    values: config.Values,
    inputs: Inputs,
    records: Sequence[Record],
    outcome: Outcome,
) -> dict[str, Any]:
    """The result comes last, so a run that has one has all the rest."""
    settings, domains = config.to_settings(values), inputs.domains
    classes, paths, num_targets = list(domains.classes), domains.scored.paths, len(domains.target.paths)
    workdir.check_lock()
    workdir.report.unlink(missing_ok=True)

    frozen = inputs.backbone if settings.model.freeze_backbone else {}
    model = StoredModel(values, settings.methods[0][0], classes, num_targets, outcome.step, outcome.variables, frozen)
    write_model(workdir.folder, model, settings.total_steps, outcome.last)
    rows = predictions.cells(paths, special.softmax(outcome.logits, axis=1), classes)
    write_csv(workdir.folder / "predictions.csv", predictions.header(), sorted(rows))
    analysis = Analysis.of(domains, outcome.logits, outcome.sample, outcome.target_indices)
    analysis.write(workdir.folder)

    scores, accuracy = scores_module.scores(analysis.predicted, analysis.labels, classes), None
    if scores:
        history = [record[TARGET_ACCURACY] for record in records if TARGET_ACCURACY in record]
        accuracy = {"last": history[-1], "selected": scores["accuracy"], "oracle": max(*history, scores["accuracy"])}
    validator = settings.train.validator
    score = next(record for record in records if record["step"] == outcome.step).get(metric_of(validator))
    even = len(set(inputs.class_prior)) <= 1
    balancing = [name for name, own in settings.methods if even and METHODS[name].assumes_balance(own)]
    result = {
        "method": settings.run.method,
        "source": settings.data.source,
        "target": settings.data.target,
        "seed": settings.run.seed,
        "steps": settings.total_steps,
        "accuracy": accuracy,
        "selection": {"validator": validator, "step": outcome.step, "score": score},
        "warnings": warnings_of(records, outcome.step, len(classes), len(outcome.target_indices), balancing),
        "classes": classes,
        "scores": scores,
    }
    return workdir.write_result(result)
