"""Telling the user how much work there is, and how far it has come."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(description: str, total: int, unit: str, **options: Any) -> tqdm:
    """A bar with the time left, which redraws seldom when it is written to a log file."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}, {remaining} left, {rate_fmt}{postfix}]",
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=30,
        miniters=1,
        dynamic_ncols=True,
        **options,
    )


def in_words(size: int) -> str:
    """A number of bytes, such as `3.9 GB`."""
    scale, unit = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if size >= pair[0] or pair[1] == "kB")
    return f"{size / scale:.1f} {unit}"
