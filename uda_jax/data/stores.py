"""One read-only interface to the files in a folder, a bucket or an archive.

Images in a bucket are read where they are. Archives and other formats that need a disk are copied to the cache first.
"""

import copy
import functools
import logging
import lzma
import os
import re
import shutil
import stat
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from etils import epath

from uda_jax.data.cache import built, cache_entry, damaged, require_space
from uda_jax.data.decode import EXTENSIONS, is_image_name
from uda_jax.errors import InputError
from uda_jax.progress import in_words, progress_bar
from uda_jax.storage.buckets import copy_file, is_in_bucket, object_stamp, objects_below
from uda_jax.storage.files import Location

MAX_FILE_BYTES = 10**9
ARCHIVE_ENDING = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)
# Some file systems round times to 2 seconds, so a file younger than this could change again and keep the same time.
_SETTLED_NANOSECONDS = 3 * 10**9
_UNPACKED_ANYWAY, _MOST_GROWTH = 50 * 10**6, 100

_log = logging.getLogger(__name__)


class Store(Protocol):
    """A collection of files. Their names are relative to `location`, and use forward slashes."""

    location: str

    def names(self) -> list[str]:
        """Lists every file at any depth, except hidden files and the folders that macOS and Synology add."""

    def read(self, name: str) -> bytes:
        """Returns a file's content. Several threads may call this at the same time."""

    def size(self, name: str) -> int:
        """Returns a file's size in bytes."""

    def stamp(self, name: str) -> str | None:
        """Returns text that is quick to get and changes when the content does, or None if there is no such text."""


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def file_stamp(path: str | Path) -> str:
    return _stamp(os.stat(path))


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class Folder:
    def __init__(self, path: Path | str) -> None:
        self.location = str(path)

    def names(self) -> list[str]:
        return list(self._walk("", frozenset()))

    def read(self, name: str) -> bytes:
        path = os.path.join(self.location, name)
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("not a file")
        _check_size(status.st_size)
        with open(path, "rb") as file:
            return file.read()

    def size(self, name: str) -> int:
        return os.path.getsize(os.path.join(self.location, name))

    def stamp(self, name: str) -> str | None:
        status = os.stat(os.path.join(self.location, name))
        return _stamp(status) if time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS else None

    def _walk(self, prefix: str, ancestors: frozenset[str]) -> Iterator[str]:
        folder = os.path.join(self.location, prefix)
        if (
            real := os.path.realpath(folder)
        ) in ancestors:  # A symbolic link to a parent folder would cause an endless loop.
            return
        try:
            children = sorted(
                (child.name, _is_folder(child)) for child in os.scandir(folder) if not is_litter(child.name)
            )
        except OSError as error:
            raise InputError(f"Cannot list {folder} ({error.strerror}). Make it readable.") from error
        for name, is_folder in children:
            yield from self._walk(f"{prefix}{name}/", ancestors | {real}) if is_folder else [prefix + name]


def _is_folder(child: os.DirEntry[str]) -> bool:
    """A broken link with an image's name counts as a file, and so is reported as an unreadable image."""
    if child.is_symlink() and not os.path.exists(child.path):
        if not is_image_name(child.name):
            _log.warning("Ignoring %s, a symbolic link that leads nowhere.", child.path)
        return False
    return child.is_dir()


class BucketFolder:
    """A folder in a bucket. It is listed once, which gives the name, size and stamp of every file."""

    def __init__(self, path: epath.Path) -> None:
        self.location, self._path = str(path), path

    @functools.cached_property
    def _objects(self) -> dict[str, tuple[int, str]]:
        return objects_below(self._path)

    def names(self) -> list[str]:
        return sorted(name for name in self._objects if not any(map(is_litter, name.split("/"))))

    def read(self, name: str) -> bytes:
        with (self._path / name).open("rb") as file:
            _check_size(file.seek(0, os.SEEK_END))
            file.seek(0)
            return file.read()

    def size(self, name: str) -> int:
        return self._objects[name][0]

    def stamp(self, name: str) -> str | None:
        return self._objects[name][1]


def folder_at(path: Location) -> Store:
    return Folder(path) if isinstance(path, Path) else BucketFolder(path)


class ListedFiles:
    """The files named by a list that is in `folder`. Their names are absolute paths, on a disk or in any bucket."""

    def __init__(self, folder: Location) -> None:
        self.location, self._folder = str(folder), folder
        self.in_bucket = functools.cache(lambda url: BucketFolder(epath.Path(url)))

    def names(self) -> list[str]:
        return folder_at(self._folder).names()

    def read(self, name: str) -> bytes:
        return self._folder_of(name).read(os.path.basename(name))

    def size(self, name: str) -> int:
        return self._folder_of(name).size(os.path.basename(name))

    def stamp(self, name: str) -> str | None:
        return self._folder_of(name).stamp(os.path.basename(name))

    def _folder_of(self, name: str) -> Store:
        folder = os.path.dirname(name)
        return self.in_bucket(folder) if is_in_bucket(name) else Folder(folder)


class Archive:
    """A zip file is read in place. A tar file can only be read from its start, so it is first copied into a zip."""

    def __init__(
        self, path: Location, location: str | None = None, wanted: Callable[[str], bool] | None = None
    ) -> None:
        """Of a tar file, only the files that `wanted` accepts can be read. By default, those are images and tables."""
        self.location, is_zip = location or str(path), path.suffix.lower() == ".zip"
        readable = file_on_disk(path) if is_zip else _as_zip(path, wanted)
        try:
            self._zip = zipfile.ZipFile(readable)
        except (zipfile.BadZipFile, OSError, NotImplementedError, UnicodeDecodeError) as error:
            raise _not_an_archive(path, error) if is_zip else damaged(readable.parent) from error
        members = ((_inside(path, member.filename), member) for member in self._zip.infolist())
        self._members = {name: member for name, member in members if name and member.filename[-1] not in "/\\"}

    def within(self, folder: str) -> "Archive":
        part, prefix = copy.copy(self), f"{folder}/"
        part.location = f"{self.location}/{folder}"
        part._members = {
            name[len(prefix) :]: member for name, member in self._members.items() if name.startswith(prefix)
        }
        return part

    def names(self) -> list[str]:
        return sorted(name for name in self._members if not any(map(is_litter, name.split("/"))))

    def read(self, name: str) -> bytes:
        member = self._members[name]
        _check_size(member.file_size)
        try:
            with self._zip.open(member) as file:
                return file.read(member.file_size + 1)  # The limit guards against a header that understates the size.
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError) as error:
            raise OSError("damaged or encrypted in its archive") from error

    def size(self, name: str) -> int:
        return self._members[name].file_size

    def stamp(self, name: str) -> str | None:
        return f"{self.size(name)} {self._members[name].CRC}"


def file_on_disk(path: Location) -> Path:
    """Returns `path` if it is on a disk. For a file in a bucket, returns a local copy with the same name."""
    if isinstance(path, Path):
        return path
    return _copied(path.parent, {path.name: (path.stat().length, object_stamp(path))}) / path.name


def folder_on_disk(folder: Location, wanted: Callable[[str], bool] = lambda name: True) -> Path:
    """Returns `folder` if it is on a disk. For a bucket, returns a local copy of the files that `wanted` accepts."""
    if isinstance(folder, Path):
        return folder
    objects = objects_below(folder).items()
    # An object can have any name, so skip names that would be written outside the copy's folder.
    return _copied(
        folder, {name: details for name, details in objects if wanted(name) and not {"", ".."} & {*name.split("/")}}
    )


def _copied(folder: epath.Path, objects: dict[str, tuple[int, str]]) -> Path:
    return built(cache_entry("copies", str(folder), objects), functools.partial(_copy, folder, objects), shared=False)


def _copy(folder: epath.Path, objects: dict[str, tuple[int, str]], destination: Path) -> None:
    total = sum(size for size, _ in objects.values())
    require_space(total)
    with progress_bar(f"Copying from {folder}", total // 1000, "kB", delay=2) as bar:
        for name, (size, _) in objects.items():
            copy_file(folder / name, destination / name)
            bar.update(size // 1000)


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise OSError(f"above the limit of {MAX_FILE_BYTES // 10**9} GB for a file")


def _inside(archive: Location, name: str) -> str:
    parts = re.split(r"[/\\]", name)
    if ".." in parts or re.match(r"[/\\]|[A-Za-z]:[/\\]", name):
        raise InputError(f"{archive} holds {name!r}, which points outside the archive. Get another copy of it.")
    return "/".join(part for part in parts if part not in ("", "."))


def require_unpacked_size(name: str, packed: int, done: int, more: int) -> None:
    """Checks that `more` bytes may be unpacked from a file of `packed` bytes, which has given `done` bytes so far."""
    if done + more > (limit := _UNPACKED_ANYWAY + _MOST_GROWTH * packed):
        raise InputError(
            f"{name} unpacks to more than {in_words(limit)}. The limit is {_MOST_GROWTH} times its size, plus "
            f"{in_words(_UNPACKED_ANYWAY)}. If it really holds so much, unpack it yourself and give the folder."
        )
    if (done + more) // _UNPACKED_ANYWAY > done // _UNPACKED_ANYWAY:
        require_space(more + _UNPACKED_ANYWAY)


def _is_image_or_table(name: str) -> bool:
    return is_image_name(name) or name.lower().endswith((".txt", ".csv", ".tsv", ".jsonl"))


def _as_zip(path: Location, wanted: Callable[[str], bool] | None) -> Path:
    file_path = file_on_disk(path)

    def repack(folder: Path) -> None:
        require_space(file_path.stat().st_size)
        unpacked = 0
        with (
            file_path.open("rb") as packed,
            tarfile.open(fileobj=packed) as tar,
            zipfile.ZipFile(folder / "files.zip", "w") as output,
            progress_bar(f"Reading {path.name}", file_path.stat().st_size // 1000, "kB") as bar,
        ):
            for member in tar:
                # Names in a zip file must be valid Unicode, but names in a tar file can be any bytes.
                name = os.fsencode(_inside(path, member.name)).decode(errors="backslashreplace").replace("\\", "%")
                if not (wanted or _is_image_or_table)(name):
                    if member.isfile():  # Its name is kept, for the warning about formats that are not read.
                        output.writestr(name, b"")
                elif content := tar.extractfile(member):  # For a link, this reads its target or raises KeyError.
                    if (size := content.seek(0, os.SEEK_END) if not member.isfile() else member.size) > MAX_FILE_BYTES:
                        raise tarfile.TarError(f"{name} is above the limit of {MAX_FILE_BYTES // 10**9} GB for a file")
                    require_unpacked_size(str(path), file_path.stat().st_size, unpacked, size)
                    unpacked += size
                    content.seek(0)
                    with output.open(name, "w") as file:
                        shutil.copyfileobj(content, file)
                bar.update(max(packed.tell() // 1000 - bar.n, 0))
            # tarfile treats a damaged or missing header as the end of the archive, so check for the real end marker.
            # Reading past the marker also makes gzip verify its checksum.
            rest: Any = tar.fileobj
            rest.seek(tar.offset)
            if rest.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.TarError("it is cut short or damaged")
            rest.read(tarfile.RECORDSIZE * 100)

    try:
        entry = cache_entry(
            "archives", str(path), file_stamp(file_path), wanted.__name__ if wanted else sorted(EXTENSIONS)
        )
        return built(entry, repack, shared=False) / "files.zip"
    except (tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, KeyError, RecursionError, OSError) as error:
        # An error of the disk has an errno. The errors that gzip and bzip2 raise for damaged data have none.
        if isinstance(error, OSError) and error.errno:
            raise
        raise _not_an_archive(path, error) from error


def _not_an_archive(path: Location, error: Exception) -> InputError:
    cause = str(error).partition("\n")[0]
    return InputError(f"Cannot read {path} as an archive ({cause}). Get it again, or unpack it and give the folder.")
