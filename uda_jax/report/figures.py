"""Draws the report's figures. Each function returns None if its figure would have nothing to show."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from uda_jax.analysis import plot_a_distance, plot_activation_maps, plot_embedding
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
_WIDTH, _NAME_LENGTH, _SHOWN_PROBES, _CHOSEN_IN_A_ROW, _IN_LEGEND = 10.5, 22, 8, 6, 12
_TITLES = {
    "loss": "Loss",
    "target_accuracy": "Target accuracy",
    SOURCE_ACCURACY: "Source accuracy",
    CONFIDENT_SHARE: f"Target images with a softmax ≥ {CONFIDENT}",
    EVENNESS: "Evenness of the predicted classes",
    "pseudo_label_accuracy": "Pseudo-label accuracy",
}


class _Row(NamedTuple):
    """A row of images, with or without activation maps over them."""

    title: str
    views: np.ndarray
    maps: np.ndarray | None
    captions: Sequence[str]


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
    # A method also logs settings and single findings, which would be flat lines.
    changing = [name for name in names if any(len(set(subject.run.series(name)[1])) > 1 for subject in subjects)]
    return _curves(subjects, [name for name in changing if not name.endswith("/selected_share")][:15])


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
    return figure


def _embedding_by_domain(axes: Axes, subject: Subject) -> None:
    if not subject.run.has_source:
        axes.set_visible(False)
        return
    assert subject.embedding
    plot_embedding(subject.embedding, axes=axes).set_title(f"{subject.title}: by domain")


def _embedding_by_class(axes: Axes, subject: Subject) -> None:
    assert subject.embedding
    analysis = subject.run.analysis
    labelled = (analysis.target_labels >= 0).all()
    classes = analysis.target_labels if labelled else analysis.target_predicted
    plot_embedding(subject.embedding, source_labels=analysis.source_labels, target_labels=classes, axes=axes)
    axes.set_title(f"{subject.title}: by {'class' if labelled else 'predicted class'}")


def a_distances(subjects: Sequence[Subject]) -> Figure | None:
    distances = {subject.title: subject.a_distance for subject in subjects if subject.a_distance is not None}
    if not distances:
        return None
    figure = Figure((_WIDTH * 0.6, 0.6 + 0.3 * len(distances)), layout="constrained")
    plot_a_distance(distances, axes=figure.add_subplot())
    return figure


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
    rows, above = [], None
    for subject in subjects:
        if probed := subject.probed:
            views, names = probed.views[:_SHOWN_PROBES], [*_names(subject.run.result["classes"], 16), ""]
            if not (above and subject.run.scores_the_images_of(above.run)):
                labels = subject.run.analysis.labels[: len(views)]
                rows.append(_Row("Image", views, None, [names[label] for label in labels]))
            captions = [names[label] for label in probed.predicted[: len(views)]]
            rows.append(_Row(subject.title, views, probed.maps[: len(views)], captions))
            above = subject
    return _image_rows(rows, _SHOWN_PROBES)


def chosen_maps(subjects: Sequence[Subject]) -> Figure | None:
    """Draws a row of the user's images, then a row of maps for each run, and so on for the next images."""
    if not (first := subjects[0].chosen):
        return None
    rows = []
    for start in range(0, len(first.paths), _CHOSEN_IN_A_ROW):
        part = slice(start, start + _CHOSEN_IN_A_ROW)
        files = _names([path.rpartition("/")[2] for path in first.paths[part]])
        rows.append(_Row("Image", first.views[part], None, files))
        for subject in subjects:
            assert subject.chosen
            names = _names(subject.run.result["classes"], 18)
            captions = [f"{names[row.argmax()]} {row.max():.0%}" for row in subject.chosen.probabilities[part]]
            rows.append(_Row(subject.title, subject.chosen.views[part], subject.chosen.maps[part], captions))
    return _image_rows(rows, _CHOSEN_IN_A_ROW)


def _image_rows(rows: Sequence[_Row], columns: int) -> Figure | None:
    if not rows:
        return None
    side, caption, margin = _WIDTH / columns - 0.13, 0.3, 0.4  # In inches. A layout engine is slow for so many axes.
    figure = Figure((_WIDTH, height := len(rows) * (side + caption)))
    for number, row in enumerate(rows):
        lefts = margin + np.arange(len(row.views)) * (_WIDTH - margin) / columns
        bottom = height - number * (side + caption) - side
        axes = [figure.add_axes((left / _WIDTH, bottom / height, side / _WIDTH, side / height)) for left in lefts]
        if row.maps is None:
            for each, view, text in zip(axes, row.views, row.captions, strict=True):
                each.imshow(view)
                each.set(xticks=[], yticks=[], frame_on=False)
                each.set_xlabel(text, fontsize=8)
        else:
            plot_activation_maps(row.views, row.maps, captions=row.captions, axes=axes)
        axes[0].set_ylabel(row.title.replace(" (", "\n("), fontsize=8)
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
        for subject in (subject for subject in subjects if subject.run.result["steps"]):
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
