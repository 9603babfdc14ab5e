"""Stopping between two calls, on every host at the same step, when any host gets SIGTERM or Ctrl-C."""

import contextlib
import enum
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.training import hosts
from uda_jax.training.sharding import Layout


class Reason(enum.IntEnum):
    """Where the hosts have different reasons, the highest counts."""

    NONE = 0
    PREEMPTED = 1
    INTERRUPTED = 2
    WRITE_FAILED = 3


class StopRequests:
    def __init__(self, layout: Layout, write_failed: Callable[[], bool]) -> None:
        self._layout, self._write_failed = layout, write_failed
        self._signalled = Reason.NONE
        self._highest = jax.jit(jnp.max, out_shardings=layout.replicated)
        self._ballot: Any = 0

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Within it, signals are only noted. A second Ctrl-C is not."""
        numbers = [signal.SIGTERM, signal.SIGINT] if threading.current_thread() is threading.main_thread() else []
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def poll(self) -> Reason:
        """Called after each dispatch. Several hosts learn the answer one call late, so that no device waits for it."""
        if hosts.count() == 1:
            return self._own()
        votes = np.full(len(self._layout.devices), self._own(), np.int32)
        counted, self._ballot = self._ballot, self._highest(self._layout.by_device(votes))
        return Reason(int(counted))

    def agreed(self) -> Reason:
        """The answer now."""
        return Reason(max(hosts.exchange(self._own())))

    def _own(self) -> Reason:
        return Reason.WRITE_FAILED if self._write_failed() else self._signalled

    def _note(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if self._signalled == Reason.INTERRUPTED:
                raise KeyboardInterrupt
            # Python's own stream may be in the middle of a write.
            os.write(2, b"\nSaving after the steps that are under way. Ctrl-C again stops without saving.\n")
        self._signalled = max(self._signalled, Reason.INTERRUPTED if number == signal.SIGINT else Reason.PREEMPTED)
