"""The sentences and tables that the report's template asks for."""

from collections.abc import Sequence

import numpy as np

from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.evaluation.health import CONFIDENT_SHARE, EVENNESS, SOURCE_ACCURACY
from uda_jax.evaluation.result_types import Result
from uda_jax.evaluation.scores import gain
from uda_jax.evaluation.summary import gain_in_words
from uda_jax.evaluation.validation import metric_of
from uda_jax.feature_space.estimate import coverage_curve, says_nothing
from uda_jax.report.measures import Subject

Table = tuple[list[str], list[list[str]]]  # A header, and rows.

_WANTED = 0.97  # The accuracy for which the report says how many predictions to accept.


def headline(result: Result) -> str:
    if change := result.get("gain"):
        return gain_in_words(change)
    if scores := result["scores"]:
        return f"The model is right on {scores['accuracy']:.1%} of the target images."
    if [warning["kind"] for warning in result["warnings"]] == ["uncertain"]:
        return "It is not known whether this model works. Label a few target images to find out."
    if result["warnings"]:
        return "Something looks wrong with this run."
    if (estimate := result["estimated_accuracy"]) and not says_nothing(estimate):
        return "The model is probably right on {:.0%} to {:.0%} of the target images.".format(*estimate["interval"])
    return "The run looks healthy, but without target labels its accuracy is unknown."


def advice_on_coverage(run: FinishedRun) -> str:
    if not (estimate := run.result.get("estimated_accuracy")) or says_nothing(estimate):
        return ""
    confidence = run.analysis.confidence
    expected = coverage_curve(confidence, confidence)
    if not (count := int(np.sum(expected >= _WANTED))):
        return f"No prediction is sure enough for an accuracy of {_WANTED:.0%}. Labelling a few images would help."
    if count == len(confidence):
        return ""
    return (
        f"Accept the surest {count / len(confidence):.0%} at about {expected[count - 1]:.0%}, and send the rest to a "
        f"person: those with a confidence below {np.sort(confidence)[-count]:.2f}."
    )


def overview(subjects: Sequence[Subject]) -> Table:
    """One row for each run. Columns that are empty for all runs are left out."""
    rows = [_figures_of(subject, subjects[0]) for subject in subjects]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return header, [[row[name] for name in header] for row in rows]


def _figures_of(subject: Subject, first: Subject) -> dict[str, str]:
    run, result = subject.run, subject.run.result
    accuracy, scores, selection = result["accuracy"] or {}, result["scores"], result["selection"]
    metric = metric_of(selection["validator"])
    change, score = None, run.at_selection(metric)
    if subject is not first and run.scores_the_images_of(first.run):
        change = gain(first.run.analysis.predicted, run.analysis.predicted, run.analysis.labels)
    return {
        "Run": subject.title,
        "Chose": str(result["chosen"]["candidate"]) if result["chosen"] else "",
        "Selected step": f"{selection['step']} of {result['steps']}",
        "Accuracy": percent(accuracy.get("selected")),
        "95% interval": " to ".join(map(percent, scores["interval"])) if scores else "",
        "Gain over the first run, in points": "{:+.1f} ({:+.1f} to {:+.1f})".format(
            *(100 * share for share in (change["accuracy"], *change["interval"]))
        )
        if change
        else "",
        "Balanced accuracy": percent(scores["balanced_accuracy"]) if scores else "",
        "H-score": percent(scores.get("h_score")) if scores else "",
        "Estimated accuracy": percent(estimate["value"]) if (estimate := result["estimated_accuracy"]) else "",
        "Zero-shot": percent(result.get("zero_shot_accuracy")),
        "Last step": percent(accuracy.get("last")),
        "Oracle": percent(accuracy.get("oracle")),
        "Validator": "" if score is None else f"{metric.partition('/')[2]} {score:.3f}",
        "Source accuracy": percent(run.at_selection(SOURCE_ACCURACY)),
        "Confident": percent(run.at_selection(CONFIDENT_SHARE)),
        "Evenness": percent(run.at_selection(EVENNESS)),
    }


def every_class(subjects: Sequence[Subject]) -> Table:
    alike = [subject for subject in subjects if subject.run.scores_the_images_of(subjects[-1].run)]
    per_class, kinds = [subject.run.per_class for subject in alike], ("precision", "recall")
    header = ["Class", "Images", *(f"{subject.title}: {kind}" for subject in alike for kind in kinds)]
    return header, [
        [name, str(own["images"]), *(percent(each[name][kind]) for each in per_class for kind in kinds)]
        for name, own in per_class[0].items()
    ]


def settings(subjects: Sequence[Subject]) -> Table:
    """For several runs, it lists only the settings that differ."""
    keys = dict.fromkeys(key for subject in subjects for key in subject.run.config)
    rows = [[key, *(str(subject.run.config.get(key, "")) for subject in subjects)] for key in keys]
    rows = [row for row in rows if len(subjects) == 1 or len(set(row[1:])) > 1]
    return ["Key", *(subject.title for subject in subjects)], rows


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def printable(text: str, limit: int = 1000) -> str:
    """Replaces control characters and undecodable bytes, which a page cannot show.

    A text longer than `limit` is shortened in the middle.
    """
    text = "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"
