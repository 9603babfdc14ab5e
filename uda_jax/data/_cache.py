"""Where prepared data lies. An entry's name is a digest of all that it depends on, so entries never go stale."""

import hashlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from uda_jax._errors import InputError
from uda_jax._files import local_path
from uda_jax._progress import in_words

# Raise it when an entry's layout or the way in which it is computed changes.
FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


def digest(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    root = local_path("UDA_JAX_CACHE", os.environ.get("UDA_JAX_CACHE") or "~/.cache/uda_jax")
    try:
        (root / f"v{FORMAT_VERSION}").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {root} ({error.strerror}). Set UDA_JAX_CACHE to a folder that you can write to."
        ) from error
    return root


def cache_entry(kind: str, *dependencies: Any) -> Path:
    """The path of an entry, which exists only once the entry is complete."""
    return cache_folder() / f"v{FORMAT_VERSION}" / kind / digest(dependencies)


def built(entry: Path, build: Callable[[Path], object]) -> Path:
    """`entry`, a folder. If it is missing, `build` fills an empty one, in one process while any others wait."""
    if entry.exists():
        return entry
    entry.parent.mkdir(exist_ok=True)
    lock = filelock.FileLock(entry.with_name(f".lock-{entry.name}"))  # The system frees it if its holder is killed.
    try:
        lock.acquire(timeout=10)
    except filelock.Timeout:
        _log.info("Waiting for another run, which is preparing the same data.")
        lock.acquire()
    try:
        if not entry.exists():
            _build(entry, build)
    finally:
        lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)  # Whoever still waits for it will find the entry.
    return entry


def require_space(needed: int) -> None:
    folder = cache_folder()
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"The data needs {in_words(needed)} more in {folder}, where {in_words(free)} is free. "
            "Make room, set UDA_JAX_CACHE to a folder on a larger disk, or lower data.image_size."
        )


def damaged(entry: Path) -> InputError:
    return InputError(f"The cache entry {entry} is damaged. Delete it, and the next run will prepare it again.")


def _build(entry: Path, build: Callable[[Path], object]) -> None:
    for abandoned in entry.parent.glob(f".incomplete-{entry.name}-*"):
        shutil.rmtree(abandoned)
    scratch = entry.with_name(f".incomplete-{entry.name}-{uuid.uuid4().hex}")
    scratch.mkdir()
    try:
        build(scratch)
        for path in filter(Path.is_file, scratch.rglob("*")):
            with path.open("rb") as file:  # Or a machine that loses power could keep the name without the content.
                os.fsync(file.fileno())
        scratch.rename(entry)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
