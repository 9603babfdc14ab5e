"""Writing the log and the checkpoints behind the training's back."""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable

import jax
import numpy as np

from uda_jax.buckets import failures_as_os_errors
from uda_jax.errors import TrainingError, first_few
from uda_jax.training.checkpoints import Arrays, Checkpoints, Selected
from uda_jax.training.journal import Journal
from uda_jax.training.profile import Profiler
from uda_jax.training.settings import Settings
from uda_jax.training.state import TrainState, as_arrays
from uda_jax.training.workdir import Workdir


class Recorder:
    """That of a host which is not the leader, and so writes nothing."""

    def before_call(self, state: TrainState) -> None:
        pass

    def log(self, step: int, values: dict[str, float]) -> None:
        pass

    def offer(self, step: int, score: float, state: TrainState) -> None:
        """Keeps the state's variables unless an earlier evaluation scored higher."""

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the state is on the host, so that its buffers may be donated."""

    def is_overdue(self) -> bool:
        """Whether `train.checkpoint_minutes` have passed since the last save. The leader saves without the others."""
        return False

    def has_failed(self) -> bool:
        return False

    def wait(self) -> None:
        """Returns once all is written, or raises what went wrong."""

    def report_divergence(self, step: int, names: list[str]) -> None:
        """Raises the error for values that became non-finite."""


class LeadersRecorder(Recorder):
    """One thread writes, in order, so a checkpoint never gets ahead of the log. After a failure it writes no more."""

    def __init__(self, workdir: Workdir, settings: Settings, step: int, selected: Selected | None) -> None:
        self._workdir, self._settings, self._saved_step = workdir, settings, step
        self._checkpoints, self.selected = Checkpoints(workdir.checkpoints), selected
        self.journal = Journal(workdir.folder, step)
        self._profiler = Profiler(workdir.folder) if settings.train.profile else None
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._saving: list[concurrent.futures.Future] = []
        self._failure: BaseException | None = None
        self._saved_at = time.monotonic()

    def before_call(self, state: TrainState) -> None:
        if self._profiler:
            self._profiler.before_call(state)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._submit(lambda: self.journal.write(step, values))

    def offer(self, step: int, score: float, state: TrainState) -> None:
        if self.selected is None or score >= self.selected.score:
            self.selected = Selected(step, score, as_arrays(state.variables))

    def save(self, step: int, state: TrainState) -> None:
        if step != self._saved_step:
            concurrent.futures.wait(self._saving)  # Or a slow disk would let copies of the state pile up.
            self._saved_step, arrays, selected = step, as_arrays(state), self.selected
            self._saving = [self._submit(lambda: self._save(step, arrays, selected))]
            self._saved_at = time.monotonic()

    def is_overdue(self) -> bool:
        return 0 < 60 * self._settings.train.checkpoint_minutes <= time.monotonic() - self._saved_at

    def has_failed(self) -> bool:
        return self._failure is not None

    def wait(self) -> None:
        self._submit(self.journal.upload).result()
        if self._failure:
            raise self._failure

    def report_divergence(self, step: int, names: list[str]) -> None:
        self.wait()
        raise self._diverged(step, names)

    def close(self) -> None:
        self._thread.shutdown()
        with contextlib.suppress(OSError):  # The write that left something in its buffer has been reported.
            self.journal.close()
        if self._profiler:
            self._profiler.close()

    def _save(self, step: int, arrays: Arrays, selected: Selected | None) -> None:
        # An update can break the weights one step before any loss shows it.
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(arrays)):
            raise self._diverged(step, ["the weights"])
        self.journal.upload()
        self._checkpoints.save(step, arrays, selected)

    def _submit(self, write: Callable[[], None]) -> concurrent.futures.Future:
        return self._thread.submit(self._attempt, write)

    def _attempt(self, write: Callable[[], None]) -> None:
        if self._failure:
            return
        try:
            with failures_as_os_errors():
                self._workdir.check_lock()
                write()
        except OSError as error:
            self._failure = TrainingError(
                f"Cannot write to {self._workdir.folder} ({error.strerror or error}). "
                "The checkpoints are kept: fix that, and run the same command."
            )
        except Exception as error:
            self._failure = error

    def _diverged(self, step: int, names: list[str]) -> TrainingError:
        steps = self._checkpoints.steps()
        kept = (
            f"The last good checkpoint is kept in {self._checkpoints.folder / str(steps[-1])}."
            if steps
            else "No checkpoint had been saved yet."
        )
        return TrainingError(
            f"Training stopped at step {step}: {first_few(names, limit=4)} became non-finite. {kept} "
            f"Lower train.learning_rate (now {self._settings.recipe.learning_rate}) or a term's weight, "
            "and start again in a new workdir."
        )
