"""Frees space on a host's disk by removing the least recently used cache entries.

A process claims each entry that it may use, by writing the entry's name in a file and holding a lock. Claimed entries
are never removed. The operating system releases the lock when the process ends, so a killed run's claims end with it.
"""

import atexit
import contextlib
import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import filelock

from uda_jax.progress import in_words
from uda_jax.storage.files import folder_size, remove_folder

_CLAIMS = ".claims"

_log = logging.getLogger(__name__)
_mutex = threading.RLock()
_claimed: set[Path] = set()
_claim_locks: dict[Path, filelock.BaseFileLock] = {}  # One for each cache that this process uses.
_runs_under_way: list[object] = []


def claim(entry: Path) -> None:
    """Keeps `entry`, which need not exist yet, from being removed, and marks it as just used."""
    root = entry.parent.parent
    with _mutex, contextlib.suppress(OSError):  # Nothing can be removed from a cache that cannot be written.
        if entry in _claimed:
            return
        with _exclusively(root):
            if root not in _claim_locks:
                lock = filelock.FileLock(root / _CLAIMS / f"{uuid.uuid4().hex}.lock", thread_local=False)
                lock.acquire()
                _claim_locks[root] = lock
            with Path(_claim_locks[root].lock_file).with_suffix(".txt").open("a") as claims:
                print(entry.relative_to(root).as_posix(), file=claims)
            _claimed.add(entry)
            os.utime(entry)


@contextlib.contextmanager
def claims_released_afterwards() -> Iterator[None]:
    """Releases this process's claims when its last run ends.

    Without this, a program that trains on one task after another would keep the data of all of them on the disk.
    """
    with _mutex:
        _runs_under_way.append(None)
    try:
        yield
    finally:
        with _mutex:
            _runs_under_way.pop()
            if not _runs_under_way:
                _release_claims()


def evict(root: Path, needed: int, wanted: int, kinds_of_spare: Sequence[Callable[[Path], bool]]) -> None:
    """Removes unclaimed entries until `wanted` bytes are freed. If not even `needed` can be freed, removes nothing.

    Each function in `kinds_of_spare` says whether an entry may be removed. The entries that the first function accepts
    are removed first, then those that the second accepts, and so on.
    """
    with _mutex, _exclusively(root):
        claimed = _claims_of_live_processes(root)
        entries = [path for path in root.glob("[!.]*/[!.]*") if path.is_dir() and path not in claimed]
        entries.sort(key=os.path.getmtime)
        chosen: dict[Path, int] = {}
        for entry in (entry for is_spare in kinds_of_spare for entry in entries if is_spare(entry)):
            chosen[entry] = folder_size(entry)
            if sum(chosen.values()) >= wanted:
                break
        if chosen and (freed := sum(chosen.values())) >= needed:
            _log.info("Making room: removing %s of data that no run is using from %s.", in_words(freed), root.parent)
            for entry in chosen:
                remove_folder(entry)


def _exclusively(root: Path) -> filelock.BaseFileLock:
    (root / _CLAIMS).mkdir(exist_ok=True)
    return filelock.FileLock(root / _CLAIMS / "lock")


def _claims_of_live_processes(root: Path) -> set[Path]:
    claimed = {entry for entry in _claimed if entry.parent.parent == root}
    own = _claim_locks[root].lock_file if root in _claim_locks else None
    for claims in (root / _CLAIMS).glob("*.txt"):
        lock = filelock.FileLock(claims.with_suffix(".lock"))
        if lock.lock_file == own:
            continue
        try:
            lock.acquire(blocking=False)
        except OSError:  # A running process holds the lock, or it belongs to another user.
            with contextlib.suppress(FileNotFoundError):
                claimed |= {root / name for name in claims.read_text().split()}
        else:
            _remove_claims(lock)
    return claimed


@atexit.register
def _release_claims() -> None:
    _claimed.clear()
    while _claim_locks:
        _remove_claims(_claim_locks.popitem()[1])


def _remove_claims(lock: filelock.BaseFileLock) -> None:
    lock.release()
    with contextlib.suppress(OSError):
        for suffix in (".txt", ".lock"):
            Path(lock.lock_file).with_suffix(suffix).unlink(missing_ok=True)
