"""A trace of a few calls, for TensorBoard's profiler or Perfetto."""

import tempfile
from pathlib import Path

import jax

from uda_jax.files import Location, atomically

_FIRST_CALL, _CALLS = 2, 3  # The calls before those still wait for data.


class Profiler:
    def __init__(self, folder: Location) -> None:
        self._folder, self._calls = folder, 0
        self._traces: tempfile.TemporaryDirectory | None = None

    def before_call(self, state: object) -> None:
        if self._calls == _FIRST_CALL:
            jax.block_until_ready(state)
            self._traces = tempfile.TemporaryDirectory(prefix="uda-jax-")
            jax.profiler.start_trace(self._traces.name)
        elif self._calls == _FIRST_CALL + _CALLS:
            jax.block_until_ready(state)
            self.close()
        self._calls += 1

    def close(self) -> None:
        if self._traces is None:
            return
        traces, self._traces = self._traces, None
        with traces:
            jax.profiler.stop_trace()
            for path in filter(Path.is_file, Path(traces.name).rglob("*")):
                with atomically(self._folder / path.relative_to(traces.name).as_posix()) as scratch:
                    scratch.write_bytes(path.read_bytes())
