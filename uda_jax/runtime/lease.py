"""Allows one run at a time in a workdir. Orbax has no lock, and two runs would delete each other's checkpoints.

The run that holds the workdir keeps rewriting a small file, its lease. If the lease stops changing, that run is dead.
This works in a bucket, and needs no clocks that agree. On a disk there is also a file lock, which the system frees when
the process ends, so that a restart need not wait.
"""

import contextlib
import itertools
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from uda_jax.errors import InputError, TrainingError
from uda_jax.storage.buckets import failures_as_os_errors
from uda_jax.storage.files import Location, atomically, remove_abandoned

RENEWAL_SECONDS = 5.0
EXPIRY_SECONDS = 40.0

_log = logging.getLogger(__name__)


class _Lease:
    """The file has one line that names the owner, and one that changes with each renewal."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._path = folder, folder / ".lease"
        self._owner = f"process {os.getpid()} on {socket.gethostname()}, {uuid.uuid4().hex[:8]}"
        self._renewals = itertools.count()

    def await_expiry(self, *, locked: bool) -> None:
        """`locked` says that a file lock is held, perhaps by a run that is about to write its lease."""
        if not ((first := self._read()) or locked):
            return
        _log.info("Waiting up to %.0f seconds to see whether the workdir's last run is alive.", EXPIRY_SECONDS)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 5)
            if (latest := self._read()) == first:
                continue
            if latest:
                raise InputError(
                    f"Another run is using {self._folder} ({latest[0].rpartition(',')[0]}). "
                    "Stop it, or choose another --workdir."
                )
            return

    def write(self) -> None:
        with atomically(self._path) as scratch:
            scratch.write_text(f"{self._owner}\n{next(self._renewals)}\n")

    def check(self) -> None:
        if self._is_lost():
            raise TrainingError(f"Another run has taken over {self._folder}, so this one stops without writing there.")

    def keep(self, released: threading.Event) -> None:
        while not released.wait(RENEWAL_SECONDS):
            with (
                contextlib.suppress(OSError),
                failures_as_os_errors(),
            ):  # The run's own writes report a lasting failure.
                if self._is_lost():
                    return
                self.write()

    def remove(self) -> None:
        if not self._is_lost():
            self._path.unlink(missing_ok=True)
            (self._folder / ".lock").unlink(missing_ok=True)

    def _is_lost(self) -> bool:
        return self._read()[:1] not in ([], [self._owner])

    def _read(self) -> list[str]:
        try:
            return self._path.read_text().splitlines()
        except FileNotFoundError:
            return []


@contextlib.contextmanager
def locked(folder: Location) -> Iterator[Callable[[], None]]:
    """Yields a function to call before each write. It raises if this run paused for so long that another took over."""
    lease, released = _Lease(folder), threading.Event()
    with contextlib.ExitStack() as stack:
        try:
            if isinstance(folder, Path):
                stack.enter_context(_created(folder))
                stack.enter_context(_file_lock(folder / ".lock", lease))
                remove_abandoned(folder)
            else:
                lease.await_expiry(locked=False)
            lease.write()
        except OSError as error:
            cause = error.strerror or error
            raise InputError(f"Cannot write to {folder} ({cause}). Fix that, or choose another --workdir.") from error
        keeper = threading.Thread(target=lease.keep, args=(released,), daemon=True)
        keeper.start()
        try:
            yield lease.check
        finally:
            released.set()
            keeper.join()
            with contextlib.suppress(OSError), failures_as_os_errors():  # The lease will then expire by itself.
                lease.remove()


@contextlib.contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Creates the folder, and removes it again if it stays empty, as it does when a run is refused."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in new:
                path.rmdir()


def _file_lock(path: Path, lease: _Lease) -> contextlib.AbstractContextManager:
    try:
        return filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        lease.await_expiry(locked=True)
    path.unlink(missing_ok=True)  # A network file system can keep the lock of a machine that is gone.
    return filelock.FileLock(path).acquire(blocking=False)
