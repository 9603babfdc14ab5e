"""Paths that users give, on a disk or in a bucket, and writes that either complete or leave nothing behind."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from etils import epath

from uda_jax import buckets
from uda_jax.errors import InputError

Location: TypeAlias = Path | epath.Path  # The second only in a bucket.

_INCOMPLETE = ".incomplete-"


def located(key: str, value: str | os.PathLike[str]) -> Location:
    """The absolute path for a setting, which may be in a bucket."""
    if buckets.is_in_bucket(value):
        return buckets.bucket_path(key, os.fspath(value))
    if "://" in os.fspath(value):
        raise InputError(f"{key} is {value}. Give a path on a disk, or one that starts with {buckets.SCHEME}.")
    return local_path(key, value)


def local_path(key: str, value: str | os.PathLike[str]) -> Path:
    """The absolute path for a setting. Shells leave the `~` in `--flag=~/x` as it is, so it is expanded here."""
    if "://" in os.fspath(value):
        raise InputError(f"{key} is {value}. Give a path on a disk.")
    return Path(os.path.abspath(os.path.expanduser(value)))


def output_file(key: str, value: str | os.PathLike[str], ending: str) -> Location:
    """A file to write. Its ending keeps a slip from replacing a file of another kind."""
    path = located(key, value)
    if path.is_dir() or path.suffix.lower() != ending:
        raise InputError(f"{key} is {path}. Give the name of a file that ends in {ending}.")
    output_folder(key, path.parent)
    return path


def output_folder(key: str, value: str | os.PathLike[str]) -> Location:
    """A folder to write in, which need not exist yet."""
    path = located(key, value)
    if isinstance(path, Path):
        existing = next(each for each in (path, *path.parents) if os.path.exists(each))
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise InputError(f"{key}: {existing} is not a folder that can be written to. Choose another place.")
    return path


@contextlib.contextmanager
def atomically(path: Location) -> Iterator[Path]:
    """Yields a path on a disk at which to create a file or a folder, which becomes `path` if the block succeeds."""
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
            with file.open("rb") as opened:  # Or a machine that loses power could keep the name without the content.
                os.fsync(opened.fileno())
        os.replace(scratch / path.name, path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def on_disk(path: Location) -> Iterator[Path]:
    """The file itself, or a copy of one in a bucket."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="uda-jax-") as temporary:
        buckets.copy_file(path, Path(temporary, path.name))
        yield Path(temporary, path.name)


def remove_abandoned(folder: Path, name: str = "*") -> None:
    """Removes what `atomically` left in `folder` when its process was killed. The caller holds a lock."""
    for abandoned in folder.glob(f"{_INCOMPLETE}{name}-*"):
        shutil.rmtree(abandoned)


def is_complete(folder: Location) -> bool:
    """Whether `atomically` has made this folder."""
    return folder.is_dir() if isinstance(folder, Path) else buckets.is_uploaded(folder)


def copy_folder(source: Location, destination: Path) -> None:
    """Copies a folder that `atomically` made to this machine's disk."""
    if isinstance(source, Path):
        shutil.copytree(source, destination, dirs_exist_ok=True)
    else:
        buckets.download_folder(source, destination)


def folder_size(folder: Location) -> int:
    """In bytes."""
    if isinstance(folder, Path):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return sum(size for size, _ in buckets.objects_below(folder).values())


def remove_folder(folder: Location) -> None:
    """Removes a folder that `atomically` made. If that is cut short, what is left does not count as complete."""
    if isinstance(folder, Path):
        shutil.rmtree(folder.rename(folder.with_name(f"{_INCOMPLETE}{folder.name}-{uuid.uuid4().hex}")))
    else:
        buckets.remove_uploaded(folder)


def children(folder: Location) -> list[Location]:
    """What lies in `folder`, if it exists, by name."""
    try:
        names = {child.name for child in folder.iterdir() if child != folder}  # A console's folder lists itself.
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [folder / name for name in sorted(names)]
