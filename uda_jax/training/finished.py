"""Opening a workdir whose run is over."""

import logging
import os

from uda_jax.errors import InputError
from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.methods.registry import BASELINE
from uda_jax.training.workdir import Workdir

_log = logging.getLogger(__name__)


def open_finished(folder: str | os.PathLike[str]) -> FinishedRun:
    workdir = Workdir(folder)
    if workdir.result is None:
        raise InputError(
            f"{workdir.folder} holds no finished run. Give the workdir of one, or finish the run with the command "
            "that began it."
        )
    compared = "gain" in workdir.result and (workdir.folder / BASELINE).exists()  # It may have been left behind.
    baseline = open_finished(workdir.folder / BASELINE) if compared else None
    return FinishedRun(workdir.folder, workdir.result, workdir.stored_values, workdir.fingerprints, baseline)


def complete_with_report(folder: str) -> None:
    """Writes the report if it is missing, as it is whenever the result has changed."""
    if (path := Workdir(folder).report).exists():
        return
    from uda_jax.evaluation.report.page import write_report  # Matplotlib is slow to import.

    try:
        write_report([open_finished(folder)], path)
    except (InputError, OSError) as error:  # The run itself is whole, and may lie on a disk that cannot be written.
        _log.warning("There is no report: %s. `uda-jax report` writes one, anywhere.", str(error).rstrip("."))
