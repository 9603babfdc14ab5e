"""The `source_only` run of the same data and seed, which is what "before adaptation" means."""

import contextlib
import logging
import shutil
from pathlib import Path
from typing import Any

from uda_jax.errors import InputError
from uda_jax.evaluation import scores
from uda_jax.evaluation.analysis import Analysis
from uda_jax.files import atomically, children
from uda_jax.methods.registry import BASELINE
from uda_jax.training import config
from uda_jax.training.workdir import Workdir

_log = logging.getLogger(__name__)


def baseline_values(values: config.Values) -> config.Values:
    return values | {"method": BASELINE, "train.baseline": False}


def reuse_baseline(folder: str) -> None:
    """Copies into the finished run at `folder` such a run from beside it, or from inside one of its neighbours."""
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
        gain = scores.gain(before.predicted, after.predicted, after.labels)
        run.write_result(run.result | {"baseline_accuracy": baseline.result["accuracy"], "gain": gain})
    return run.result


def _is_baseline_of(run: Workdir, candidate: Path) -> bool:
    try:
        other = Workdir(candidate)
    except (InputError, OSError):  # A neighbour may be anything.
        return False
    wanted = baseline_values(run.stored_values)
    return (
        other.is_finished(wanted["train.extra_steps"])
        and not config.changes_that_forbid_resuming(wanted, other.stored_values)
        and other.stored_values["train.eval_every"] == wanted["train.eval_every"]
        and not other.changed_inputs(run.fingerprints)
    )
