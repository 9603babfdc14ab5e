"""Paths that users give, and writes that either complete or leave nothing behind."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from uda_jax._errors import InputError


def local_path(key: str, value: str | os.PathLike[str]) -> Path:
    """The absolute path for a setting. Shells leave the `~` in `--flag=~/x` as it is, so it is expanded here."""
    if "://" in os.fspath(value):
        raise InputError(f"{key} is {value}, but only local paths are supported. Give a path on a disk.")
    return Path(os.path.abspath(os.path.expanduser(value)))


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path at which to create a file or folder, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=path.parent, prefix=".incomplete-"))
    try:
        yield scratch / path.name
        try:
            os.replace(scratch / path.name, path)
        except OSError:
            # A folder cannot replace another. That one is a cache entry which a second run finished first.
            if not ((scratch / path.name).is_dir() and path.is_dir()):
                raise
    finally:
        shutil.rmtree(scratch)
