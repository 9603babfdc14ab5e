"""`train.baseline` compares a run with one of `source_only`, which lies in a folder inside the run's."""

import contextlib
import logging
import os
import shutil
from pathlib import Path

from uda_jax.errors import InputError
from uda_jax.evaluation.finished_run import open_finished
from uda_jax.evaluation.result_types import Result
from uda_jax.methods.recipe import CUSTOM
from uda_jax.methods.registry import BASELINE
from uda_jax.results.result import compared_with_baseline
from uda_jax.runtime.workdir import Workdir, changes_that_forbid_resuming
from uda_jax.settings.keys import Values
from uda_jax.storage.files import Location, atomically, children
from uda_jax.tasks.fingerprints import NAMES

_log = logging.getLogger(__name__)


def baseline_values(values: Values) -> Values:
    """The config of the `source_only` run with the same data and seed, which is what "before adaptation" means."""
    return values | {"method": BASELINE, "train.baseline": False}


def reuse_baseline(folder: str) -> None:
    """If a folder beside this finished run holds the same baseline, copies that, so it need not be trained again."""
    run = Workdir(folder)
    own = run.folder / BASELINE
    if not isinstance(own, Path) or own.exists():
        return
    neighbours: list[Location] = []
    with contextlib.suppress(PermissionError):
        neighbours = children(run.folder.parent)
    for candidate in (each for neighbour in neighbours for each in (neighbour, neighbour / BASELINE)):
        if _is_baseline_of(run, candidate):
            with atomically(own) as scratch:
                shutil.copytree(candidate, scratch)
            _log.info("Reusing the %s run in %s.", BASELINE, candidate)
            return


def compare_with_baseline(folder: str) -> Result:
    """Adds the baseline's accuracy and the gain to the result, and returns that."""
    run, baseline = open_finished(folder), open_finished(os.path.join(folder, BASELINE))
    if "gain" in run.result:
        return run.result
    result = compared_with_baseline(run.result, run.analysis, baseline.result, baseline.analysis)
    Workdir(folder).write_result(result)
    return result


def _is_baseline_of(run: Workdir, candidate: Location) -> bool:
    try:
        other = Workdir(candidate)
    except (InputError, OSError):  # A neighbouring folder may hold anything.
        return False
    wanted = baseline_values(run.stored_values)
    return (
        other.is_finished(wanted["train.extra_steps"])
        and wanted["train.optimiser"] != CUSTOM  # The two workdirs do not say which transformation they used.
        and not changes_that_forbid_resuming(wanted, other.stored_values)
        and other.stored_values["train.eval_every"] == wanted["train.eval_every"]
        and not other.changed_inputs(run.fingerprints)
        and other.fingerprints.get(NAMES) == run.fingerprints.get(NAMES)
    )
