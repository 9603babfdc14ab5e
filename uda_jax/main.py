"""The command line: `python -m uda_jax.main`, also installed as `uda-jax`."""

import contextlib
import importlib
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence

from uda_jax.cli.flags import parse
from uda_jax.cli.terminal import show_log
from uda_jax.errors import InputError, Preempted, TrainingError
from uda_jax.storage.buckets import failures_as_os_errors

__all__ = ["main"]

_GOING_ON = "The same command goes on from the last checkpoint, or the last prepared shard."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit code.

    That is 0, 1 if the run failed, 2 for bad input, 75 if it was preempted, or 130 if it was interrupted.
    """
    show_log()
    with _preempted_by_sigterm():
        try:
            exit_code = _attempt(sys.argv[1:] if argv is None else argv)
        except Exception:
            if not _has_other_hosts():
                raise
            traceback.print_exc()  # This is a bug in uda-jax. The other hosts must not be kept waiting.
            exit_code = 1
        if _has_other_hosts():
            from uda_jax.runtime.cluster import leave

            leave(exit_code)
    return exit_code


def _has_other_hosts() -> bool:
    return "uda_jax.runtime.cluster" in sys.modules and sys.modules["jax"].distributed.is_initialized()


@contextlib.contextmanager
def _preempted_by_sigterm() -> Iterator[None]:
    """Turns SIGTERM into `Preempted`. The training loop has its own handler, which saves first."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise Preempted

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _attempt(argv: Sequence[str]) -> int:
    try:
        arguments, overrides = parse(argv)
        # A command's module loads JAX, which `--help` does not need.
        command = importlib.import_module(f"uda_jax.cli.{arguments.command}")
        with failures_as_os_errors():
            command.run(arguments, overrides)
    except (InputError, TrainingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        print(
            f"Error: {error}. Checkpoints and prepared data are kept: once that is fixed, run the same command.",
            file=sys.stderr,
        )
        return 1
    except (Preempted, KeyboardInterrupt) as stop:
        preempted = isinstance(stop, Preempted)
        print(*filter(None, ["Preempted." if preempted else "Interrupted.", str(stop), _GOING_ON]), file=sys.stderr)
        return 75 if preempted else 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
