"""When a checkpoint cannot be written, the run raises one error. This keeps Orbax from repeating it in tracebacks."""

import functools
import logging
import sys
import traceback
import warnings


@functools.cache
def report_failed_writes_once() -> None:
    """The other writes of a checkpoint fail some time after the first, so these filters are never removed."""
    earlier_hook = sys.unraisablehook

    def unless_abandoned(unraisable: "sys.UnraisableHookArgs") -> None:
        if not _is_abandoned(unraisable.exc_value):
            earlier_hook(unraisable)

    sys.unraisablehook = unless_abandoned
    # Orbax raises every error that it logs with a traceback.
    logging.getLogger("absl").addFilter(lambda record: not (record.exc_info and "orbax" in record.pathname))
    logging.getLogger("asyncio").addFilter(lambda record: not _is_another_failed_write(record))
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning, "orbax|asyncio")


def _is_another_failed_write(record: logging.LogRecord) -> bool:
    """Orbax raises the first error among its tasks. asyncio then logs each of the others, as never retrieved."""
    _, error, trace = record.exc_info or (None, None, None)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(trace))
    return _is_abandoned(error) or any(module.startswith("orbax.") for module in modules)


def _is_abandoned(error: BaseException | None) -> bool:
    return str(error) == "Event loop is closed"
