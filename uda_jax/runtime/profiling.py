"""`train.profile` leaves a trace of a few steps in the workdir."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from uda_jax.storage.files import Location, write_file

_PROFILED_CALLS = range(2, 5)  # The first two calls still wait for their data.


@contextlib.contextmanager
def profiling(workdir: Location, enabled: bool) -> Iterator[Callable[[object], None]]:
    """Yields a function to call with the state before each call of the step. It leaves a trace of a few calls."""
    calls = itertools.count()

    def copy_to_workdir(traces: Path) -> None:
        for path in filter(Path.is_file, traces.rglob("*")):
            write_file(workdir / path.relative_to(traces).as_posix(), path.read_bytes())

    def before_call(state: object) -> None:
        if enabled and (number := next(calls)) in (_PROFILED_CALLS.start, _PROFILED_CALLS.stop):
            jax.block_until_ready(state)
            tracing.close()
            if number == _PROFILED_CALLS.start:
                traces = Path(tracing.enter_context(tempfile.TemporaryDirectory(prefix="uda-jax-")))
                tracing.callback(copy_to_workdir, traces)
                tracing.enter_context(jax.profiler.trace(traces))

    with contextlib.ExitStack() as tracing:
        yield before_call
