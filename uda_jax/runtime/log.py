"""Writes `metrics.jsonl` and TensorBoard's events."""

import concurrent.futures
import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from uda_jax.errors import TrainingError
from uda_jax.evaluation.finished_run import read_log
from uda_jax.storage.buckets import copy_file, failures_as_os_errors
from uda_jax.storage.files import Location, children, write_file

_METRICS = "metrics.jsonl"
_EVENTS = "events.out.tfevents."
_SECONDS_BETWEEN_UPLOADS = 20


class MetricWriter:
    """Writes in a background thread. The writers of `clu` are not used, because they import TensorFlow.

    An object in a bucket cannot be appended to, so for a bucket the files grow on the local disk and are uploaded
    whole.
    """

    def __init__(self, folder: Location, step: int, check_lock: Callable[[], None]) -> None:
        """Opens the log at `step`. Later lines are dropped, because their steps will be run again."""
        stored = read_log(folder / _METRICS) if step and (folder / _METRICS).exists() else []
        self.records = [record for record in stored if record["step"] <= step]
        for path in children(folder):
            if path.name.startswith(_EVENTS) and path.name.endswith(".uda-jax"):
                path.unlink()

        self._folder, self.check_lock = folder, check_lock
        self._local = folder if isinstance(folder, Path) else Path(tempfile.mkdtemp(prefix="uda-jax-"))
        write_file(self._local / _METRICS, as_lines(self.records).encode())
        self._events = RecordWriter(str(self._local / f"{_EVENTS}{time.time():.0f}.uda-jax"))
        self._add_event(file_version="brain.Event:2")
        self._add_event(session_log=SessionLog(status=SessionLog.START))  # A running TensorBoard then drops old values.
        for record in self.records:
            self._add_scalars(record)
        self._has_changed = True
        self._upload()
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._failure: Exception | None = None

    def write(self, record: dict[str, float]) -> None:
        """Adds a line. If an earlier write has failed, it raises that error."""
        if self._failure:
            raise self._failure
        self.records.append(record)
        self._thread.submit(self._attempt, self._append, record)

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

    def _attempt(self, write: Callable[..., None], *arguments: object) -> None:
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
            file.write(as_lines([record]))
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


def as_lines(records: Iterable[dict[str, float]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
