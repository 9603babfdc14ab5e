"""What happens after training: the result's files, the comparison with `source_only`, and the report."""

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.serialization
import numpy as np
from scipy import special

from uda_jax.errors import InputError
from uda_jax.evaluation.analysis import Analysis
from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.evaluation.health import Record, ends_badly, warnings_of
from uda_jax.evaluation.model_file import StoredModel, Variables, write_model
from uda_jax.evaluation.predictions import cells, header
from uda_jax.evaluation.scores import gain, scores
from uda_jax.evaluation.validation import AUTO, Sample, metric_of
from uda_jax.files import atomically, children
from uda_jax.methods.recipe import CUSTOM
from uda_jax.methods.registry import BASELINE, METHODS, classifier_class
from uda_jax.spreadsheets import write_csv
from uda_jax.training.checkpoints import Selected
from uda_jax.training.config import Settings, Values, changes_that_forbid_resuming
from uda_jax.training.distributed import from_primary
from uda_jax.training.evaluate import TARGET_ACCURACY, Evaluator
from uda_jax.training.inputs import Examples, Inputs
from uda_jax.training.second_opinions import harm_of, zero_shot_accuracy
from uda_jax.training.sharding import Parallelism
from uda_jax.training.state import TrainState, as_numpy
from uda_jax.training.workdir import Workdir

_log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """The selected checkpoint and its outputs, and the variables of the last step."""

    step: int
    variables: Variables
    logits: np.ndarray
    sample: Sample
    target_indices: np.ndarray  # Which target images `sample` holds.
    last: Variables


def final_outcome(
    state: TrainState,
    best: Selected,
    evaluator: Evaluator,
    parallelism: Parallelism,
    records: Callable[[], Sequence[Record]],
) -> Outcome:
    """Chooses between the last variables and the best-scoring ones, and runs those on the scored images.

    Every host takes part. `records` returns the log, and is called only on the primary host.
    """

    def keeps_the_last() -> bool:
        sample = len(evaluator.target_indices)
        return state.settings.train.validator == AUTO and not ends_badly(records(), evaluator.num_classes, sample)

    def fetched(state: TrainState) -> Variables:
        return as_numpy(flax.serialization.to_state_dict(parallelism.unshard(state.variables)))

    chosen = state if from_primary(keeps_the_last) else state.with_variables(best.variables).replace(step=best.step)
    outputs = evaluator.logits(chosen), evaluator.sample(chosen), evaluator.target_indices
    return Outcome(int(chosen.step), fetched(chosen), *outputs, last=fetched(state))


def write_results(
    workdir: Workdir,
    values: Values,
    settings: Settings,
    inputs: Inputs,
    examples: Examples,
    records: Sequence[Record],
    outcome: Outcome,
) -> dict[str, Any]:
    """`result.json` is written last, so a run that has that file has all the others too."""
    domains = inputs.domains
    classes, paths, num_targets = list(domains.classes), domains.scored.paths, len(domains.target.paths)
    workdir.check_lock()
    workdir.report.unlink(missing_ok=True)

    frozen = inputs.backbone if settings.model.freeze_backbone else {}
    model = StoredModel(values, settings.methods[0][0], classes, num_targets, outcome.step, outcome.variables, frozen)
    write_model(workdir.folder, model, settings.total_steps, outcome.last)
    rows = cells(paths, special.softmax(outcome.logits, axis=1), classes)
    write_csv(workdir.folder / "predictions.csv", header(), sorted(rows))
    analysis = Analysis.of(domains, outcome.logits, outcome.sample, outcome.target_indices)
    analysis.write(workdir.folder)

    found, accuracy = scores(analysis.predicted, analysis.labels, classes), None
    if found:
        history = [record[TARGET_ACCURACY] for record in records if TARGET_ACCURACY in record]
        accuracy = {"last": history[-1], "selected": found["accuracy"], "oracle": max(*history, found["accuracy"])}
    validator = settings.train.validator
    selected = next(record for record in records if record["step"] == outcome.step)
    own = {name.partition("/")[2]: it for name, it in selected.items() if name.startswith(f"{model.classifier}/")}
    even = len(set(inputs.class_prior)) <= 1
    balancing = [name for name, its in settings.methods if even and METHODS[name].assumes_balance(its)]
    warnings = warnings_of(records, outcome.step, len(classes), len(outcome.target_indices), balancing)
    chosen = classifier_class(model.classifier).explain_choice(own)
    candidate = chosen["candidate"] if chosen else model.classifier
    if candidate != BASELINE or len(settings.methods) > 1:
        predicted = outcome.sample.target.logits.argmax(axis=1)
        warnings += harm_of(settings, inputs, examples, outcome.target_indices, predicted)
    result = {
        "method": settings.run.method,
        "source": settings.data.source,
        "target": settings.data.target,
        "seed": settings.run.seed,
        "steps": settings.total_steps,
        "accuracy": accuracy,
        "selection": {"validator": validator, "step": outcome.step, "score": selected.get(metric_of(validator))},
        "chosen": chosen,
        "zero_shot_accuracy": zero_shot_accuracy(examples, analysis.labels),
        "warnings": warnings,
        "classes": classes,
        "scores": found,
    }
    return workdir.write_result(result)


def baseline_values(values: Values) -> Values:
    """The config of the `source_only` run with the same data and seed, which is what "before adaptation" means."""
    return values | {"method": BASELINE, "train.baseline": False}


def reuse_baseline(folder: str) -> None:
    """If a folder beside this finished run holds the same baseline, copies that, so it need not be trained again."""
    run = Workdir(folder)
    own = run.folder / BASELINE
    if not isinstance(own, Path) or own.exists():
        return
    neighbours: list[Any] = []
    with contextlib.suppress(PermissionError):
        neighbours = children(run.folder.parent)
    for candidate in (each for neighbour in neighbours for each in (neighbour, neighbour / BASELINE)):
        if _is_baseline_of(run, candidate):
            with atomically(own) as scratch:
                shutil.copytree(candidate, scratch)
            _log.info("Reusing the %s run in %s.", BASELINE, candidate)
            return


def compare_with_baseline(folder: str) -> dict[str, Any] | None:
    """Adds the baseline's accuracy and the gain to the result, and returns that."""
    run = Workdir(folder)
    baseline = Workdir(run.folder / BASELINE)
    assert run.result
    assert baseline.result
    if "gain" not in run.result:
        before, after = Analysis.read(baseline.folder), Analysis.read(run.folder)
        run.report.unlink(missing_ok=True)
        gained = gain(before.predicted, after.predicted, after.labels)
        run.write_result(run.result | {"baseline_accuracy": baseline.result["accuracy"], "gain": gained})
    return run.result


def _is_baseline_of(run: Workdir, candidate: Path) -> bool:
    try:
        other = Workdir(candidate)
    except (InputError, OSError):  # A neighbouring folder may hold anything.
        return False
    wanted = baseline_values(run.stored_values)
    return (
        other.is_finished(wanted["train.extra_steps"])
        and wanted["train.optimiser"] != CUSTOM  # The two workdirs do not say which transformation they used.
        and not changes_that_forbid_resuming(wanted, other.stored_values)
        and other.stored_values["train.eval_every"] == wanted["train.eval_every"]
        and not other.changed_inputs(run.fingerprints)
    )


def open_finished(folder: str | os.PathLike[str]) -> FinishedRun:
    workdir = Workdir(folder)
    if workdir.result is None:
        raise InputError(
            f"{workdir.folder} holds no finished run. Give the workdir of one, or finish the run with the command "
            "that began it."
        )
    compared = "gain" in workdir.result and (workdir.folder / BASELINE).exists()  # A copy of the workdir may lack it.
    baseline = open_finished(workdir.folder / BASELINE) if compared else None
    return FinishedRun(workdir.folder, workdir.result, workdir.stored_values, workdir.fingerprints, baseline)


def complete_with_report(folder: str) -> None:
    """Writes the report if it is missing. Whatever changes the result also removes the report."""
    if (path := Workdir(folder).report).exists():
        return
    from uda_jax.evaluation.report.page import write_report  # Matplotlib is slow to import.

    try:
        write_report([open_finished(folder)], path)
    except (InputError, OSError) as error:  # The run itself is complete. Its disk may be read-only.
        _log.warning("There is no report: %s. `uda-jax report` writes one, anywhere.", str(error).rstrip("."))
