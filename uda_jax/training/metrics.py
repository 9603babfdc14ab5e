"""Metrics that add up on the devices, and the writer of `metrics.jsonl` and of TensorBoard's events."""

import concurrent.futures
import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import clu.metrics
import flax.struct
import jax
import jax.numpy as jnp
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from uda_jax.buckets import copy_file, failures_as_os_errors
from uda_jax.errors import TrainingError
from uda_jax.files import Location, atomically, children

_NEVER = 2**31 - 1
_METRICS = "metrics.jsonl"
_EVENTS = "events.out.tfevents."
_SECONDS_BETWEEN_UPLOADS = 20


class Metrics(flax.struct.PyTreeNode):
    """The mean of each value over some steps, and the first of those steps at which it was NaN or infinite."""

    averages: dict[str, clu.metrics.Average]
    first_failures: dict[str, jax.Array]

    @classmethod
    def empty(cls, names: Iterable[str]) -> "Metrics":
        averages = {name: clu.metrics.Average.empty() for name in names}
        return cls(averages, {name: jnp.array(_NEVER, jnp.int32) for name in averages})

    @classmethod
    def of_step(cls, values: dict[str, jax.Array], step: jax.Array) -> "Metrics":
        return cls(
            {name: clu.metrics.Average.from_model_output(value) for name, value in values.items()},
            {name: jnp.where(jnp.isfinite(value), _NEVER, step) for name, value in values.items()},
        )

    def merged_into(self, earlier: "Metrics | None") -> "Metrics":
        return self if earlier is None else _merge(earlier, self)

    def means(self) -> dict[str, float]:
        return {name: float(average.total / average.count) for name, average in jax.device_get(self.averages).items()}

    def first_failure(self) -> tuple[int, list[str]] | None:
        """The first step with a value that is not finite, and the terms that were at fault there."""
        steps = jax.device_get(self.first_failures)
        if (first := int(min(steps.values()))) == _NEVER:
            return None
        return first, [name for name, step in steps.items() if step == first and name != "loss"] or ["loss"]


@jax.jit
def _merge(earlier: Metrics, later: Metrics) -> Metrics:
    averages = {name: average.merge(later.averages[name]) for name, average in earlier.averages.items()}
    return Metrics(averages, jax.tree.map(jnp.minimum, earlier.first_failures, later.first_failures))


class MetricWriter:
    """Writes in a background thread. The writers of `clu` are not used, because they import TensorFlow.

    An object in a bucket cannot be appended to, so for a bucket the files grow on the local disk and are uploaded
    whole.
    """

    def __init__(self, folder: Location, step: int, check_lock: Callable[[], None]) -> None:
        """Opens the log at `step`. Later lines are dropped, because their steps will be run again."""
        stored = folder / _METRICS
        # Any text after the last newline is a line that a kill cut short.
        lines = stored.read_text().split("\n")[:-1] if stored.exists() else []
        self.records: list[dict[str, float]] = [record for record in map(json.loads, lines) if record["step"] <= step]
        for path in children(folder):
            if path.name.startswith(_EVENTS) and path.name.endswith(".uda-jax"):
                path.unlink()

        self._folder, self.check_lock = folder, check_lock
        self._local = folder if isinstance(folder, Path) else Path(tempfile.mkdtemp(prefix="uda-jax-"))
        with atomically(self._local / _METRICS) as scratch:
            scratch.write_text("".join(json.dumps(record) + "\n" for record in self.records))
        self._events = RecordWriter(str(self._local / f"{_EVENTS}{time.time():.0f}.uda-jax"))
        self._add_event(file_version="brain.Event:2")
        self._add_event(session_log=SessionLog(status=SessionLog.START))  # A running TensorBoard then drops old values.
        for record in self.records:
            self._add_scalars(record)
        self._has_changed = True
        self._upload()
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._failure: Exception | None = None

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds a line. If an earlier write has failed, it raises that error."""
        if self._failure:
            raise self._failure
        self.records.append({"step": step, **values})
        self._thread.submit(self._attempt, self._append, self.records[-1])

    def flush(self) -> None:
        """Returns once every line is in the workdir, or raises what went wrong."""
        self._thread.submit(self._attempt, self._upload).result()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._thread.shutdown()
        with contextlib.suppress(OSError):  # The write that left something in the buffer has already been reported.
            self._events.close()
        if self._local != self._folder:
            shutil.rmtree(self._local)

    def _attempt(self, write: Callable[..., None], *arguments: Any) -> None:
        try:
            with failures_as_os_errors():
                if not self._failure:
                    self.check_lock()
                    write(*arguments)
        except OSError as error:
            self._failure = TrainingError(
                f"Cannot write to {self._folder} ({error.strerror or error}). "
                "The checkpoints are kept: fix that, and run the same command."
            )
        except Exception as error:
            self._failure = error

    def _append(self, record: dict[str, float]) -> None:
        with (self._local / _METRICS).open("a") as file:
            file.write(json.dumps(record) + "\n")
        self._add_scalars(record)
        self._has_changed = True
        if time.monotonic() - self._uploaded_at > _SECONDS_BETWEEN_UPLOADS:
            self._upload()

    def _upload(self) -> None:
        if self._has_changed and self._local != self._folder:
            for path in self._local.iterdir():
                copy_file(path, self._folder / path.name)
        self._uploaded_at: float = time.monotonic()
        self._has_changed = False

    def _add_scalars(self, record: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in record.items() if name != "step"]
        self._add_event(step=record["step"], summary=Summary(value=values))

    def _add_event(self, **fields: object) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()
