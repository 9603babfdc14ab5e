"""Where prepared data lies. An entry's name is a digest of all that it depends on, so entries never go stale.

Entries are always built and read on a disk. If the cache is in a bucket, or the host has a local cache, that disk holds
copies: an entry is fetched when it is needed, and stored in the cache when it is built. If the disk runs short,
entries that no run is using make way.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import filelock

from uda_jax.buckets import is_in_bucket
from uda_jax.data import eviction
from uda_jax.errors import InputError
from uda_jax.files import (
    Location,
    atomically,
    copy_folder,
    folder_size,
    is_complete,
    local_path,
    located,
    remove_abandoned,
)
from uda_jax.progress import in_words, progress_bar

# Raise it when an entry's layout or the way in which it is computed changes.
FORMAT_VERSION = 1

_DEFAULT = "~/.cache/uda_jax"
_COPIES_AT_ONCE = 8
_SPARE_BYTES = 2 * 10**9  # Room is made for this much more than is needed, for checkpoints and copies under way.
_STEPS_ON_THE_WAY = ("archives", "copies", "tfds", "unpacked")  # The kinds of entry that are not shared.
LACK_OF_SPACE = re.compile(r"The data needs .* more in |No space left on device")  # How a run's error says so.

_log = logging.getLogger(__name__)
_located = functools.cache(located)  # Each look at a bucket is a request.


def digest(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def shared_folder() -> Location:
    """The cache that runs and hosts share."""
    setting = os.environ.get("UDA_JAX_CACHE") or _DEFAULT
    return (_located if is_in_bucket(setting) else located)("UDA_JAX_CACHE", setting)


def cache_folder() -> Path:
    """Where this host builds and reads entries: the cache itself, or its own copy."""
    key, root = "UDA_JAX_CACHE", shared_folder()
    if os.environ.get("UDA_JAX_LOCAL_CACHE") or not isinstance(root, Path):
        key = "UDA_JAX_LOCAL_CACHE"
        root = local_path(key, os.environ.get(key) or _DEFAULT)
    try:
        (root / f"v{FORMAT_VERSION}").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write the cache in {root} ({error.strerror}). Set {key} to a folder that you can write to."
        ) from error
    return root


def cache_entry(kind: str, *dependencies: Any) -> Path:
    """The path of an entry on this host, which exists only once the entry is complete."""
    return entry_named(f"{kind}/{digest(dependencies)}")


def entry_name(entry: Path) -> str:
    """The same on every host."""
    return f"{entry.parent.name}/{entry.name}"


def entry_named(name: str) -> Path:
    eviction.claim(entry := cache_folder() / f"v{FORMAT_VERSION}" / name)
    return entry


def shared_entry(entry: Path) -> Location:
    return shared_folder() / f"v{FORMAT_VERSION}" / entry_name(entry)


def built(entry: Path, build: Callable[[Path], object], *, shared: bool = True) -> Path:
    """`entry`, a folder. If it is missing, `build` fills an empty one, in one process while any others wait.

    An entry that is only a step on the way to others is not `shared`: it stays on this host's disk.
    """
    if not (shared and synchronised(entry)):
        _make_once(entry, build)
        if shared:
            synchronised(entry)
    return entry


def synchronised(entry: Path) -> bool:
    """Whether the entry is prepared. If only this host or only the cache had it, both now do."""
    if (stored := shared_entry(entry)) == entry:
        return entry.exists()
    if is_complete(stored):
        try:
            _make_once(entry, functools.partial(_fetch, stored))
        except InputError:
            raise
        except (FileNotFoundError, ValueError) as error:
            raise damaged(stored) from error
    elif entry.exists():
        try:
            with atomically(stored) as scratch:
                scratch.mkdir()
                copy_folder(entry, scratch)
        except OSError:
            if not is_complete(stored):  # Or else another run stored it first.
                raise
    return entry.exists()


def synchronise(entries: Iterable[Path]) -> None:
    """The same for many entries, several at once. Afterwards, those that are prepared exist on this host."""
    entries = set(entries)
    with (
        ThreadPoolExecutor(_COPIES_AT_ONCE) as pool,
        progress_bar("Copying from the cache", len(entries), "shard", delay=2) as bar,
    ):
        for _ in pool.map(synchronised, entries):
            bar.update()


def require_space(needed: int) -> None:
    """Makes room for that many bytes if need be, or raises. The only copy of a download is never removed."""
    folder = cache_folder()
    if needed and (lacking := needed - shutil.disk_usage(folder).free) > -_SPARE_BYTES:
        # Pixels that the cache lacks must be decoded again, so they go last.
        kinds_of_spare = _is_quickly_replaced, lambda entry: entry.parent.name == "pixels"
        with contextlib.suppress(PermissionError):
            eviction.evict(folder / f"v{FORMAT_VERSION}", lacking, lacking + _SPARE_BYTES, kinds_of_spare)
    if needed > (free := shutil.disk_usage(folder).free):
        key = "UDA_JAX_CACHE" if folder == shared_folder() else "UDA_JAX_LOCAL_CACHE"
        raise InputError(
            f"The data needs {in_words(needed)} more in {folder}, where {in_words(free)} is free. "
            f"Make room, set {key} to a folder on a larger disk, or lower data.image_size."
        )


def damaged(entry: Location) -> InputError:
    return InputError(f"The cache entry {entry} is damaged. Delete it, and the next run will prepare it again.")


def _is_quickly_replaced(entry: Path) -> bool:
    stored = shared_entry(entry)
    return entry.parent.name in _STEPS_ON_THE_WAY or (stored != entry and is_complete(stored))


def _fetch(stored: Location, folder: Path) -> None:
    require_space(folder_size(stored))
    copy_folder(stored, folder)


def _make_once(entry: Path, build: Callable[[Path], object]) -> None:
    if entry.exists():
        return
    entry.parent.mkdir(exist_ok=True)
    lock = filelock.FileLock(entry.with_name(f".lock-{entry.name}"))  # The system frees it if its holder is killed.
    try:
        lock.acquire(timeout=10)
    except filelock.Timeout:
        _log.info("Waiting for another run, which is preparing the same data.")
        lock.acquire()
    try:
        if not entry.exists():
            remove_abandoned(entry.parent, entry.name)
            with atomically(entry) as scratch:
                scratch.mkdir()
                build(scratch)
    finally:
        lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)  # Whoever still waits for it will find the entry.
