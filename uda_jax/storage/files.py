"""Paths that users give, on a disk or in a bucket, and writes that either complete or leave nothing behind."""

import contextlib
import glob
import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from etils import epath

from uda_jax.errors import InputError
from uda_jax.storage import buckets

Location: TypeAlias = Path | epath.Path  # `epath.Path` is used only for paths in a bucket.

_INCOMPLETE = ".incomplete-"


def located(key: str, value: str | os.PathLike[str]) -> Location:
    """Returns the absolute path for the setting `key`, on a disk or in a bucket."""
    if buckets.is_in_bucket(value):
        return buckets.bucket_path(key, os.fspath(value))
    if "://" in os.fspath(value):
        raise InputError(f"{key} is {value}. Give a path on a disk, or one that starts with {buckets.SCHEME}.")
    return local_path(key, value)


def local_path(key: str, value: str | os.PathLike[str]) -> Path:
    """Returns the absolute path on a disk for the setting `key`. It expands `~`, which shells leave in `--flag=~/x`."""
    if "://" in os.fspath(value):
        raise InputError(f"{key} is {value}. Give a path on a disk.")
    return Path(os.path.abspath(os.path.expanduser(value)))


def output_file(key: str, value: str | os.PathLike[str], ending: str) -> Location:
    """Checks and returns the path of a file to write. Requiring `ending` stops a typo from replacing other files."""
    path = located(key, value)
    if path.is_dir() or path.suffix.lower() != ending:
        raise InputError(f"{key} is {path}. Give the name of a file that ends in {ending}.")
    output_folder(key, path.parent)
    return path


def output_folder(key: str, value: str | os.PathLike[str]) -> Location:
    """Checks and returns the path of a folder to write in. The folder does not have to exist yet."""
    path = located(key, value)
    if isinstance(path, Path):
        existing = next(each for each in (path, *path.parents) if os.path.exists(each))
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise InputError(f"{key}: {existing} is not a folder that can be written to. Choose another place.")
    return path


@contextlib.contextmanager
def atomically(path: Location) -> Iterator[Path]:
    """Yields a temporary path on a disk. Create a file or folder there: it becomes `path` if the block succeeds."""
    if not isinstance(path, Path):
        with tempfile.TemporaryDirectory(prefix="uda-jax-") as temporary:
            yield (made := Path(temporary, path.name))
            (buckets.upload_folder if made.is_dir() else buckets.copy_file)(made, path)
        return
    scratch = path.with_name(f"{_INCOMPLETE}{path.name}-{uuid.uuid4().hex}")
    scratch.mkdir(parents=True)
    try:
        yield scratch / path.name
        for file in filter(Path.is_file, scratch.rglob("*")):
            # Without fsync, a power failure could leave the file with its final name but without its content.
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        os.replace(scratch / path.name, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_file(path: Location, content: bytes) -> None:
    with atomically(path) as scratch:
        scratch.write_bytes(content)


@contextlib.contextmanager
def on_disk(path: Location) -> Iterator[Path]:
    """Yields a path on a disk from which to read the file. A file in a bucket is copied to a temporary folder."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="uda-jax-") as temporary:
        buckets.copy_file(path, Path(temporary, path.name))
        yield Path(temporary, path.name)


def remove_abandoned(folder: Path, name: str = "") -> None:
    """Removes what `atomically` left in `folder` when its process was killed. Nothing may be writing there now."""
    for abandoned in folder.glob(f"{_INCOMPLETE}{glob.escape(name) or '*'}-*"):
        shutil.rmtree(abandoned, ignore_errors=True)


def is_complete(folder: Location) -> bool:
    """Returns whether `atomically` has finished writing this folder."""
    return folder.is_dir() if isinstance(folder, Path) else buckets.is_uploaded(folder)


def copy_folder(source: Location, destination: Path) -> None:
    """Copies a folder that `atomically` made to this machine's disk."""
    if isinstance(source, Path):
        shutil.copytree(source, destination, dirs_exist_ok=True)
    else:
        buckets.download_folder(source, destination)


def folder_size(folder: Location) -> int:
    """Returns the total size of the files in `folder`, in bytes."""
    if isinstance(folder, Path):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return sum(size for size, _ in buckets.objects_below(folder).values())


def remove_folder(folder: Location) -> None:
    """Removes a folder that `atomically` made. If this is interrupted, the remains do not count as complete."""
    if isinstance(folder, Path):
        shutil.rmtree(folder.rename(folder.with_name(f"{_INCOMPLETE}{folder.name}-{uuid.uuid4().hex}")))
    else:
        buckets.remove_uploaded(folder)


def children(folder: Location) -> list[Location]:
    """Returns the files and folders in `folder`, sorted by name, or an empty list if it does not exist."""
    try:
        # A folder that was created in the Cloud Console appears in its own listing, so it is filtered out.
        names = {child.name for child in folder.iterdir() if child != folder}
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [folder / name for name in sorted(names)]


def checksum(path: Location) -> str | None:
    """The SHA-256 of a file, or None if there is no such file."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        found = hashlib.sha256()
        while block := file.read(2**24):
            found.update(block)
    return found.hexdigest()
