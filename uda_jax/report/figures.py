"""Draws the report's figures. Each function returns None if its figure would have nothing to show."""

from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from uda_jax.evaluation.health import CONFIDENT, CONFIDENT_SHARE, EVENNESS, SOURCE_ACCURACY
from uda_jax.evaluation.scores import confusion
from uda_jax.feature_space.estimate import coverage_curve
from uda_jax.report.measures import NOISE_VARIANCES, Subject
from uda_jax.report.text import printable

STYLE: Any = {
    "text.parse_math": False,  # Otherwise, a class named $x$ would be drawn as a formula.
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "uda-jax",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
NAMED_CLASSES = 40  # An axis has room for this many class names.
_WIDTH, _NAME_LENGTH, _SHOWN_PROBES, _IN_LEGEND = 10.5, 22, 8, 12
_TITLES = {
    "loss": "Loss",
    "target_accuracy": "Target accuracy",
    SOURCE_ACCURACY: "Source accuracy",
    CONFIDENT_SHARE: f"Target images with confidence ≥ {CONFIDENT}",
    EVENNESS: "Evenness of the predicted classes",
    "pseudo_label_accuracy": "Pseudo-label accuracy",
}


def coverage(subjects: Sequence[Subject]) -> Figure | None:
    if not (calibrated := [subject for subject in subjects if subject.run.result.get("estimated_accuracy")]):
        return None
    figure = Figure((_WIDTH * 0.6, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Share of the images accepted", ylabel="Accuracy", xlim=(0, 1))
    for subject in calibrated:
        analysis = subject.run.analysis
        confidence, has_label = analysis.confidence, analysis.labels >= 0
        expected = coverage_curve(confidence, confidence)
        measured = coverage_curve(confidence[has_label], (analysis.predicted == analysis.labels)[has_label])
        for name, curve, line in (("expected", expected, "-"), ("measured", measured, ":")):
            if len(curve):
                points = np.linspace(0, len(curve) - 1, 200).astype(int)
                label = f"{subject.title}, {name}"
                axes.plot((points + 1) / len(curve), curve[points], line, color=subject.colour, label=label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure


def training_curves(subjects: Sequence[Subject]) -> Figure | None:
    validators = [name for name in _logged(subjects) if name.startswith("validator/")]
    return _curves(subjects, ["loss", "target_accuracy", SOURCE_ACCURACY, CONFIDENT_SHARE, EVENNESS, *validators])


def term_curves(subjects: Sequence[Subject]) -> Figure | None:
    names = [name for name in _logged(subjects) if "/" in name and not name.startswith("validator/")]
    return _curves(subjects, [name for name in names if not name.endswith("/selected_share")][:15])


def pseudo_label_curves(subjects: Sequence[Subject]) -> Figure | None:
    sizes = [name for name in _logged(subjects) if name.endswith("/selected_share")]
    return _curves(subjects, [*sizes, "pseudo_label_accuracy", "target_accuracy"]) if sizes else None


def embeddings(subjects: Sequence[Subject]) -> Figure | None:
    """Draws each run's t-SNE coloured by class and, if the run had source data, also coloured by domain."""
    if not (drawn := [subject for subject in subjects if subject.embedding]):
        return None
    if any(subject.run.has_source for subject in drawn):
        figure, axes = _panels(2, len(drawn), 3.6) if len(drawn) > 1 else _panels(1, 2, 3.8)
        for subject, each in zip(drawn, axes[: len(drawn)], strict=True):
            _embedding_by_domain(each, subject)
    else:
        figure, axes = _panels(1, max(2, len(drawn)), 3.8, len(drawn))
    for subject, each in zip(drawn, axes[-len(drawn) :], strict=True):
        _embedding_by_class(each, subject)
    for each in axes:
        each.set(xticks=[], yticks=[])
        if each.get_visible():
            each.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, markerscale=1.5)
    return figure


def _embedding_by_domain(axes: Axes, subject: Subject) -> None:
    if not subject.run.has_source:
        axes.set_visible(False)
        return
    assert subject.embedding
    source, target = subject.embedding
    axes.scatter(source[:, 0], source[:, 1], s=9, color="#4477aa", alpha=0.6, linewidths=0, label="source")
    axes.scatter(target[:, 0], target[:, 1], s=9, color="#ee6677", alpha=0.6, linewidths=0, label="target")
    distance = "" if subject.a_distance is None else f"\nA-distance {subject.a_distance:.2f}"
    axes.set_title(f"{subject.title}: by domain{distance}")


def _embedding_by_class(axes: Axes, subject: Subject) -> None:
    assert subject.embedding
    (source, target), analysis = subject.embedding, subject.run.analysis
    palette = matplotlib.colormaps["tab20"](np.r_[0:20:2, 1:20:2])
    labelled = (analysis.target_labels >= 0).all()
    classes = analysis.target_labels if labelled else analysis.target_predicted
    if subject.run.has_source:
        axes.scatter(
            source[:, 0], source[:, 1], s=9, color=palette[analysis.source_labels % 20], alpha=0.4, lw=0, label="source"
        )
    axes.scatter(
        target[:, 0], target[:, 1], s=12, color=palette[classes % 20], marker="x", linewidths=0.7, label="target"
    )
    axes.set_title(f"{subject.title}: by {'class' if labelled else 'predicted class'}")


def confusions(subjects: Sequence[Subject]) -> Figure | None:
    """Draws a confusion matrix for each run whose target has labels.

    If there are too many classes to name, a second panel enlarges the classes that the last run confuses most.
    """
    if not (scored := [subject for subject in subjects if subject.run.result["scores"]]):
        return None
    many = any(len(subject.run.result["classes"]) > NAMED_CLASSES for subject in scored)
    figure, axes = _panels(len(scored), 2, 5.0) if many else _panels(-(-len(scored) // 2), 2, 5.0, len(scored))
    for subject, own in zip(scored, axes.reshape(len(scored), -1), strict=True):
        classes, shares = subject.run.result["classes"], _confusion_shares(subject)
        _matrix(own[0], shares, classes, subject.title)
        if many:
            judged = scored[-1] if scored[-1].run.result["classes"] == classes else subject
            worst = _most_confused(_confusion_shares(judged))
            _matrix(
                own[1], shares[np.ix_(worst, worst)], [classes[index] for index in worst], "The most confused classes"
            )
    return figure


def class_accuracies(subjects: Sequence[Subject]) -> Figure | None:
    if not subjects[-1].run.result["scores"]:
        return None
    figure, axes = _by_class(subjects, _recalls, "Accuracy", "lowest")
    for each in axes:
        each.set_ylim(-0.03, 1.03)
    return figure


def predicted_shares(subjects: Sequence[Subject]) -> Figure | None:
    def shares(subject: Subject) -> np.ndarray:
        predicted = subject.run.analysis.predicted
        return np.bincount(predicted, minlength=len(subject.run.result["classes"])) / len(predicted)

    figure, axes = _by_class(subjects, shares, "Share of the predictions", "highest")
    for each in axes:
        each.axhline(1 / len(subjects[-1].run.result["classes"]), color="grey", linestyle=":", linewidth=1)
        each.set_ylim(bottom=0)
    return figure


def activation_maps(subjects: Sequence[Subject]) -> Figure | None:
    rows: list[tuple[Subject, bool]] = []
    for subject in (subject for subject in subjects if subject.probed):
        if not (rows and subject.run.scores_the_images_of(rows[-1][0].run)):
            rows.append((subject, False))
        rows.append((subject, True))
    if not rows:
        return None
    figure, axes = _panels(len(rows), _SHOWN_PROBES, 1.55)
    for (subject, with_map), row in zip(rows, axes.reshape(len(rows), -1), strict=True):
        probed, names = subject.probed, [*_names(subject.run.result["classes"], 16), ""]
        assert probed
        for number, each in enumerate(row):
            each.set(xticks=[], yticks=[], frame_on=False, visible=number < len(probed.views))
            if number < len(probed.views):
                each.imshow(probed.views[number], extent=(0, 1, 0, 1))
                label = probed.predicted[number] if with_map else subject.run.analysis.labels[number]
                each.set_xlabel(names[label], fontsize=8)
                if with_map:
                    heat = probed.maps[number]
                    each.imshow(heat, "turbo", extent=(0, 1, 0, 1), alpha=0.5, vmin=0, interpolation="bilinear")
        row[0].set_ylabel(subject.title.replace(" (", "\n(") if with_map else "Image", fontsize=8)
    return figure


def noise_sensitivity(subjects: Sequence[Subject]) -> Figure | None:
    if not any(subject.probed for subject in subjects):
        return None
    figure = Figure((_WIDTH / 2, 2.8), layout="constrained")
    axes = figure.subplots()
    for subject in subjects:
        if probed := subject.probed:
            mean, error = probed.movement.mean(axis=1), probed.movement.std(axis=1) / len(probed.views) ** 0.5
            axes.plot(NOISE_VARIANCES, mean, "o-", color=subject.colour, markersize=3, label=subject.title)
            axes.fill_between(NOISE_VARIANCES, mean - error, mean + error, color=subject.colour, alpha=0.15, lw=0)
    axes.set(xlabel="Variance of the noise", ylabel="Change in the probabilities (L1)", ylim=(0, 2.05))
    axes.legend()
    return figure


def _panels(rows: int, columns: int, height: float, used: int | None = None) -> tuple[Figure, np.ndarray]:
    figure = Figure((_WIDTH, rows * height), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False).ravel()
    for spare in axes[used or len(axes) :]:
        spare.set_visible(False)
    return figure, axes[:used]


def _logged(subjects: Sequence[Subject]) -> list[str]:
    runs = (subject.run for subject in subjects if subject.run.result["steps"])
    return list(dict.fromkeys(name for run in runs for record in run.records for name in record))


def _curves(subjects: Sequence[Subject], names: Sequence[str]) -> Figure | None:
    """Draws one panel for each logged metric in `names`. A star marks the selected checkpoint."""
    logged = _logged(subjects)
    if not (names := [name for name in names if name in logged]):
        return None
    figure, axes = _panels(-(-len(names) // 3), 3, 2.5, len(names))
    lines = {}
    for name, each in zip(names, axes, strict=True):
        for subject in subjects:
            steps, values = subject.run.series(name)
            stride = len(steps) // 500 + 1
            marker = "o" if len(steps) < 20 else ""
            (lines[subject.title],) = each.plot(
                steps[::stride], values[::stride], color=subject.colour, marker=marker, ms=3
            )
            if (value := subject.run.at_selection(name)) is not None:
                each.plot(subject.run.result["selection"]["step"], value, "*", color=subject.colour, markersize=11)
        each.set(title=_TITLES.get(name, name), xlabel="Step")
        each.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if name.endswith(("_accuracy", "_share", EVENNESS)):
            each.set_ylim(*np.clip(each.get_ylim(), -0.002, 1.002))
            each.yaxis.set_major_formatter(PercentFormatter(1))
    titles = list(lines)[:_IN_LEGEND]
    figure.legend([lines[title] for title in titles], titles, loc="outside upper left", ncols=3)
    return figure


def _names(classes: Sequence[str], length: int = _NAME_LENGTH) -> list[str]:
    return [printable(name, length) for name in classes]


def _confusion_shares(subject: Subject) -> np.ndarray:
    counts = confusion(subject.run.analysis.predicted, subject.run.analysis.labels, len(subject.run.result["classes"]))
    return counts / counts.sum(axis=1, keepdims=True).clip(min=1)


def _most_confused(shares: np.ndarray, count: int = 24) -> list[int]:
    """Returns the true and the predicted classes of the most frequent mistakes, up to `count` classes."""
    mistakes = np.argsort(-(shares - np.diag(np.diag(shares))), axis=None, kind="stable")[: count**2]
    return list(dict.fromkeys(np.stack(np.divmod(mistakes, len(shares)), axis=1).ravel().tolist()))[:count]


def _matrix(axes: Axes, shares: np.ndarray, classes: Sequence[str], title: str) -> None:
    named = len(classes) <= NAMED_CLASSES
    shown = axes.imshow(shares, "Blues", norm=matplotlib.colors.PowerNorm(0.5, 0, 1), interpolation="none")
    axes.figure.colorbar(shown, ax=axes, shrink=0.5, format=PercentFormatter(1), ticks=[0, 0.1, 0.5, 1])
    axes.set(title=title, xlabel="Predicted class", ylabel="True class")
    if named:
        size = 8 if len(classes) <= 24 else 6.5
        axes.set_xticks(range(len(classes)), _names(classes), rotation=90, fontsize=size)
        axes.set_yticks(range(len(classes)), _names(classes), fontsize=size)


def _recalls(subject: Subject) -> np.ndarray:
    return np.array([each["recall"] for each in subject.run.per_class.values()], float)


def _by_class(
    subjects: Sequence[Subject], values_of: Callable[[Subject], np.ndarray], label: str, first: str
) -> tuple[Figure, np.ndarray]:
    """Plots one value per class, with the classes sorted by their value in the last run.

    If there are too many classes to name, a second panel shows the first ones again with their names.
    """
    classes = subjects[-1].run.result["classes"]
    alike = [subject for subject in subjects if subject.run.scores_the_images_of(subjects[-1].run)]
    order = np.argsort(values_of(subjects[-1]) * (1 if first == "lowest" else -1), kind="stable")
    parts = [order] if len(order) <= NAMED_CLASSES else [order, order[:NAMED_CLASSES]]
    figure, axes = _panels(len(parts), 1, 3.2)
    for part, each in zip(parts, axes, strict=True):
        named = len(part) <= NAMED_CLASSES
        for subject in alike:
            size = (6 if named else 2.5) * (1 if subject is alike[-1] else 0.8)
            each.plot(values_of(subject)[part], "o", color=subject.colour, markersize=size, label=subject.title)
        each.set(ylabel=label, xlabel="" if named else f"All {len(order)} classes, {first} first")
        each.yaxis.set_major_formatter(PercentFormatter(1))
        if named:
            each.set_xticks(
                range(len(part)), _names([classes[index] for index in part]), rotation=55, ha="right", size=8
            )
            each.grid(axis="x", color="#eee")
    figure.legend(axes[0].lines, [subject.title for subject in alike], loc="outside upper left", ncols=3)
    return figure, axes
