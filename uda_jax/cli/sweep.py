"""`uda-jax sweep` plans the runs, trains this machine's share of them, and writes the tables."""

import argparse
import contextlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from uda_jax.cli.terminal import show
from uda_jax.errors import InputError, TrainingError, first_few, unknown
from uda_jax.storage.files import output_folder
from uda_jax.storage.outputs import OutputFolder
from uda_jax.storage.spreadsheets import as_csv
from uda_jax.sweeps.definition import load_sweep
from uda_jax.sweeps.machines import Environment, share_of_runs, slots
from uda_jax.sweeps.published import published
from uda_jax.sweeps.runs import Plan, Run, make_plan
from uda_jax.sweeps.scores import Scores
from uda_jax.sweeps.table import Table, as_latex, as_markdown, make_table
from uda_jax.sweeps.training import Failure, train

_ACCURACIES = ("selected", "last", "oracle")
# If the first runs all fail because of bad input (exit code 2), the others would probably fail in the same way.
_REFUSALS_AT_THE_START = 5

_log = logging.getLogger(__name__)


def run(arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    checkpoint = arguments.checkpoint.lower()
    if checkpoint not in ("selected", "last"):
        raise unknown("--checkpoint", checkpoint, ("selected", "last"))
    flags = {name: getattr(arguments, name) for name in ("tasks", "methods", "seeds", "vary", "choose")}
    default = Path("runs", re.sub(r"[^\w+.-]", "_", f"sweep-{Path(arguments.config).stem}"))
    folder = output_folder("--workdir", (arguments.workdir or [""])[-1] or default)
    outputs = OutputFolder("--workdir", folder, is_ours=(folder / "runs.csv").exists() and (folder / "runs").exists())
    outputs.check(["table.md", "table.tex", "table.csv", "runs.csv", "sensitivity.pdf"])
    plan = make_plan(load_sweep(arguments.config, overrides, flags), folder)
    first = plan.values(plan.runs[0])
    figures = published(plan.sweep.published, first["data.dataset"], first["model.backbone"])
    share, environments = share_of_runs(arguments.index, arguments.count), slots(arguments.jobs)

    results, own = plan.results(), plan.runs[share.first :: share.stride]
    plan.require_same_inputs(results)
    pending = [run for run in own if run not in results]
    # The runs of one task are trained one after another, because the disk may have room for only a few domains.
    pending.sort(key=lambda run: (plan.sweep.seeds.index(run.seed), plan.sweep.tasks.index(run.task)))
    part = f" This machine's share is {len(own)} runs, of which {len(pending)} are left." if share.stride > 1 else ""
    show(f"{_size_in_words(plan)}. Finished: {len(results)}.{part}")
    failures: dict[Run, Failure] = {}
    if pending and not arguments.table_only:
        _log.info("Training the runs in %s, %d at a time.", folder, len(environments))
        failures = _train(plan, pending, environments, checkpoint, any_finished=bool(results))
        results = plan.results()  # This includes the runs that other machines have finished meanwhile.

    scores = Scores(plan, results, checkpoint)
    table = make_table(scores, figures)
    show(f"\n{as_markdown(table)}")
    if results:
        outputs.write(files := _files(scores, table))
        show(f"{', '.join(files)} are in {folder}")
    if failures:
        listed = first_few([f"{run}: {failure.cause} See {failure.log}" for run, failure in failures.items()], "\n  ")
        error = InputError if not results and {each.exit_code for each in failures.values()} == {2} else TrainingError
        raise error(f"Failed runs: {len(failures)}. Repeat the command to try them again.\n  {listed}")


def _size_in_words(plan: Plan) -> str:
    def counted(count: int, thing: str) -> str:
        return f"{count} {thing}{'s' * (count != 1)}"

    sweep = plan.sweep
    rows = counted(len(sweep.methods), "method")
    rows = f"{counted(len(plan.rows), 'setting')} of {rows}" if sweep.vary else rows
    factors = counted(len(sweep.tasks), "task"), rows, counted(len(sweep.seeds), "seed")
    return f"{counted(len(plan.runs), 'run')}: {' × '.join(factors)}"


def _train(
    plan: Plan, runs: Sequence[Run], environments: Sequence[Environment], checkpoint: str, *, any_finished: bool
) -> dict[Run, Failure]:
    """Trains `runs`, logs the outcome of each, and returns the failures."""
    failures = {}
    with contextlib.closing(train(plan, runs, environments)) as endings:
        for number, (run, failure) in enumerate(endings, start=1):
            if failure:
                failures[run], outcome = failure, f"failed. {failure.cause}"
            else:
                result = plan.result(run)
                outcome = f"{result.accuracy[checkpoint]:.1%}" if result and result.accuracy else "finished"
            _log.info("%d of %d. %s: %s", number, len(runs), run, outcome)
            refusals = sum(each.exit_code == 2 for each in failures.values())
            if number == refusals == _REFUSALS_AT_THE_START and not any_finished:
                _log.info("The first %d runs all failed because of their input, so no more are started.", number)
                break
    return failures


def _files(scores: Scores, table: Table) -> dict[str, bytes]:
    """The content of the sweep's tables and of its figure, by the names of their files."""
    plan = scores.plan

    def line(run: Run) -> list[object]:
        result, setting = scores.results.get(run), dict(run.row.setting)
        accuracy = (result and result.accuracy) or {}
        return [
            *(run.row.label, *(setting.get(key, "") for key in plan.sweep.vary), *run.task, run.seed),
            *("finished" if result else "missing", *(accuracy.get(name, "") for name in _ACCURACIES)),
            f"{result.score:.6f}" if result and result.score is not None else "",
            *(" ".join(result.warnings) if result else "", run.folder),
        ]

    header = (
        "method",
        *plan.sweep.vary,
        "source",
        "target",
        "seed",
        "status",
        *_ACCURACIES,
        "score",
        "warnings",
        "folder",
    )
    files = {
        "table.md": as_markdown(table).encode(errors="backslashreplace"),
        "table.tex": as_latex(table).encode(errors="backslashreplace"),
        "table.csv": as_csv(table.header, table.lines),
        "runs.csv": as_csv(header, map(line, plan.runs)),
    }
    if plan.sweep.vary:
        from uda_jax.sweeps.sensitivity import sensitivity_pdf  # Matplotlib is slow to import.

        files["sensitivity.pdf"] = sensitivity_pdf(scores)
    return files
