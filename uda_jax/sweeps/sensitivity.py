"""Plots the accuracy and the validator's score against each varied setting."""

import io
import math
import statistics
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from uda_jax.report.figures import STYLE
from uda_jax.report.text import printable
from uda_jax.sweeps.runs import Row
from uda_jax.sweeps.scores import Scores

_LINE_STYLES = ("-", "--", ":", "-.")
_MOST_TASKS = 4  # With more tasks than this, only their mean is drawn.


def sensitivity_pdf(scores: Scores) -> bytes:
    """The file has no date, so the machines that share a sweep all write the same one."""
    with matplotlib.rc_context(STYLE):
        sensitivity(scores).savefig(file := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    return file.getvalue()


def sensitivity(scores: Scores) -> Figure:
    """Draws one column of panels for each varied key.

    While one key varies, the others keep the values of the chosen setting, or their first values if none was chosen.
    """
    sweep = scores.plan.sweep
    groups = {f"{task.source}→{task.target}": [task] for task in sweep.tasks}
    groups = groups if len(groups) <= _MOST_TASKS else {f"mean of {len(groups)} tasks": sweep.tasks}
    measures = {"Target accuracy, %": scores.accuracies, f"{sweep.choose}, without labels": scores.validator_scores}
    figure = Figure((max(6, 4.5 * len(sweep.vary)), 6.5), layout="constrained")
    grid = figure.subplots(len(measures), len(sweep.vary), squeeze=False)
    for panels, (title, values_of) in zip(grid, measures.items(), strict=True):
        panels[0].set_ylabel(title)
        for axes, (key, tried) in zip(panels, sweep.vary.items(), strict=True):
            axes.set_xticks(range(len(tried)), [printable(str(value)) for value in tried])
            axes.set_xlabel(key)
            for colour, label in enumerate(sweep.methods):
                rows, held = _along(scores, label, key)
                for style, (name, tasks) in zip(_LINE_STYLES, groups.items(), strict=False):
                    by_row = [values_of(row, tasks) for row in rows]
                    if any(by_row):
                        means = [statistics.mean(values) if values else math.nan for values in by_row]
                        spreads = [statistics.stdev(values) if len(values) > 1 else 0 for values in by_row]
                        options: Any = {"color": f"C{colour}", "linestyle": style, "marker": "o", "capsize": 2}
                        axes.errorbar(range(len(rows)), means, spreads, label=printable(f"{held}, {name}"), **options)
            if axes.containers:
                axes.legend(axes.containers, [line.get_label() for line in axes.containers], fontsize=7)
    return figure


def _along(scores: Scores, label: str, key: str) -> tuple[list[Row], Row]:
    """Returns one row for each value of `key`, and a row that holds the settings that they share.

    If the method does not have the key, all the rows are the same.
    """
    anchor = scores.chosen(label) or next(row for row in scores.plan.rows if row.label == label)
    rows = [
        Row(label, tuple((name, value if name == key else held) for name, held in anchor.setting))
        for value in scores.plan.sweep.vary[key]
    ]
    return rows, Row(label, tuple(pair for pair in anchor.setting if pair[0] != key))
