"""The content of `result.json`. This is where the predictions meet the target's labels."""

from collections.abc import Sequence

import numpy as np

from uda_jax.data.domain import Domains
from uda_jax.data.task import Task
from uda_jax.evaluation.analysis import Analysis
from uda_jax.evaluation.health import TARGET_ACCURACY, Record, warnings_of
from uda_jax.evaluation.result_types import BeforeAdaptation, Result, TargetFigures
from uda_jax.evaluation.scores import accuracy, gain, scores
from uda_jax.evaluation.validation import metric_of
from uda_jax.feature_space.estimate import Estimate, estimated_accuracy, estimated_per_class
from uda_jax.feature_space.random_labels import guaranteed, within
from uda_jax.methods.registry import BASELINE, METHODS, classifier_class
from uda_jax.results.calibration import Calibration, confidence_of
from uda_jax.results.warnings import Warnings, harm_warnings, uncertain_warnings, unknown_warnings
from uda_jax.storage.versions import VERSIONS
from uda_jax.tasks.domains import overlap_warnings
from uda_jax.tasks.inputs import Inputs

# An estimate's standard deviation is so many times larger if its evidence shares the model's mistakes.
_IF_NOT_INDEPENDENT = 3


def result_of(
    inputs: Inputs, task: Task, calibration: Calibration, analysis: Analysis, records: Sequence[Record]
) -> Result:
    settings, domains, step = inputs.settings, inputs.domains, calibration.selected.outputs.step
    classes, validator = domains.predicted_classes, settings.train.validator
    is_independent = calibration.reference is not None and not (inputs.memory and inputs.memory.is_guessed)
    deviation = calibration.solution.deviation * (1 if is_independent else _IF_NOT_INDEPENDENT)
    is_unlabelled = domains.is_unlabelled(domains.scored)

    def figures(rows: np.ndarray) -> TargetFigures:
        confidence = analysis.confidence[rows & is_unlabelled]
        return {
            "images": int(rows.sum()),
            "estimated_accuracy": estimated_accuracy(confidence, deviation) if len(confidence) else None,
            "scores": scores(analysis.predicted[rows], analysis.labels[rows], classes, domains.has_unknown),
        }

    whole = figures(np.ones(len(analysis.labels), bool))
    guessed = whole["estimated_accuracy"]
    estimate = guessed and guaranteed(guessed, calibration.selected.checked, int(is_unlabelled.sum()))
    shares = np.bincount(analysis.predicted, minlength=len(classes)) / len(analysis.predicted)
    at_selection = next(record for record in records if record["step"] == step)
    decides = classifier_class(settings.methods[0][0]).has_closed_form
    result: Result = {
        "format_version": VERSIONS["workdir"],
        "method": settings.run.method,
        "source": settings.data.source,
        "target": settings.data.target,
        "seed": settings.run.seed,
        "steps": calibration.last.outputs.step,
        "images": {
            "source": len(domains.source.paths),
            "target": len(domains.target.paths),
            "labelled_target": len(task.labelled.rows) + len(task.random.rows),
        },
        "accuracy": _accuracies(domains, calibration, analysis, records) if whole["scores"] else None,
        "estimated_accuracy": estimate,
        "before_adaptation": _before_adaptation(inputs, calibration, deviation),
        "estimated_shares": dict(zip(classes, shares.tolist(), strict=True)),
        "estimated_per_class": estimated_per_class(calibration.selected.probabilities, classes),
        "selection": {"validator": validator, "step": step, "score": at_selection.get(metric_of(validator))},
        "chosen": calibration.solution.decision._asdict() if decides else None,
        "zero_shot_accuracy": _zero_shot_accuracy(task, analysis.labels),
        "warnings": _warnings(inputs, calibration, records, guessed and estimate and within(guessed, estimate), shares),
        "classes": classes,
        "scores": whole["scores"],
    }
    images = list(zip(domains.scored.paths, domains.scored.hashes, strict=True))
    apart = {name: figures(np.array([image in own for image in images])) for name, own in domains.scored_apart.items()}
    return result | {"targets": apart} if apart else result


def compared_with_baseline(result: Result, analysis: Analysis, baseline: Result, before: Analysis) -> Result:
    """Adds the accuracy of the `source_only` run, whose result is `baseline`, and the gain over it."""
    result = result | {
        "baseline_accuracy": baseline["accuracy"],
        "gain": gain(before.predicted, analysis.predicted, analysis.labels),
    }
    if estimate := baseline["estimated_accuracy"]:
        changed = float(np.mean(before.predicted != analysis.predicted))
        result["before_adaptation"] = {"model": BASELINE, "estimated_accuracy": estimate, "changed_share": changed}
    return result


def _accuracies(
    domains: Domains, calibration: Calibration, analysis: Analysis, records: Sequence[Record]
) -> dict[str, float]:
    history = [record[TARGET_ACCURACY] for record in records if TARGET_ACCURACY in record]
    if domains.has_unknown:  # The log has only the accuracy on known classes, before any rejection.
        history = [accuracy(calibration.last.probabilities.argmax(axis=1), analysis.labels) or 0.0]
    selected = accuracy(analysis.predicted, analysis.labels) or 0.0
    return {"last": history[-1], "selected": selected, "oracle": max(*history, selected)}


def _before_adaptation(inputs: Inputs, calibration: Calibration, deviation: np.ndarray) -> BeforeAdaptation | None:
    model, solution, reference = calibration.selected, calibration.solution, calibration.reference
    if not (reference and inputs.settings.adapts):
        return None
    unadapted = inputs.memory.predicted if inputs.memory else solution.unadapted
    # The unadapted classifier is given the same rejection.
    unknown = model.head.unknown(model.outputs.features.target)
    confidence = np.maximum((1 - unknown) * confidence_of(solution.head, reference.target, unadapted), unknown)
    return {
        "model": "start_from" if inputs.memory else "linear_probe",
        "estimated_accuracy": estimated_accuracy(confidence, deviation),
        "changed_share": float(np.mean(model.accepted & (unadapted != model.outputs.predicted))),
    }


def _zero_shot_accuracy(task: Task, labels: np.ndarray) -> float | None:
    """The accuracy that `method=zero_shot` would have on the scored images, or None without a text tower or labels."""
    if task.class_texts is None:
        return None
    predicted = [np.argmax(rows[:] @ task.class_texts.T, axis=1) for _, rows in task.scored.in_parts()]
    return accuracy(np.concatenate(predicted), labels)


def _warnings(
    inputs: Inputs, calibration: Calibration, records: Sequence[Record], estimate: Estimate | None, shares: np.ndarray
) -> Warnings:
    settings, domains, model, solution = inputs.settings, inputs.domains, calibration.selected, calibration.solution
    num_classes, is_even = len(domains.classes), len(set(inputs.class_prior)) <= 1
    balancing = [name for name, section in settings.methods if is_even and METHODS[name].assumes_balance(section)]
    warnings = warnings_of(records, model.outputs.step, num_classes, len(calibration.sample.target_ids), balancing)
    if domains.has_unknown:  # Absent classes are then expected.
        warnings = [warning for warning in warnings if warning["kind"] != "imbalance"]
    if reference := calibration.reference:
        warnings += uncertain_warnings(estimate, num_classes, shares[-1] if domains.has_unknown else 0.0)
        if settings.adapts and not domains.labelled:  # The user's labels may contradict the source, which is no harm.
            rows, used_probes = model.accepted, classifier_class(settings.methods[0][0]).has_closed_form
            accepted, predicted = reference._replace(target=reference.target[rows]), model.outputs.predicted[rows]
            warnings += harm_warnings(accepted, predicted, solution.unadapted[rows], used_probes=used_probes)
        if not domains.has_unknown:
            warnings += unknown_warnings(solution)
    return warnings + overlap_warnings(domains)
