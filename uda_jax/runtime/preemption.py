"""Stopping the training loop on SIGTERM or Ctrl-C, on every host after the same step.

With several hosts, JAX's preemption service agrees on the step. This module adds what that service lacks: it does not
exist on a single host, it ignores Ctrl-C, and it catches SIGTERM, so a run that is preparing data would not stop.
"""

import _thread
import atexit
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

from uda_jax.errors import Preempted
from uda_jax.runtime import distributed

Stop = type[Preempted] | type[KeyboardInterrupt]

_polling = threading.Lock()  # Either the training loop or the watcher asks the service, never both.
_num_polls = 0
_has_fired = False  # The service works only once in a process.


@contextlib.contextmanager
def signals_deferred() -> Iterator[Callable[[], Stop | None]]:
    """Within this context, a signal is only noted. A second Ctrl-C still stops at once.

    It yields a function for every host to call after each step. That returns the error to raise after saving, if any.
    """
    received: set[int] = set()
    uses_service = _uses_service()

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if number in received:
                raise KeyboardInterrupt
            # Python's own stream may be in the middle of a write.
            os.write(2, b"\nSaving after the steps that are under way. Ctrl-C again stops without saving.\n")
        received.add(number)
        if uses_service:
            signal.raise_signal(signal.SIGTERM)  # The service then tells the other hosts.

    def should_stop() -> Stop | None:
        if uses_service and not _reached_sync_point():
            return None
        numbers = {number for theirs in distributed.all_gather(sorted(received)) for number in theirs}
        return KeyboardInterrupt if signal.SIGINT in numbers else Preempted if numbers or uses_service else None

    numbers = [signal.SIGINT] if uses_service else [signal.SIGINT, signal.SIGTERM]
    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in numbers if in_main_thread}
    try:
        with _polling:
            # Each host's watcher has polled a different number of times. All catch up, so that they stop together.
            for _ in range(_num_polls, max(distributed.all_gather(_num_polls))):
                if _reached_sync_point():
                    raise Preempted
            yield should_stop
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def pass_sigterm_on_to_python() -> None:
    """Makes Python's handler of SIGTERM work outside the training loop, though JAX's service has taken the signal."""

    def watch() -> None:
        with contextlib.suppress(RuntimeError):  # JAX shuts the service down when the process exits.
            while not _has_fired:
                time.sleep(0.2)
                with _polling:
                    if _reached_sync_point():
                        _thread.interrupt_main(signal.SIGTERM)
                        # That only schedules the handler. A real signal wakes the main thread if it is waiting.
                        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    if _uses_service():
        threading.Thread(target=watch, daemon=True).start()
        # A poll aborts the process once JAX has begun to shut the service down. This hook runs before JAX's own.
        atexit.register(_polling.acquire, timeout=5)
    elif jax.distributed.is_initialized():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def _uses_service() -> bool:
    return distributed.num_hosts() > 1 and jax.config.values["jax_enable_preemption_service"] and not _has_fired


def _reached_sync_point() -> bool:
    """The service needs consecutive numbers, so it gets the number of polls. One call may run many steps."""
    global _num_polls, _has_fired
    _num_polls += 1
    reached = multihost_utils.reached_preemption_sync_point(_num_polls)
    _has_fired |= reached
    return reached
