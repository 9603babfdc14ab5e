"""Progress bars, and sizes in a form that people can read."""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

_SILENT_SECONDS = 8

_are_shown = contextvars.ContextVar("are_shown", default=True)


@contextlib.contextmanager
def bars_shown(shown: bool) -> Iterator[None]:
    token = _are_shown.set(shown)
    try:
        yield
    finally:
        _are_shown.reset(token)


def progress_bar(description: str, total: int, unit: str, **options: Any) -> tqdm:
    """Returns a progress bar that shows the time left. Outside a terminal, it is redrawn only every 30 seconds."""
    bar = tqdm(
        desc=description,
        total=total,
        unit=unit,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}, {remaining} left, {rate_fmt}{postfix}]",
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=30,
        miniters=1,
        dynamic_ncols=True,
        **options if _are_shown.get() else options | {"disable": True},
    )
    if options.get("delay") and not bar.disable:  # It is first drawn after its delay, and not only after 30 seconds.
        bar.last_print_t -= bar.mininterval
    return bar


@contextlib.contextmanager
def elapsed_shown(description: str) -> Iterator[None]:
    """For work that cannot count its steps. If that takes long, a line shows that it is still going on."""
    began, done = time.monotonic(), threading.Event()

    def show() -> None:
        pause = _SILENT_SECONDS
        while not done.wait(pause):
            tqdm.write(f"{description} [{tqdm.format_interval(time.monotonic() - began)} so far]", file=sys.stderr)
            pause = 30

    thread = threading.Thread(target=show if _are_shown.get() else None, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def in_words(size: int) -> str:
    """Formats a number of bytes, for example as `3.9 GB`."""
    scale, unit = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if size >= pair[0] or pair[1] == "kB")
    return f"{size / scale:.1f} {unit}"


def duration_in_words(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(10, round(seconds, -1)):.0f} seconds"
