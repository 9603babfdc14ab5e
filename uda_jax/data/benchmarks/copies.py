"""Finds a benchmark's domains and lists in the user's copy, which may be folders, archives or a folder above them."""

import functools
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from uda_jax.data.stores import ARCHIVE_ENDING, Archive, Store, folder_at, is_litter
from uda_jax.errors import InputError, first_few
from uda_jax.storage.files import Location, children, located

_LEVELS = 3  # How many folders deep a domain may be, below the root or inside an archive.


def plain_name(name: str) -> str:
    """A form of `name` in which `Real World`, `Real_World`, `RealWorld` and `real_world.zip` are all equal."""
    return re.sub(r"[\s_-]", "", ARCHIVE_ENDING.sub("", name).lower())


class MissingCopyError(InputError):
    """The user has no copy of the data in the place that was searched. A tfds builder then downloads it if it can."""


class Copy:
    """The user's copy of a benchmark, somewhere in or below `root`.

    `titles` is a regular expression for the `plain_name` of the benchmark's own folder or archive. With `named_only`,
    the search enters no other folder or archive that is directly in `root`. `remedy` ends the error messages.
    """

    def __init__(
        self, root: str, titles: str, domains: Collection[str], remedy: str, *, named_only: bool = False
    ) -> None:
        if not root:
            raise InputError(f"data.root is not set. {remedy}")
        self.root, self._titles, self._remedy = located("data.root", root), titles, remedy
        if not (self.root.is_dir() or _is_archive(self.root)):
            raise MissingCopyError(f"data.root: there is no folder or archive {self.root}. {remedy}")
        self._domains = set(map(plain_name, domains))
        self._named_only = named_only
        self._open = functools.cache(Archive)

    def domain(self, name: str) -> Store:
        for level in self._levels():
            named = {_real(path): path for path in level if plain_name(path.name) == plain_name(name)}.values()
            # Prefer an unpacked folder, then an archive of this domain, and then an archive of all the domains.
            found: list[Store] = [folder_at(path) for path in named if path.is_dir()]
            for archives in (filter(_is_archive, named), self._whole_archives(level)):
                found = found or [store for path in archives for store in self._domain_in(path, name)]
            if len(found) > 1:
                places = first_few([store.location for store in found])
                raise InputError(f"data.root: there are several copies of {name}: {places}. Point it at one of them.")
            if found:
                return found[0]
        raise MissingCopyError(f"data.root: {self.root} has no folder or archive named {name}. {self._remedy}")

    def list_file(self, domain: Store, *names: str) -> tuple[Store, str] | None:
        """Finds the file nearest to the root whose `plain_name` is in `names`. The domain's folder is searched last."""
        for level in self._levels():
            for path in level:
                if plain_name(path.name) in names and path.is_file():
                    return folder_at(path.parent), path.name
            for archive in map(self._open, self._whole_archives(level)):
                if name := _file_named(archive, names):
                    return archive, name
        name = _file_named(domain, names)
        return (domain, name) if name else None

    def _levels(self) -> Iterator[list[Location]]:
        """Yields the files and folders at each depth.

        If a folder is named after the benchmark, the folders beside it are not entered, since they hold other datasets.
        """
        level = _children(self.root) if self.root.is_dir() else [self.root]
        if self._named_only:
            level = [path for path in level if self._is_titled(path) or self._is_domain_or_list(path)]
        for _ in range(_LEVELS):
            yield level
            folders = [path for path in level if plain_name(path.name) not in self._domains and path.is_dir()]
            folders = list(filter(self._is_titled, folders)) or folders
            level = [child for folder in folders for child in _children(folder)]

    def _is_titled(self, path: Location) -> bool:
        return re.search(self._titles, plain_name(path.name)) is not None

    def _is_domain_or_list(self, path: Location) -> bool:
        return plain_name(path.name) in self._domains or path.suffix.lower() == ".txt"

    def _whole_archives(self, level: list[Location]) -> Iterator[Location]:
        archives = [path for path in level if _is_archive(path) and plain_name(path.name) not in self._domains]
        return filter(lambda path: self._is_titled(path) or level == [path], archives)

    def _domain_in(self, path: Location, name: str) -> list[Store]:
        archive = self._open(path)
        folders = {tuple(file.split("/")[:-1]) for file in archive.names()}
        for depth in range(1, _LEVELS + 1):
            prefixes = {parts[:depth] for parts in folders if len(parts) >= depth}
            if found := sorted(parts for parts in prefixes if plain_name(parts[-1]) == plain_name(name)):
                return [archive.within("/".join(parts)) for parts in found]
        return [archive] if plain_name(path.name) == plain_name(name) else []


def _real(path: Location) -> Location:
    return path.resolve() if isinstance(path, Path) else path


def _is_archive(path: Location) -> bool:
    return ARCHIVE_ENDING.search(path.name) is not None and path.is_file()


def _children(folder: Location) -> list[Location]:
    if isinstance(folder, Path) and not os.access(folder, os.R_OK):
        return []
    return [child for child in children(folder) if not is_litter(child.name)]


def _file_named(store: Store, names: Collection[str]) -> str | None:
    return next((file for file in store.names() if plain_name(os.path.basename(file)) in names), None)
