"""The tables that the report's template asks for."""

from collections.abc import Sequence

import numpy as np

from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.evaluation.health import CONFIDENT, EVENNESS, SOURCE_ACCURACY
from uda_jax.evaluation.scores import gain
from uda_jax.evaluation.summary import recalls_of
from uda_jax.evaluation.validation import metric_of
from uda_jax.report.measures import Subject

Table = tuple[list[str], list[list[str]]]  # A header, and rows.


def overview(subjects: Sequence[Subject]) -> Table:
    """One row for each run. Columns that are empty for all runs are left out."""
    return _without_empty_columns([_figures_of(subject, subjects[0]) for subject in subjects])


def _figures_of(subject: Subject, first: Subject) -> dict[str, str]:
    run, result = subject.run, subject.run.result
    accuracy, scores, selection = result["accuracy"] or {}, result["scores"], result["selection"]
    metric = metric_of(selection["validator"])
    has_trained = bool(result["steps"])  # Otherwise, there were no steps to choose from.
    change, score = None, run.at_selection(metric) if has_trained else None
    if subject is not first and run.scores_the_images_of(first.run):
        change = gain(first.run.analysis.predicted, run.analysis.predicted, run.analysis.labels)
    return {
        "Run": subject.title,
        "Chose": str(result["chosen"]["candidate"]) if result["chosen"] else "",
        "Selected step": f"{selection['step']} of {result['steps']}" if has_trained else "",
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
        "Last step": percent(accuracy.get("last")) if has_trained else "",
        "Oracle": percent(accuracy.get("oracle")) if has_trained else "",
        "Validator": "" if score is None else f"{metric.partition('/')[2]} {score:.3f}",
        "Source accuracy": percent(run.at_selection(SOURCE_ACCURACY)),
        f"Confidence of {CONFIDENT} or more": percent(float(np.mean(run.analysis.confidence >= CONFIDENT))),
        "Evenness": percent(run.at_selection(EVENNESS)),
    }


def each_class(run: FinishedRun) -> Table:
    """One row for each class, the lowest recall first. Columns that are empty for all classes are left out."""
    classes, recalls = run.result["classes"], recalls_of(run.result)
    counts = np.bincount(run.analysis.predicted, minlength=len(classes))

    def row_of(name: str, count: int) -> dict[str, str]:
        measured, estimated = run.per_class.get(name, {}), (run.result["estimated_per_class"] or {}).get(name, {})
        return {
            "Class": name,
            "Images given this label": f"{count} ({count / counts.sum():.0%})",
            "Images with a true label": str(measured.get("images", "")),
            **{f"Measured {kind}": percent(measured.get(kind)) for kind in ("recall", "precision")},
            **{f"Estimated {kind}": percent(estimated.get(kind), 0) for kind in ("recall", "precision")},
        }

    return _without_empty_columns(sorted(map(row_of, classes, counts), key=lambda row: recalls.get(row["Class"], 2)))


def _without_empty_columns(rows: Sequence[dict[str, str]]) -> Table:
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return header, [[row[name] for name in header] for row in rows]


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


def percent(share: float | None, decimals: int = 1) -> str:
    return "" if share is None else f"{share:.{decimals}%}"


def printable(text: str, limit: int = 1000) -> str:
    """Replaces control characters and undecodable bytes, which a page cannot show.

    A text longer than `limit` is shortened in the middle.
    """
    text = "".join(each if each.isprintable() else "\N{REPLACEMENT CHARACTER}" for each in text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[len(text) - (limit - 1) // 2 :]}"
