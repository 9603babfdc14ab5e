"""The start of a run's report: how good the model is, and what to do next."""

import shlex
from typing import NamedTuple

import numpy as np

from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.evaluation.result_types import Result
from uda_jax.evaluation.summary import GOOD_RECALL, gain_in_words, has_usable_estimate, often_missed
from uda_jax.feature_space.estimate import coverage_curve, says_nothing
from uda_jax.storage.files import Location

_WANTED_RECALL = 0.95
_WANTED_ACCURACY = 0.97  # The report says which predictions reach it. A model that does needs no more labels.
_LEAST_ACCEPTED = 0.1  # Accepting a smaller share of the predictions would save no work.


class Step(NamedTuple):
    title: str
    text: str
    command: str = ""
    link: str = ""  # A file beside the report, to which the title leads.


def headline(result: Result) -> str:
    if change := result.get("gain"):
        return gain_in_words(change)
    if scores := result["scores"]:
        return f"The model is right on {scores['accuracy']:.1%} of the target images."
    estimate, kinds = result["estimated_accuracy"], {warning["kind"] for warning in result["warnings"]}
    if estimate and (count := estimate.get("random_labels")):
        low, high = estimate["interval"]
        return f"Judging by {count} random labels, the model is right on {low:.0%} to {high:.0%} of the target images."
    if kinds - {"uncertain"}:
        return "Something looks wrong with this run. Read its warnings before you use the model."
    if kinds:
        return "It is not known whether this model works. Label a few target images to find out."
    if estimate and not says_nothing(estimate):
        return "The model is probably right on {:.0%} to {:.0%} of the target images.".format(*estimate["interval"])
    return "The run looks healthy, but without target labels its accuracy is unknown."


def next_steps(run: FinishedRun, report_folder: Location) -> list[Step]:
    steps = _labelling(run, report_folder), _finding_a_class(run), _checking_the_doubtful(run), _using_the_model(run)
    return [step for step in steps if step]


def _labelling(run: FinishedRun, report_folder: Location) -> Step | None:
    page, table = run.folder / "label.html", run.folder / "to_label.csv"
    if not ((has_page := page.exists()) or table.exists()):
        return None
    if (scores := run.result["scores"]) and scores["accuracy"] >= _WANTED_ACCURACY:
        return None
    has_labels = bool((run.result["images"] or {}).get("labelled_target"))
    title = "Label some more images." if has_labels else "Label about 30 images."
    if scores:
        why = "A few labels of target images usually improve the model."
    else:
        why = "A model can be confident and still be wrong. Labels show how good it is, and usually improve it."
    if not has_page:
        how = f"Fill in the label column of {table}, and run again with that file as data.target_labelled."
        return Step(title, f"{why} {how}")
    is_beside = report_folder == run.folder
    how = f"Open {page.name if is_beside else page} in a browser. It takes a few minutes, and gives the next command."
    if has_labels and not scores:
        how += " To narrow the accuracy's range, choose “Only the random images” there."
    return Step(title, f"{why} {how}", link=page.name if is_beside else "")


def _finding_a_class(run: FinishedRun) -> Step | None:
    if not (low := often_missed(run.result)):
        return None
    name = next(iter(low))
    missed = 1 - low[name]
    if run.per_class:
        images = run.per_class[name]["images"] or 0
        text = f"The model misses {missed:.0%} of the images of “{name}” ({round(missed * images)} of {images})."
    else:
        text = f"The model is estimated to miss {missed:.0%} of the images of “{name}”, and it may miss more."
    if others := len(low) - 1:
        have = "One other class also has" if others == 1 else f"{others} other classes also have"
        text += f" {have} a recall below {GOOD_RECALL:.0%}."
    text += (
        f" If it matters that a class is found, this command aims to find {_WANTED_RECALL:.0%} of it. More images of "
        "other classes then get its label, and the command says how many."
    )
    return Step("Decide whether a class may be missed.", text, _predict(run, f"--recall={name}:{_WANTED_RECALL}"))


def _checking_the_doubtful(run: FinishedRun) -> Step | None:
    """The limit comes from the confidence alone. The target's labels only score it."""
    if not has_usable_estimate(run.result):
        return None
    analysis, confidence = run.analysis, run.analysis.confidence
    counts = 1 + np.flatnonzero(coverage_curve(confidence, confidence) >= _WANTED_ACCURACY)
    if (count := counts.max(initial=0)) == len(confidence):
        return None
    if count < _LEAST_ACCEPTED * len(confidence):
        text = f"The model is sure of too few predictions to expect an accuracy of {_WANTED_ACCURACY:.0%}."
        return Step("Have a person check the labels that matter.", text)
    floor = np.floor(1000 * np.sort(confidence)[-count]) / 1000
    accepted = confidence >= floor
    text = f"{accepted.mean():.0%} of the images have a confidence of at least {floor:.3f}. "
    text += f"Of their labels, about {confidence[accepted].mean():.0%} are expected to be right."
    if (scored := accepted & (analysis.labels >= 0)).any():
        text += f" By the target's own labels, {np.mean((analysis.predicted == analysis.labels)[scored]):.0%} are."
    text += " This command leaves the other images without a label."
    return Step("Have a person check the doubtful images.", text, _predict(run, f"--min_confidence={floor:.3f}"))


def _using_the_model(run: FinishedRun) -> Step:
    text = "predictions.csv has a label for each target image. If those are good enough, this command labels new ones."
    return Step("Use the model.", text, _predict(run))


def _predict(run: FinishedRun, *flags: str) -> str:
    return shlex.join(["uda-jax", "predict", f"--workdir={run.folder}", "--input=NEW_IMAGES", *flags])
