"""Progress bars, and sizes in a form that people can read."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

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
    return tqdm(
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


def in_words(size: int) -> str:
    """Formats a number of bytes, for example as `3.9 GB`."""
    scale, unit = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if size >= pair[0] or pair[1] == "kB")
    return f"{size / scale:.1f} {unit}"
