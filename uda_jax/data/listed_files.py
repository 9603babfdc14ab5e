"""Finds the files that a table names. It never chooses between two files that both fit."""

import collections
import functools
import logging
import os
import posixpath
import re
from collections.abc import Iterable, Sequence

from uda_jax.data.classes import caseless
from uda_jax.data.columns import Reading
from uda_jax.data.decode import is_image_name
from uda_jax.data.folders import shared_start, split_in
from uda_jax.data.stores import ListedFiles, folder_at
from uda_jax.errors import InputError, first_few
from uda_jax.storage.buckets import SCHEME, is_in_bucket
from uda_jax.storage.files import Location

_log = logging.getLogger(__name__)


class Spellings:
    """Finds a name among some names. Its letter case may differ, and an image's extension may be left out."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names)

    def find(self, name: str) -> str | None:
        if name in self._names:
            return name
        found = self._alike.get(caseless(name), [])
        return found[0] if len(found) == 1 else None

    @functools.cached_property
    def _alike(self) -> dict[str, list[str]]:
        alike = collections.defaultdict(list)
        for name in self._names:
            for key in _with_and_without_extension(caseless(name)):
                alike[key].append(name)
        return alike


def find_files(store: ListedFiles, table: Location, listed: Sequence[str], reading: Reading) -> list[str | None]:
    """Returns the file for each of the `listed` paths, or None.

    The paths start at the domain's root, or else at the first of these that has any of them: the table's folder,
    `data.root`, and the folder above the table's. If none has, the files are searched for.
    """
    above = table.parent.parent if any("/" in path for path in listed[:100]) else None
    bases = [reading.root] if reading.root else [table.parent, reading.common_root, above]
    if reading.root and reading.key in ("data.target_test", "data.target_labelled"):
        bases.append(table.parent)
    for base in filter(None, bases):
        if any(files := _below(store, base, listed)):
            return files
    return _searched_for(table, listed, reading.root or reading.common_root or table.parent, reading.root_key)


def _below(store: ListedFiles, base: Location, listed: Sequence[str]) -> list[str | None]:
    """Each folder is listed only once, which is much quicker than asking for each file."""

    @functools.cache
    def names_in(folder: str) -> Spellings:
        if is_in_bucket(folder):
            return Spellings(store.in_bucket(folder).names())
        return Spellings(os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else [])

    @functools.cache
    def folder_of(start: str) -> str:
        if is_in_bucket(url := start if is_in_bucket(start) else os.path.join(base, os.path.expanduser(start))):
            return SCHEME + posixpath.normpath(url.removeprefix(SCHEME))
        path, found = os.path.join(os.path.realpath(base), start) if ".." in start else url, os.sep
        for name in os.path.normpath(path).split(os.sep)[1:]:
            exists = os.path.exists(os.path.join(found, name))
            found = os.path.join(found, name if exists else names_in(found).find(name) or name)
        return found

    def file_of(path: str) -> str | None:
        start, slash, name = path.rpartition("/")
        if "\0" in path or not name or (folder := folder_of(start + slash)) == f"{SCHEME}.":
            return None
        found = names_in(folder).find(name)
        file = f"{folder.removesuffix('/')}/{found or name}"
        # A name without an extension may be a folder's, and a folder may allow reading its files but not its list.
        return file if (found and (is_image_name(found) or is_in_bucket(file))) or os.path.isfile(file) else None

    return list(map(file_of, listed))


def _searched_for(table: Location, listed: Sequence[str], root: Location, key: str) -> list[str | None]:
    """Finds the files of a table that has bare names, or that was made on another machine.

    For each line it takes the file below `root` whose path has the longest ending in common with the line's path.
    Different domains often use the same file names, so the file must also be below the folder that all lines share.
    """

    @functools.cache
    def folder_parts(folder: str) -> list[str]:
        return [_plain(name) for name in folder.split("/") if name not in ("", ".")]

    def parts(path: str) -> list[str]:
        return [*folder_parts(posixpath.dirname(path)), _plain(posixpath.basename(path))]

    folders = [folder_parts(folder) for folder in set(map(posixpath.dirname, listed))]
    shared = shared_start(folders)
    # The domain's folder is the last one that all lines share, not counting `images`. If the list has only one class,
    # the last shared folder is that class's, so the folder before it is required too.
    needed = [name for name in shared if name != "images"][-2 if len(shared) == max(map(len, folders)) else -1 :]
    candidates = collections.defaultdict(list)
    for file in (os.path.join(root, name) for name in folder_at(root).names() if is_image_name(name)):
        if set(needed) <= set(names := parts(file)):
            for name in _with_and_without_extension(names[-1]):
                candidates[*names[-2:-1], name].append(file)
                candidates[name,].append(file)

    def best(path: str) -> str | None:
        names, by_length = parts(path), collections.defaultdict(list)
        for file in candidates.get(tuple(names[-2:]), []):
            by_length[len(shared_start([names[-2::-1], parts(file)[-2::-1]]))].append(file)
        if len(found := by_length[max(by_length, default=0)]) > 1:
            raise InputError(
                f"{table}: {path} could be {first_few(found, ' or ', limit=4)}. Set {key} to the folder that holds "
                "this table's images."
            )
        return found[0] if found else None

    files = list(map(best, listed))
    if example := next(((path, file) for path, file in zip(listed, files, strict=True) if file), None):
        own, theirs = split_in(table.name), split_in(os.path.relpath(os.path.dirname(example[1]), root).split("/")[0])
        if own and theirs and own != theirs and "/" not in example[0]:
            raise InputError(
                f"{table}: {example[0]} was found only as {example[1]}, which seems to be of another split. "
                f"Set {key} to the folder that holds this table's images."
            )
        _log.warning("%s: its files are not where it says, so %s is taken to be %s, and so on.", table, *example)
    return files


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", caseless(name))


def _with_and_without_extension(name: str) -> list[str]:
    return [name, name.rpartition(".")[0]] if is_image_name(name) else [name]
