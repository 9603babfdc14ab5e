"""Reads and writes Google Cloud Storage. Writing an object is atomic, but there are no folders, renames or locks."""

import contextlib
import json
import math
import os
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fsspec
from etils import epath
from etils.epath.backend import fsspec_backend

from uda_jax.errors import InputError

SCHEME = "gs://"
REQUESTS_AT_ONCE = 16
# This file lists a folder's files and is written after them, so a folder without it is incomplete. Orbax looks for the
# same name.
_COMMIT_FILE = "commit_success.txt"
_BLOCK_BYTES = 2**24
_CLIENTS = ("gcsfs.", "aiohttp.", "google.auth.", "google.api_core.")
_REMEDY = "Check the network and the name, and that this machine's account may use the bucket."
SECONDS_BETWEEN_WRITES = 1.0  # Cloud Storage refuses more frequent writes to one name.

# Without this setting, gcsfs first asks over gRPC what kind each bucket is. That needs a permission which the role
# objectAdmin does not have.
os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")

_last_writes: dict[str, float] = {}
_last_writes_lock = threading.Lock()


def is_in_bucket(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith(SCHEME)


def bucket_path(key: str, url: str) -> epath.Path:
    """Returns the path for `url`, after checking that its bucket can be reached. Errors name the setting `key`."""
    # Other machines write to the bucket too, so a cached listing could be out of date.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    bucket, _, prefix = url.removeprefix(SCHEME).partition("/")
    try:
        if not bucket:
            raise FileNotFoundError(url)
        with failures_as_os_errors():
            # The check lists objects, because roles such as objectAdmin are not allowed to ask whether a bucket exists.
            fsspec.filesystem("gcs").call("GET", "b/{}/o", bucket, prefix=prefix, maxResults=1)
            # epath keeps its first client, which the user's own code may have made before that setting.
            listings = fsspec_backend.fs(url).dircache
            listings.use_listings_cache = False
            listings.clear()
    except FileNotFoundError:
        raise InputError(f"{key}: found no bucket {SCHEME}{bucket}. {_REMEDY}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: cannot reach {SCHEME}{bucket} ({error}). {_REMEDY}") from error
    return epath.Path(url)


@contextlib.contextmanager
def failures_as_os_errors() -> Iterator[None]:
    """Turns the errors of the Cloud Storage clients into `OSError`, so that they are handled like disk errors."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(_CLIENTS):
            raise
        raise OSError(f"Cloud Storage failed: {error or type(error).__name__}") from error


def objects_below(folder: epath.Path) -> dict[str, tuple[int, str]]:
    """Lists all objects under `folder`, at any depth, and returns each one's size and stamp by its relative name."""
    prefix = f"{str(folder).removeprefix(SCHEME)}/"
    found = fsspec.filesystem("gcs").find(prefix, detail=True)
    return {
        name.removeprefix(prefix): (int(details["size"]), _stamp(details))
        for name, details in found.items()
        if name.startswith(prefix) and details["type"] == "file" and not name.endswith("/")
    }


def object_stamp(path: epath.Path) -> str:
    """Returns the object's stamp: a string of its size, generation and checksum, which changes on every write."""
    return _stamp(fsspec.filesystem("gcs").info(str(path)))


def _stamp(details: dict[str, Any]) -> str:
    return f"{details['size']} {details['generation']} {details.get('crc32c')}"


def copy_file(source: Path | epath.Path, destination: Path | epath.Path) -> None:
    # An upload does not use a stream, because closing one would commit a partial file, even after an error or Ctrl-C.
    if is_in_bucket(destination):
        with _paced(str(destination)):
            fsspec.filesystem("gcs").put_file(str(source), str(destination))
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reading, destination.open("wb") as writing:
        shutil.copyfileobj(reading, writing, _BLOCK_BYTES)


@contextlib.contextmanager
def _paced(name: str) -> Iterator[None]:
    """Waits before a write if this process wrote the same object less than `SECONDS_BETWEEN_WRITES` ago."""
    time.sleep(max(0.0, _last_writes.get(name, -math.inf) + SECONDS_BETWEEN_WRITES - time.monotonic()))
    yield
    with _last_writes_lock:
        now = time.monotonic()
        for old in [other for other, then in _last_writes.items() if now - then > SECONDS_BETWEEN_WRITES]:
            del _last_writes[old]
        _last_writes[name] = now


def upload_folder(folder: Path, destination: epath.Path) -> None:
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    names = [name for name in names if name != _COMMIT_FILE]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        list(pool.map(lambda name: copy_file(folder / name, destination / name), names))
    (destination / _COMMIT_FILE).write_text(json.dumps(names))


def is_uploaded(folder: epath.Path) -> bool:
    return (folder / _COMMIT_FILE).exists()


def download_folder(source: epath.Path, folder: Path) -> None:
    names = json.loads((source / _COMMIT_FILE).read_bytes())
    if any(name.startswith("/") or ".." in name.split("/") for name in names):
        raise ValueError(f"{source / _COMMIT_FILE} names a file outside its folder")
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        list(pool.map(lambda name: copy_file(source / name, folder / name), names))


def remove_uploaded(folder: epath.Path) -> None:
    (folder / _COMMIT_FILE).unlink(missing_ok=True)
    for name in objects_below(folder):
        (folder / name).unlink(missing_ok=True)
