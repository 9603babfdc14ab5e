"""The log of a run: `metrics.jsonl`, and the same values as TensorBoard events."""

import json
import shutil
import tempfile
import time
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from uda_jax.buckets import copy_file
from uda_jax.files import Location, atomically, children

_METRICS = "metrics.jsonl"
_EVENTS = "events.out.tfevents."
_SECONDS_BETWEEN_UPLOADS = 20


class Journal:
    """An object in a bucket cannot be appended to, so there the files grow on this disk and are uploaded whole."""

    def __init__(self, folder: Location, step: int) -> None:
        """Opens the log at `step`. Both files are written anew without what lies beyond it, which will be run again."""
        stored = folder / _METRICS
        # What follows the last newline is a line that a kill cut short.
        lines = stored.read_text().split("\n")[:-1] if stored.exists() else []
        self.records: list[dict[str, float]] = [record for record in map(json.loads, lines) if record["step"] <= step]
        for path in children(folder):
            if path.name.startswith(_EVENTS) and path.name.endswith(".uda-jax"):
                path.unlink()

        self._folder, self._uploaded_at = folder, -float("inf")
        self._num_uploaded: int | None = None
        self._local = folder if isinstance(folder, Path) else Path(tempfile.mkdtemp(prefix="uda-jax-"))
        with atomically(self._local / _METRICS) as scratch:
            scratch.write_text("".join(json.dumps(record) + "\n" for record in self.records))
        self._events = RecordWriter(str(self._local / f"{_EVENTS}{time.time():.0f}.uda-jax"))
        self._add_event(file_version="brain.Event:2")
        self._add_event(session_log=SessionLog(status=SessionLog.START))  # An open TensorBoard forgets what it had.
        for record in self.records:
            self._add_scalars(record)
        self.upload()

    def write(self, step: int, values: dict[str, float]) -> None:
        self.records.append({"step": step, **values})
        with (self._local / _METRICS).open("a") as file:
            file.write(json.dumps(self.records[-1]) + "\n")
        self._add_scalars(self.records[-1])
        if time.monotonic() - self._uploaded_at > _SECONDS_BETWEEN_UPLOADS:
            self.upload()

    def upload(self) -> None:
        if self._local != self._folder and self._num_uploaded != len(self.records):
            for path in self._local.iterdir():
                copy_file(path, self._folder / path.name)
        self._uploaded_at, self._num_uploaded = time.monotonic(), len(self.records)

    def close(self) -> None:
        try:
            self._events.close()
        finally:
            if self._local != self._folder:
                shutil.rmtree(self._local)

    def _add_scalars(self, record: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in record.items() if name != "step"]
        self._add_event(step=record["step"], summary=Summary(value=values))

    def _add_event(self, **fields: object) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()
