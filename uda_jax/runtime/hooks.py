"""The hooks of a run that has a workdir, and perhaps several hosts."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from uda_jax.errors import InputError, TrainingError
from uda_jax.evaluation.health import TARGET_ACCURACY
from uda_jax.evaluation.scores import accuracy, positions
from uda_jax.runtime import distributed
from uda_jax.runtime.checkpoints import Checkpoints, saved_steps
from uda_jax.runtime.log import MetricWriter
from uda_jax.runtime.preemption import Stop, signals_deferred
from uda_jax.runtime.profiling import profiling
from uda_jax.runtime.workdir import Workdir
from uda_jax.settings.keys import values_of
from uda_jax.settings.sections import Settings
from uda_jax.storage.files import Location
from uda_jax.tasks.inputs import Inputs
from uda_jax.training.hooks import Best, Hooks
from uda_jax.training.loop import DivergenceError
from uda_jax.training.sharding import Parallelism
from uda_jax.training.snapshot import Snapshot
from uda_jax.training.state import TrainState, arrays_by_path, with_arrays

_Result = TypeVar("_Result")

_log = logging.getLogger(__name__)


class WorkdirHooks(Hooks):
    """Only the primary host has `workdir` and `inputs`, and so the target's labels."""

    def __init__(self, settings: Settings, folder: Location, workdir: Workdir, inputs: Inputs) -> None:
        super().__init__()
        self._settings, self._folder, self._workdir, self._inputs = settings, folder, workdir, inputs
        self._checkpoints = Checkpoints(folder / "checkpoints")
        self._has_labels = distributed.from_primary(lambda: any(inputs.domains.scored.labels))
        self._stop: Stop | None = None

    def from_primary(self, compute: Callable[[], _Result]) -> _Result:
        return distributed.from_primary(compute)

    def on_all_hosts(self, work: Callable[[], _Result]) -> _Result:
        return distributed.on_all_hosts(work)

    def all_agree(self, condition: bool) -> bool:
        return all(distributed.all_gather(condition))

    def start(
        self, shapes: TrainState, create: Callable[[], TrainState], parallelism: Parallelism
    ) -> tuple[TrainState, Best | None]:
        if restored := self._checkpoints.restore(shapes, parallelism):
            _log.info("Resuming from step %d.", restored[0].step)
            return restored

        def arrays() -> dict[str, np.ndarray]:
            if self._workdir.result:
                lost = self._workdir.lost_files()
                what = f"given back its {' and '.join(lost)}" if lost else "extended"
                raise InputError(
                    f"{self._checkpoints.folder} holds no checkpoint, so the finished run cannot be {what}. "
                    "Restore it from a copy, or choose a new --workdir."
                )
            return arrays_by_path(create())

        # One host draws the weights for all, because the last bits of random numbers depend on the hardware.
        return parallelism.shard_state(with_arrays(shapes, distributed.arrays_from_primary(arrays))), None

    @contextlib.contextmanager
    def training(self, step: int) -> Iterator[None]:
        def open_log() -> MetricWriter:
            self._workdir.write_config(values_of(self._inputs.settings), self._inputs.fingerprints)
            writer = MetricWriter(self._folder, step, self._workdir.check_lock)
            self.records = writer.records
            return stack.enter_context(contextlib.closing(writer))

        with contextlib.ExitStack() as stack:
            self._writer = distributed.on_primary(open_log)
            stack.enter_context(self._checkpoints)  # It closes before the log, which a save that is under way flushes.
            self._should_stop = stack.enter_context(signals_deferred())
            is_profiled = self._settings.train.profile and distributed.is_primary_host()
            self._profile = stack.enter_context(profiling(self._folder, is_profiled))
            try:
                yield
            except DivergenceError as error:
                self._wait_for_writes()
                steps = saved_steps(self._checkpoints.folder)
                kept = "No checkpoint had been saved yet."
                if steps:
                    kept = f"The last good checkpoint is kept in {self._checkpoints.folder / str(steps[-1])}."
                raise TrainingError(f"{error} Then start again in a new workdir. {kept}") from None
            self._wait_for_writes()
            if stop := self._should_stop():
                raise stop("" if self._settings.is_closed_form else f"Saved at step {self._settings.total_steps}.")

    def before_steps(self, state: TrainState) -> None:
        self._profile(state)

    def log(self, record: dict[str, float], evaluated: Snapshot | None, pseudo_labels: np.ndarray | None) -> None:
        predicted = evaluated.scored.logits.argmax(axis=1) if evaluated and self._has_labels else None

        def write() -> None:
            domains, scored = self._inputs.domains, {}
            for name, guesses, domain in (
                ("pseudo_label_accuracy", pseudo_labels, domains.target),
                (TARGET_ACCURACY, predicted, domains.scored),
            ):
                if guesses is not None:
                    scored[name] = accuracy(guesses, positions(domain.labels[: len(guesses)], domains.classes))
            self._writer.write(record | {name: value for name, value in scored.items() if value is not None})

        distributed.on_primary(write)

    def wants_checkpoint(self, is_due: bool) -> bool:
        self._stop, minutes = self._should_stop(), self._settings.train.checkpoint_minutes
        return bool(self._stop) or is_due or self.from_primary(lambda: self._checkpoints.is_older_than(minutes))

    def save(self, state: TrainState, best: Best | None) -> None:
        distributed.on_primary(lambda: self._workdir.check_lock())
        self._checkpoints.save(step := int(state.step), state, best, lambda: self._writer.flush())
        if self._stop:
            self._checkpoints.wait()
            raise self._stop(f"Saved at step {step}.")

    def _wait_for_writes(self) -> None:
        distributed.on_primary(lambda: self._writer.flush())
        self._checkpoints.wait()
