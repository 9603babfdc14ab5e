"""The cache of prepared data. An entry's name is a hash of everything that it depends on, so it is never out of date.

Entries are always built and read on a local disk. If the shared cache is in a bucket, or the host has its own local
cache, the disk holds copies. An entry is then downloaded when it is needed, and uploaded when it has been built. If the
disk runs short of space, entries that no run is using are removed.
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

import filelock

from uda_jax.data import eviction
from uda_jax.errors import InputError
from uda_jax.progress import in_words, progress_bar
from uda_jax.storage.buckets import is_in_bucket
from uda_jax.storage.files import (
    Location,
    atomically,
    copy_folder,
    folder_size,
    is_complete,
    local_path,
    located,
    remove_abandoned,
)

# Increase this whenever the layout of an entry changes, or the way in which it is computed.
FORMAT_VERSION = 1

_DEFAULT = "~/.cache/uda_jax"
_COPIES_AT_ONCE = 8
_SPARE_BYTES = 2 * 10**9  # Extra space to free, for checkpoints and for files that are still being copied.
_INTERMEDIATE_KINDS = ("archives", "copies", "tfds", "unpacked")  # These are only copies of files.
# Matches the error message of a run that ran out of disk space.
LACK_OF_SPACE = re.compile(r"The data needs .* more in |No space left on device")

_log = logging.getLogger(__name__)
_located = functools.cache(located)  # `located` makes a network request each time it is given a bucket.


def digest(value: object) -> str:
    """A short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def shared_folder() -> Location:
    """The cache that runs and hosts share."""
    setting = os.environ.get("UDA_JAX_CACHE") or _DEFAULT
    return (_located if is_in_bucket(setting) else located)("UDA_JAX_CACHE", setting)


def cache_folder() -> Path:
    """The folder in which this host builds and reads entries. It is either the shared cache or a local copy of it."""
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


def cache_entry(kind: str, *dependencies: object) -> Path:
    """The path of an entry on this host. The path exists only once the entry is complete."""
    return entry_named(f"{kind}/{digest(dependencies)}")


def entry_name(entry: Path) -> str:
    """A name for the entry that is the same on every host."""
    return f"{entry.parent.name}/{entry.name}"


def entry_named(name: str) -> Path:
    eviction.claim(entry := cache_folder() / f"v{FORMAT_VERSION}" / name)
    return entry


def shared_entry(entry: Path) -> Location:
    return shared_folder() / f"v{FORMAT_VERSION}" / entry_name(entry)


def built(entry: Path, build: Callable[[Path], object], *, shared: bool = True) -> Path:
    """Returns the folder `entry`, after building it if it is missing.

    `build` receives an empty folder to fill. Only one process builds an entry, while any others wait for it. Pass
    `shared=False` for an intermediate entry, which then stays on this host's disk.
    """
    if not (shared and synchronised(entry)):
        _make_once(entry, build)
        if shared:
            synchronised(entry)
    return entry


def synchronised(entry: Path) -> bool:
    """Copies the entry between this host and the shared cache if only one of them has it. Returns whether it exists."""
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
            if not is_complete(stored):  # If it is complete, another run stored it first, which is fine.
                raise
    return entry.exists()


def synchronise(entries: Iterable[Path]) -> None:
    """Calls `synchronised` for many entries in parallel. Afterwards, every prepared entry exists on this host."""
    entries = set(entries)
    with (
        ThreadPoolExecutor(_COPIES_AT_ONCE) as pool,
        progress_bar("Copying from the cache", len(entries), "shard", delay=2) as bar,
    ):
        for _ in pool.map(synchronised, entries):
            bar.update()


def require_space(needed: int) -> None:
    """Makes sure that `needed` bytes are free, by removing unused entries if necessary, or raises `InputError`.

    The only copy of a download is never removed.
    """
    folder = cache_folder()
    if needed and (lacking := needed - shutil.disk_usage(folder).free) > -_SPARE_BYTES:
        # Pixels that exist nowhere else would have to be decoded again, so they are removed last.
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
    return entry.parent.name in _INTERMEDIATE_KINDS or (stored != entry and is_complete(stored))


def _fetch(stored: Location, folder: Path) -> None:
    require_space(folder_size(stored))
    copy_folder(stored, folder)


def _make_once(entry: Path, build: Callable[[Path], object]) -> None:
    if entry.exists():
        return
    entry.parent.mkdir(exist_ok=True)
    lock = filelock.FileLock(entry.with_name(f".lock-{entry.name}"))  # Released even if this process is killed.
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
    Path(lock.lock_file).unlink(missing_ok=True)  # A process that is still waiting will find the finished entry.
