"""Checkpoints of the train state, with Orbax's `CheckpointManager`. Every host writes and reads its own shards.

Orbax does not read a checkpoint back, and does not notice if one is damaged later. So once it has written one, the
primary host reads it, and adds `manifest.json` with a checksum of the arrays. Only then does the checkpoint count.
"""

import contextlib
import functools
import hashlib
import json
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from uda_jax import migrations
from uda_jax.errors import InputError, TrainingError
from uda_jax.models.layers import Variables
from uda_jax.runtime import distributed
from uda_jax.runtime.cluster import lost_host_as_preemption
from uda_jax.runtime.failed_writes import report_failed_writes_once
from uda_jax.storage.buckets import failures_as_os_errors
from uda_jax.storage.files import Location, children, is_complete, remove_folder, write_file
from uda_jax.storage.versions import VERSIONS, checked_version
from uda_jax.training.hooks import Best
from uda_jax.training.sharding import Parallelism
from uda_jax.training.state import TrainState, arrays_by_path, with_arrays

_KEPT = 2
_SECONDS_TO_SAVE = 300  # If writing fails on one host, the others wait for this long.
_ITEM = "default"  # Orbax's name for the only item of a step.
_MANIFEST = "manifest.json"
_OUR_FOLDERS = re.compile(r"\d+(\.orbax-checkpoint-tmp.*)?|\.incomplete-.*")
# TensorStore raises ValueError for everything. These words mean that the storage failed, and not that a file is
# damaged.
_STORAGE_FAILED = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED"
    "|Input/output error|Stale file handle"
)

_log = logging.getLogger(__name__)


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """JAX's preemption service needs consecutive numbers from a single caller, which is `preemption.py`."""
        return False


def saved_steps(folder: Location) -> list[int]:
    """The steps that have a complete checkpoint, from the oldest."""
    numbered = (child for child in children(folder) if child.name.isdecimal())
    return sorted(int(child.name) for child in numbered if (child / _MANIFEST).exists() and is_complete(child))


class Checkpoints:
    """Every host makes one, and calls its functions in the same order."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._saved_at = time.monotonic()
        self._finish: Callable[[], None] = lambda: None
        self._failure: Exception | None = None

    def restore(self, shapes: TrainState, parallelism: Parallelism) -> tuple[TrainState, Best | None] | None:
        """Returns the newest checkpoint that is not damaged, if one was saved. Any newer ones are removed."""
        if not (found := distributed.from_primary(self._newest_sound)):
            return None
        step, manifest = found
        selected = manifest.get("selected")
        wanted = _as_saved(shapes, shapes.variables if selected else None)
        try:
            if (version := manifest["format_version"]) < VERSIONS["checkpoint"]:
                folder = self.folder / str(step)
                arrays = distributed.arrays_from_primary(
                    lambda: migrations.checkpoint_arrays(folder, version, _read_arrays(folder))
                )
                state, variables = _from_saved(shapes, arrays, bool(selected))
                state, variables = parallelism.shard_state(state), parallelism.shard_state(variables)
            else:
                restored = self._manager.restore(step, args=ocp.args.StandardRestore(wanted))
                state, variables = _from_saved(shapes, arrays_by_path(restored), bool(selected))
        except (ValueError, KeyError, TypeError) as error:
            _raise_if_storage_failed(error, self.folder / str(step))
            raise InputError(
                f"The checkpoint {self.folder / str(step)} is sound, but cannot be read ({_cause(error)}). "
                "Install the versions that the workdir's config.json lists."
            ) from error
        return state, selected and Best(**selected, variables=variables)

    def save(self, step: int, state: TrainState, selected: Best | None, flush_log: Callable[[], object]) -> None:
        """Returns once the arrays have left the devices. `flush_log` runs before the checkpoint counts as saved."""
        self.wait()
        best = {"step": selected.step, "score": selected.score} if selected else None
        self._finish = functools.partial(self._add_manifest, step, best, flush_log)
        with self._explained():
            tree = _as_saved(state, selected and selected.variables)
            self._manager.save(step, args=ocp.args.StandardSave(tree), force=True)
        self._saved_at = time.monotonic()

    def is_older_than(self, minutes: float) -> bool:
        """Whether the last save began that long ago. If that save could not be read back, this raises its error."""
        with self._explained():
            if self._failure:
                raise self._failure
        return 0 < 60 * minutes <= time.monotonic() - self._saved_at

    def wait(self) -> None:
        """Returns once the last checkpoint is saved, or raises what went wrong."""

        def wait_here() -> None:
            with self._explained():
                if "_manager" in vars(self):
                    self._manager.wait_until_finished()
                if self._failure:
                    raise self._failure

        distributed.on_all_hosts(wait_here)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        if "_manager" not in vars(self):
            return
        if kind is None:
            self._manager.close()
        elif distributed.num_hosts() == 1:  # After an error another host may be gone, and Orbax would wait for it.
            with contextlib.suppress(Exception):  # The first error is the one to report.
                self._manager.close()

    @functools.cached_property
    def _manager(self) -> ocp.CheckpointManager:
        """It is made on first use, because it creates the folder and lists the steps in it."""
        report_failed_writes_once()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_KEPT,
            save_root_metadata=False,
            async_options=ocp.AsyncOptions(
                post_finalization_callback=lambda: self._finish(), timeout_secs=_SECONDS_TO_SAVE
            ),
        )
        return _Manager(epath.Path(self.folder), options=options)

    def _add_manifest(self, step: int, selected: dict[str, float] | None, flush_log: Callable[[], object]) -> None:
        """Orbax calls this in the background on the primary host, just before it commits the checkpoint.

        An error is kept for `wait`. If it were raised here, the other hosts would wait for the commit in vain.
        """
        try:
            flush_log()
            # On a disk, the folder still has a temporary name, which starts with the step.
            folder = next(child for child in children(self.folder) if child.name.partition(".")[0] == str(step))
            if (checksum := _checksum(folder)) is None:
                raise TrainingError(
                    f"The checkpoint of step {step} could not be read back, so it does not count. An "
                    f"earlier one is kept in {self.folder}. Check the disk, and run `uda-jax check`."
                )
            manifest = {"format_version": VERSIONS["checkpoint"], "sha256": checksum, "selected": selected}
            write_file(folder / _MANIFEST, json.dumps(manifest).encode())
        except Exception as error:
            self._failure = error

    def _newest_sound(self) -> tuple[int, dict[str, Any]] | None:
        steps, manifest = saved_steps(self.folder), None
        while steps and not (manifest := _verified_manifest(self.folder / str(steps[-1]))):
            damaged = self.folder / str(steps.pop())
            if not steps:
                raise InputError(
                    f"The checkpoint {damaged} is damaged, and there is no sound one. Restore it from a copy, "
                    f"install the versions in config.json, or remove {self.folder} to start again."
                )
            _log.warning("The checkpoint %s is damaged. Going on from the one before it.", damaged)
        for child in children(self.folder):
            if child.name not in map(str, steps[-_KEPT:]) and _OUR_FOLDERS.fullmatch(child.name):
                remove_folder(child)
        return (steps[-1], manifest) if manifest else None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with lost_host_as_preemption(), failures_as_os_errors():
                yield
        except (OSError, ValueError) as error:
            # TensorStore reports a full disk as RESOURCE_EXHAUSTED, which would otherwise be taken for a lack of
            # memory.
            raise TrainingError(
                f"Cannot save a checkpoint in {self.folder} ({_cause(error)}). "
                "The earlier ones are kept: make room there or fix the cause, and run the same command."
            ) from error


def _as_saved(state: TrainState, selected: Variables | None) -> Variables:
    """Nested dictionaries of arrays, so that the checkpoint depends on no class of ours or of optax."""
    return traverse_util.unflatten_dict(arrays_by_path(state) | arrays_by_path({"selected": selected}), sep="/")


def _from_saved(shapes: TrainState, arrays: Mapping[str, object], has_selected: bool) -> tuple[TrainState, Variables]:
    selected = with_arrays({"selected": shapes.variables if has_selected else {}}, arrays)["selected"]
    return with_arrays(shapes, arrays), selected


def _cause(error: Exception) -> str:
    """TensorStore's messages are long. The cause comes at the end, but before some details in square brackets."""
    text = " ".join(str(error).partition(" [")[0].split())
    return text if len(text) <= 300 else f"...{text[-300:]}"


def _raise_if_storage_failed(error: Exception, folder: Location) -> None:
    if _STORAGE_FAILED.search(str(error)):
        raise OSError(f"Cannot read {folder} ({_cause(error)})") from error


def _verified_manifest(folder: Location) -> dict[str, Any] | None:
    """The manifest, or None if the checkpoint is damaged. A failure of the network is raised, not taken for damage."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        checked_version(manifest["format_version"], "checkpoint", folder)
        return migrations.verified_manifest(folder, manifest, lambda: _checksum(folder))
    except InputError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _checksum(folder: Location) -> str | None:
    """A hash of the names and values of all arrays, or None if one of them cannot be read."""
    try:
        arrays = _read_arrays(folder)
    except Exception as error:  # Orbax has no one type for a missing or damaged file.
        _raise_if_storage_failed(error, folder)
        if (
            not isinstance(error, ValueError | KeyError | TypeError | FileNotFoundError)
            and type(error) is not Exception
        ):
            raise
        return None
    digest = hashlib.sha256()
    for path, array in sorted(arrays.items()):
        digest.update(path.encode() + np.asarray(array).tobytes())
    return digest.hexdigest()


def _read_arrays(folder: Location) -> dict[str, np.ndarray]:
    """Reads a checkpoint into NumPy arrays, without the other hosts."""
    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    with contextlib.closing(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)) as handler:
        item = epath.Path(folder, _ITEM)
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), handler.metadata(item).tree)
        return arrays_by_path(handler.restore(item, args=ocp.args.PyTreeRestore(restore_args=as_numpy)))
