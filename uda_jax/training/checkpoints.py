"""Orbax checkpoints of the train state. They hold plain arrays, so one host writes them and any devices take them.

Orbax works on a disk, and the finished folder is moved or uploaded. Its manifest has each file's checksum.
A checkpoint is read back before it counts as saved, and before an older one is removed.
"""

import contextlib
import functools
import hashlib
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from flax import traverse_util

from uda_jax.buckets import failures_as_os_errors
from uda_jax.errors import InputError, TrainingError
from uda_jax.evaluation.model_file import flattened
from uda_jax.files import Location, atomically, children, copy_folder, is_complete, remove_abandoned, remove_folder

FORMAT_VERSION = 1

Arrays = dict[str, Any]  # Nested dictionaries of NumPy arrays.

_KEPT = 2
_ITEM = "default"  # Orbax's name for a step's only item.
_MANIFEST = "manifest.json"
_SELECTED = "selected.safetensors"

_log = logging.getLogger(__name__)


class Selected(NamedTuple):
    """The best evaluation so far. Each checkpoint holds it, so that a resumed run chooses as an unbroken one does."""

    step: int
    score: float
    variables: Arrays


class _Damaged(Exception):
    pass


class Checkpoints:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        """Of the complete ones, from the oldest."""
        return sorted(int(child.name) for child in self._numbered() if is_complete(child))

    def save(self, step: int, arrays: Arrays, selected: Selected | None) -> None:
        try:
            with failures_as_os_errors():
                with atomically(self.folder / str(step)) as scratch, _checkpointer() as checkpointer:
                    checkpointer.save(scratch / _ITEM, args=ocp.args.StandardSave(arrays))
                    if not _reads_back(checkpointer, scratch / _ITEM, arrays):
                        raise TrainingError(
                            f"The checkpoint of step {step} did not read back as it was written, so it was not saved "
                            f"in {self.folder}. The earlier ones are kept. Check the disk, and run `uda-jax check`."
                        )
                    if selected:
                        (scratch / _SELECTED).write_bytes(safetensors.numpy.save(flattened(selected._asdict())))
                    manifest = {"format_version": FORMAT_VERSION, "sha256": _checksums(scratch)}
                    (scratch / _MANIFEST).write_text(json.dumps(manifest))
                self._keep_only(self.steps()[-_KEPT:])
        except (OSError, ValueError) as error:  # TensorStore reports a full disk in the words that XLA has for memory.
            raise TrainingError(
                f"Cannot save a checkpoint in {self.folder} ({str(error)[:200]}). "
                "The earlier ones are kept: make room there, and run the same command."
            ) from error

    def resume(self, shapes: Arrays) -> tuple[Arrays, Selected | None] | None:
        """The newest sound checkpoint, if any was saved. Newer ones, damaged or incomplete, are then removed."""
        steps, stored = self.steps(), None
        while steps and stored is None:
            try:
                stored = self._read(steps[-1], shapes)
            except _Damaged:
                damaged = self.folder / str(steps.pop())
                if not steps:
                    raise InputError(
                        f"The checkpoint {damaged} is damaged, and there is no sound one. "
                        f"Restore it from a copy, or remove {self.folder} to start again."
                    ) from None
                _log.warning("The checkpoint %s is damaged. Going on from the one before it.", damaged)
        self._keep_only(steps)
        return stored

    def _read(self, step: int, shapes: Arrays) -> tuple[Arrays, Selected | None]:
        with _verified(self.folder / str(step)) as folder, _checkpointer() as checkpointer:
            try:
                return checkpointer.restore(folder / _ITEM, args=ocp.args.StandardRestore(shapes)), _selected(folder)
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"The checkpoint {self.folder / str(step)} is sound, but cannot be read ({str(error)[:200]}). "
                    "Install the versions that the workdir's config.json lists."
                ) from error

    def _keep_only(self, steps: list[int]) -> None:
        for child in self._numbered():
            if int(child.name) not in steps:
                remove_folder(child)
        if isinstance(self.folder, Path):
            remove_abandoned(self.folder)

    def _numbered(self) -> list[Location]:
        return [child for child in children(self.folder) if child.name.isdecimal()]


@contextlib.contextmanager
def _verified(stored: Location) -> Iterator[Path]:
    """The checkpoint on a disk. A failure of the network is not taken for damage."""
    with tempfile.TemporaryDirectory(prefix="uda-jax-") as temporary:
        folder = stored if isinstance(stored, Path) else Path(temporary)
        try:
            if folder != stored:
                copy_folder(stored, folder)
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            newer = manifest["format_version"] > FORMAT_VERSION
            sound = newer or manifest["sha256"].items() <= _checksums(folder).items()
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise _Damaged from error
        if newer:
            raise InputError(f"{stored} was written by a newer uda-jax. Upgrade to open it.")
        if not sound:
            raise _Damaged
        yield folder


def _reads_back(checkpointer: ocp.Checkpointer, folder: Path, arrays: Arrays) -> bool:
    try:
        stored = checkpointer.restore(folder, args=ocp.args.StandardRestore(arrays))
    except (ValueError, KeyError, FileNotFoundError):
        return False
    return jax.tree.all(jax.tree.map(functools.partial(np.array_equal, equal_nan=True), stored, arrays))


def _selected(folder: Path) -> Selected | None:
    if not (folder / _SELECTED).exists():
        return None
    stored = traverse_util.unflatten_dict(safetensors.numpy.load_file(folder / _SELECTED), sep="/")
    return Selected(int(stored["step"]), float(stored["score"]), stored["variables"])


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            checksums[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return checksums


def _checkpointer() -> contextlib.closing[ocp.Checkpointer]:
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    return contextlib.closing(ocp.Checkpointer(handler, multiprocessing_options=alone))
