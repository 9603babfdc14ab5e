"""The parts of the report that are words and tables."""

from collections.abc import Sequence

from uda_jax.evaluation import scores as scores_module
from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.evaluation.health import CONFIDENT_SHARE, EVENNESS, SOURCE_ACCURACY
from uda_jax.evaluation.report.markup import Markup, element, joined, percent, photo, table
from uda_jax.evaluation.report.measures import Subject
from uda_jax.evaluation.summary import gain_in_words, scores_in_words, selection_in_words, task_in_words
from uda_jax.evaluation.validation import metric_of
from uda_jax.methods.registry import BASELINE


def verdict(run: FinishedRun) -> Markup:
    """What happened, and whether to trust it."""
    result = run.result
    scores, gain, warnings = result["scores"], result.get("gain"), result["warnings"]
    if gain:
        headline = gain_in_words(gain)
    elif scores:
        headline = f"The model is right on {scores['accuracy']:.1%} of the target."
    elif warnings:
        headline = "Something looks wrong with this run."
    else:
        headline = "The run looks healthy, but without target labels its accuracy is unknown."
    facts = [selection_in_words(result), *([scores_in_words(scores)] if scores else [])]
    advice = [element("li", warning["message"], class_="warning") for warning in warnings] or [
        element("li", "No warning: the predictions have not collapsed, and the source's accuracy has held.")
    ]
    if scores:
        advice.append(element("li", "The labels only scored. Intervals cover the choice of images, not of the seed."))
    else:
        advice.append(
            element(
                "li",
                "A model can be confident and wrong. To measure it, label a random sample of the target, sort it into "
                "class folders, and give those to uda-jax predict.",
            )
        )
    if not run.baseline and result["method"] != BASELINE:
        advice.append(element("li", "To see what adaptation changed, run again with --config.train.baseline=True."))
    doubtful = warnings or (gain and gain["interval"][0] <= 0)
    return joined(
        [
            element("p", task_in_words(result), class_="note"),
            element("p", headline, class_="headline doubtful" if doubtful else "headline"),
            element("p", " ".join(facts)),
            element("h2", "Can it be trusted?"),
            element("ul", *advice),
        ]
    )


def comparison(subjects: Sequence[Subject]) -> Markup:
    """The same for several runs."""
    scored = [subject for subject in subjects if subject.run.result["scores"]]
    notes = []
    if not all(subject.run.scores_the_images_of(subjects[0].run) for subject in subjects):
        headline = "These runs are scored on different images or classes, so their figures need not be comparable."
    elif scored:
        best = max(scored, key=lambda subject: subject.run.result["scores"]["accuracy"])
        headline = f"{best.title} is the most accurate, at {best.run.result['scores']['accuracy']:.1%}."
        notes.append(element("li", "Choosing among runs by accuracy uses target labels: that choice is an oracle's."))
    else:
        headline = "The target has no labels, so no accuracy ranks these runs."
        notes.append(element("li", "A validator flatters a method that optimises it, as SCDA does with IM."))
    for subject in subjects:
        notes += [
            element("li", f"{subject.title}: {it['message']}", class_="warning")
            for it in subject.run.result["warnings"]
        ]
    return joined([element("p", headline, class_="headline"), element("ul", *notes)])


def overview(subjects: Sequence[Subject]) -> Markup:
    """A row for each run, without the columns that are empty."""
    rows = [_figures_of(subject, subjects[0]) for subject in subjects]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return table(header, ([row[name] for name in header] for row in rows))


def _figures_of(subject: Subject, first: Subject) -> dict[str, str]:
    run, result = subject.run, subject.run.result
    accuracy, scores, selection = result["accuracy"] or {}, result["scores"] or {}, result["selection"]
    metric = metric_of(selection["validator"])
    gain, score = None, run.at_selection(metric)
    if subject is not first and run.scores_the_images_of(first.run):
        gain = scores_module.gain(first.run.analysis.predicted, run.analysis.predicted, run.analysis.labels)
    return {
        "Run": subject.title,
        "Selected step": f"{selection['step']} of {result['steps']}",
        "Accuracy": percent(accuracy.get("selected")),
        "95% interval": " to ".join(map(percent, scores.get("interval", ()))),
        "Points over the first": "{:+.1f} ({:+.1f} to {:+.1f})".format(
            *(100 * share for share in (gain["accuracy"], *gain["interval"]))
        )
        if gain
        else "",
        "Balanced": percent(scores.get("balanced_accuracy")),
        "Last step": percent(accuracy.get("last")),
        "Oracle": percent(accuracy.get("oracle")),
        "Validator": "" if score is None else f"{metric.partition('/')[2]} {score:.3f}",
        "Source accuracy": percent(run.at_selection(SOURCE_ACCURACY)),
        "Confident": percent(run.at_selection(CONFIDENT_SHARE)),
        "Evenness": percent(run.at_selection(EVENNESS)),
    }


def every_class(subjects: Sequence[Subject]) -> Markup:
    alike = [it for it in subjects if it.run.result["scores"] and it.run.scores_the_images_of(subjects[-1].run)]
    if not alike:
        return Markup()
    per_class = [subject.run.result["scores"]["per_class"] for subject in alike]
    kinds = "precision", "recall"
    header = ["Class", "Images", *(f"{subject.title}: {kind}" for subject in alike for kind in kinds)]
    rows = (
        [name, str(own["images"]), *(percent(each[name][kind]) for each in per_class for kind in kinds)]
        for name, own in per_class[0].items()
    )
    return element("details", element("summary", "Precision and recall of every class"), table(header, rows))


def least_certain(subject: Subject) -> Markup:
    analysis, classes, cards = subject.run.analysis, subject.run.result["classes"], []
    for number, (row, path) in enumerate(zip(analysis.uncertain, analysis.uncertain_paths, strict=True)):
        photos = [photo(pixels, str(path)) for pixels in analysis.uncertain_pixels[number : number + 1]]
        lines = [element("b", f"{classes[analysis.predicted[row]]} {analysis.confidence[row]:.0%}")]
        lines += [element("span", f"label: {classes[analysis.labels[row]]}")] if analysis.labels[row] >= 0 else []
        lines.append(element("small", "/".join(str(path).split("/")[-2:])))
        cards.append(element("figure", *photos, element("figcaption", *lines), title=str(path)))
    return element("div", *cards, class_="photos")


def settings(subjects: Sequence[Subject]) -> Markup:
    """Of several runs, only those that differ."""
    keys = dict.fromkeys(key for subject in subjects for key in subject.run.config)
    rows = [[key, *(str(subject.run.config.get(key, "")) for subject in subjects)] for key in keys]
    rows = [row for row in rows if len(subjects) == 1 or len(set(row[1:])) > 1]
    title = "Settings" if len(subjects) == 1 else "Settings that differ"
    return element("details", element("summary", title), table(["Key", *(it.title for it in subjects)], rows))
