"""A user's files in a bucket. Images are read where they lie; archives and datasets' own formats need a disk."""

import functools
from collections.abc import Callable
from pathlib import Path

from etils import epath

from uda_jax.buckets import copy_file, object_stamp, objects_below
from uda_jax.data.cache import built, cache_entry, require_space
from uda_jax.files import Location
from uda_jax.progress import progress_bar


def file_on_disk(path: Location) -> Path:
    """`path` itself, or a copy under the same name."""
    if isinstance(path, Path):
        return path
    return _copied(path.parent, {path.name: (path.stat().length, object_stamp(path))}) / path.name


def folder_on_disk(folder: Location, wanted: Callable[[str], bool] = lambda name: True) -> Path:
    """`folder` itself, or a copy of the files in it whose relative paths are `wanted`."""
    if isinstance(folder, Path):
        return folder
    objects = objects_below(folder).items()
    # An object's name may be anything, and must not lead out of the copy.
    return _copied(folder, {name: it for name, it in objects if wanted(name) and not {"", ".."} & {*name.split("/")}})


def _copied(folder: epath.Path, objects: dict[str, tuple[int, str]]) -> Path:
    return built(cache_entry("copies", str(folder), objects), functools.partial(_copy, folder, objects), shared=False)


def _copy(folder: epath.Path, objects: dict[str, tuple[int, str]], destination: Path) -> None:
    total = sum(size for size, _ in objects.values())
    require_space(total)
    with progress_bar(f"Copying from {folder}", total // 1000, "kB", delay=2) as bar:
        for name, (size, _) in objects.items():
            copy_file(folder / name, destination / name)
            bar.update(size // 1000)
