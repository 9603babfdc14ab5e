"""The one rule for every command's output: it replaces only what uda-jax wrote and nobody has changed since.

A folder has a record with the checksum of each file that was written there.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from uda_jax.errors import InputError
from uda_jax.storage.files import Location, checksum, remove_abandoned, write_file
from uda_jax.storage.versions import VERSIONS, checked_version, reading

RECORD = ".uda-jax-checksums.json"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class OutputFolder:
    """A folder in which a command writes files.

    Attributes:
        key: The flag that chose it.
        folder: Its path. It need not exist yet.
        is_ours: Whether uda-jax made the folder, as with a workdir. A copy of such a folder may lack the record. So a
            file that is not in the record is then kept under another name, and does not stop the command.
        record: The name of the record.
    """

    key: str
    folder: Location
    is_ours: bool = False
    record: str = RECORD

    def check(self, names: Iterable[str], inputs: Iterable[str] = ()) -> None:
        """Call it before the work begins. Raises `InputError` if one of `names` may not be replaced.

        It also removes what a killed command left of an earlier attempt to write them.
        """
        recorded, inputs = self._recorded(), list(inputs)
        for name in names:
            require_no_input(self.key, path := self.folder / name, inputs)
            may_be_kept = self.is_ours and name not in recorded and not path.is_dir()
            if not (may_be_kept or _is_replaceable(path, recorded.get(name, ()))):
                cause = "has been changed since uda-jax wrote it" if name in recorded else "uda-jax has no record of"
                raise InputError(
                    f"{self.key} would replace {path}, which {cause}. Move that file, or change {self.key}."
                )
            if isinstance(self.folder, Path):
                remove_abandoned(self.folder, name)

    def write(self, files: Mapping[str, bytes]) -> None:
        """Writes the files. One that was edited after `check` is kept under another name."""
        recorded, changed = self._recorded(), {}
        for name, content in files.items():
            new = hashlib.sha256(content).hexdigest()
            self._keep_unless_recorded(name, [new, *recorded.get(name, ())])
            # The record is written first. If the command is killed then, the old file must still be known.
            changed[name] = list(dict.fromkeys(filter(None, [new, checksum(self.folder / name)])))
        record = {"format_version": VERSIONS["checksums"], "sha256": self._recorded() | changed}
        for name, content in {self.record: json.dumps(record, indent=2).encode() + b"\n", **files}.items():
            write_file(self.folder / name, content)

    def remove(self, name: str) -> None:
        """Removes a file that is out of date. An edited one is kept under another name."""
        self._keep_unless_recorded(name, self._recorded().get(name, ()))
        if (self.folder / name).exists():
            (self.folder / name).unlink()

    def _keep_unless_recorded(self, name: str, checksums: Iterable[str]) -> None:
        if _is_replaceable(path := self.folder / name, checksums):
            return
        copies = (self.folder / f"{path.stem}.kept-{number}{path.suffix}" for number in itertools.count(1))
        write_file(copy := next(copy for copy in copies if not copy.exists()), path.read_bytes())
        path.unlink()
        _log.warning("%s may have been edited, so it is kept as %s.", path, copy.name)

    def _recorded(self) -> dict[str, list[str]]:
        if not (path := self.folder / self.record).exists():
            return {}
        with reading(path, f"Move it, or change {self.key}."):
            content = json.loads(path.read_bytes())
            checked_version(content["format_version"], "checksums", path)
            return {name: list(checksums) for name, checksums in content["sha256"].items()}


def require_no_input(key: str, path: Location, inputs: Iterable[str]) -> None:
    if any(is_same_file(path, name) for name in inputs if name):
        raise InputError(f"{key} would replace {path}, which is an input. Move that file, or change {key}.")


def is_same_file(path: Location, name: str) -> bool:
    name = os.path.expanduser(name.strip())
    if isinstance(path, Path) and os.path.exists(name):
        return path.exists() and path.samefile(name)
    return str(path) == name


def _is_replaceable(path: Location, checksums: Iterable[str]) -> bool:
    """Replacing an empty file loses nothing."""
    return not path.is_dir() and checksum(path) in (None, hashlib.sha256().hexdigest(), *checksums)
