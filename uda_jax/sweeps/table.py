"""Lays out a sweep's accuracies as the papers do, and formats the table as Markdown or LaTeX.

Each method's row is followed by a row with its published accuracies.
"""

import itertools
import re
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from uda_jax.sweeps.definition import Task
from uda_jax.sweeps.published import MEAN, Published
from uda_jax.sweeps.runs import Row
from uda_jax.sweeps.scores import Scores

MISSING = "missing"
# With more tasks than this, each method gets a block with a row per source and a column per target, as is usual for
# DomainNet.
_MOST_COLUMNS = 12
_IN_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "<": "$<$", ">": "$>$", "|": "$|$"}
    | {"[": "{[}", "*": "{*}"}  # At the start of a row, LaTeX would read these as options of the preceding \\.
    | {"±": r"$\pm$", "→": r"$\to$"}
)

_CellOf = Callable[[Sequence[Task]], str]  # Returns the text of the cell that shows the mean over some tasks.


class Table(NamedTuple):
    header: list[str]
    lines: list[list[str]]
    notes: list[str]


def make_table(scores: Scores, published: Published) -> Table:
    sweep = scores.plan.sweep
    entries: list[tuple[str, _CellOf]] = []
    theirs_alone = [label for label in published.cells if label not in sweep.methods] if sweep.published else []
    for label in (*sweep.methods, *theirs_alone):
        chosen = scores.chosen(label)
        for row in (row for row in scores.plan.rows if row.label == label):
            entries.append((f"{row}{' (chosen)' * (row == chosen)}", _ours(scores, row)))
        if published.cells.get(label, {}).keys() & set(sweep.tasks):
            entries.append((f"{label}, published", _theirs(published.cells[label])))
    layout = _by_task if len(sweep.tasks) <= _MOST_COLUMNS else _by_source_and_target
    header, lines = layout(entries, sweep.tasks)
    cited = [f"Published: {published.title}."] if any(name.endswith(", published") for name, _ in entries) else []
    return Table(header, lines, [*_notes(scores), *cited])


def _ours(scores: Scores, row: Row) -> _CellOf:
    def cell(tasks: Sequence[Task]) -> str:
        values, seeds = scores.accuracies(row, tasks), len(scores.plan.sweep.seeds)
        if not values:
            return "no labels" if scores.finished_seeds(row, tasks) else MISSING
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return f"{statistics.mean(values):.1f}{spread}" + f" ({len(values)} of {seeds})" * (len(values) < seeds)

    return cell


def _theirs(cells: dict[Task, str]) -> _CellOf:
    def cell(tasks: Sequence[Task]) -> str:
        if not cells.keys() >= set(tasks):
            return ""
        if len(tasks) == 1:
            return cells[tasks[0]]
        if cells.keys() == {*tasks, MEAN}:
            return cells[MEAN]
        return f"{statistics.mean(float(cells[task].split()[0]) for task in tasks):.1f}"

    return cell


def _by_task(entries: list[tuple[str, _CellOf]], tasks: list[Task]) -> tuple[list[str], list[list[str]]]:
    columns = {f"{task.source}→{task.target}": [task] for task in tasks} | ({"Mean": tasks} if len(tasks) > 1 else {})
    return ["Method", *columns], [[name, *map(cell, columns.values())] for name, cell in entries]


def _by_source_and_target(entries: list[tuple[str, _CellOf]], tasks: list[Task]) -> tuple[list[str], list[list[str]]]:
    sources = list(dict.fromkeys(task.source for task in tasks))
    targets = [name for name in dict.fromkeys([*sources, *(t for _, t in tasks)]) if any(name == t for _, t in tasks)]
    lines = []
    for (name, cell), source in itertools.product(entries, [*sources, None]):
        groups = [
            [task for task in tasks if source in (None, task.source) and target in (None, task.target)]
            for target in [*targets, None]
        ]
        lines.append([name, source or "Mean", *(cell(group) if group else "" for group in groups)])
    return ["Method", "Source", *targets, "Mean"], lines


def _notes(scores: Scores) -> list[str]:
    sweep, runs = scores.plan.sweep, scores.plan.runs
    seeds = ", ".join(map(str, sweep.seeds))
    over = f"the mean ± the sample standard deviation of seeds {seeds}" if len(sweep.seeds) > 1 else f"for seed {seeds}"
    notes = [f"Target accuracy in percent, at the {scores.checkpoint} checkpoint: {over}."]
    if missing := len(runs) - len(scores.results):
        notes.append(f"Missing runs: {missing} of {len(runs)}. If a cell lacks some seeds, it shows how many it has.")
    if warned := sum(bool(result.warnings) for result in scores.results.values()):
        notes.append(f"Runs that gave a warning: {warned}. See runs.csv.")
    for label in filter(scores.settings_of, sweep.methods):
        rows, chosen, oracle = scores.settings_of(label), scores.chosen(label), scores.oracle(label)
        judged = sum(len(scores.validator_scores(row, sweep.tasks)) == len(sweep.seeds) for row in rows)
        among = (
            f", among the {judged} of {len(rows)} settings that have a score for every run"
            if judged < len(rows)
            else ""
        )
        notes.append(
            f"Without target labels, {sweep.choose} chooses {chosen}{among}."
            if chosen
            else f"No setting of {label} has a {sweep.choose} score for all its runs, so none is chosen."
        )
        if oracle:
            notes.append(f"The best setting according to the target labels (the oracle) is {oracle}.")
    return notes


def as_markdown(table: Table) -> str:
    rows = [list(map(_for_markdown, row)) for row in (table.header, *table.lines)]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return "\n".join([*lines, "", *map(_for_markdown, table.notes), ""])


def as_latex(table: Table) -> str:
    """Returns the table as LaTeX that needs no extra package."""
    header, *lines = (" & ".join(map(_for_latex, row)) + r" \\" for row in (table.header, *table.lines))
    caption = rf"\caption{{{_for_latex(' '.join(table.notes))}}}"
    tabular = [
        rf"\begin{{tabular}}{{l{'c' * (len(table.header) - 1)}}}",
        r"\hline",
        header,
        r"\hline",
        *lines,
        r"\hline",
    ]
    return "\n".join([r"\begin{table*}", r"\centering", caption, *tabular, r"\end{tabular}", r"\end{table*}", ""])


def _for_markdown(text: str) -> str:
    # An underscore inside a word has no special meaning, so it is not escaped.
    """Escapes `text`, so that a name that the user chose is not interpreted as Markdown."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _for_latex(text: str) -> str:
    return " ".join(text.split()).translate(_IN_LATEX)
