"""A run's folder: what it records about the run, and whether a run may go on in it."""

import contextlib
import importlib.metadata
import io
import json
import logging
import os
import platform
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax import traverse_util

import uda_jax
from uda_jax import migrations
from uda_jax.data.domain import Domains
from uda_jax.data.own_data import split_names
from uda_jax.errors import InputError
from uda_jax.evaluation.analysis import Analysis
from uda_jax.evaluation.finished_run import read_records
from uda_jax.evaluation.result_types import Result
from uda_jax.inference.model_file import model_bytes
from uda_jax.methods.registry import has_closed_form
from uda_jax.models.backbones import FILLED_IN
from uda_jax.results.products import Products, predictions_csv
from uda_jax.runtime.checkpoints import saved_steps
from uda_jax.runtime.lease import locked
from uda_jax.settings.defaults import resolve
from uda_jax.settings.keys import PATHS, Values, default_values
from uda_jax.storage.files import Location, located, on_disk, write_file
from uda_jax.storage.outputs import OutputFolder, require_no_input
from uda_jax.storage.versions import VERSIONS, reading
from uda_jax.tasks.fingerprints import FILES, NAMES
from uda_jax.tasks.warm_start import with_earlier_network

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")
_PREDICTIONS, _REMEMBERED = "predictions.csv", "left_out.npz"
_OUTPUTS = ("config.json", "result.json", "predictions.csv", "metrics.jsonl", "checkpoints", "model.safetensors")
# Each of these fails on a file that is cut short, or returns something false.
_READERS: dict[str, Callable[[Path], object]] = {
    "model.safetensors": lambda path: safetensors.safe_open(path, "numpy"),
    "analysis.npz": zipfile.is_zipfile,
}
# A resumed run may change these. They do not affect the trained weights, or they name files whose content is compared.
_FREE_ON_RESUME = (
    PATHS.union(FILLED_IN)
    | {"parallel", "data.stream", "data.skip_unreadable", "model.gradient_checkpointing"}
    | {"data.path_column", "data.label_column", "data.source_rows", "data.target_rows", "data.class_aliases"}
    | {"train.log_every", "train.eval_every", "train.checkpoint_every", "train.baseline", "train.profile"}
    | {"train.report", "train.other_validators", "train.checkpoint_minutes"}
)

_log = logging.getLogger(__name__)


class Workdir:
    """Making one writes nothing. A run that left neither a checkpoint nor a result counts as never started."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = located("The workdir", folder)
        self.report, self.label_page = self.folder / "report.html", self.folder / "label.html"
        self.to_label = self.folder / "to_label.csv"
        self.check_lock: Callable[[], None] = lambda: None
        self.result: Result | None = None
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"The workdir {self.folder} is a file. Choose a folder with --workdir.")
        self._load()

    @contextlib.contextmanager
    def opened_for(self, given: Values) -> Iterator[tuple[Values, bool]]:
        """Yields the resolved config, and whether the run is finished. It refuses the workdir of a different run.

        An unfinished run is locked meanwhile. A finished run is only read, so its disk may be read-only.
        """
        with contextlib.ExitStack() as stack:
            lost = self.lost_files()
            if lost or not self.is_finished((self.stored_values | given).get("train.extra_steps", 0)):
                self._check_outputs([name for key in PATHS for name in split_names(given.get(key, ""))])
                self.check_lock = stack.enter_context(locked(self.folder))
                self._load()  # Another run may have been writing until now.
            values = resolve(given if self.stored_values else with_earlier_network(given), self.stored_values)
            resume = f" To go on with its own settings, run uda-jax --workdir={self.folder} without --config."
            self.refuse(changes_that_forbid_resuming(values, self.stored_values), resume)
            if lost := self.lost_files():
                _log.warning("The run has lost its %s, which will be rebuilt.", " and ".join(lost))
            yield values, self.is_finished(values["train.extra_steps"]) and not lost

    def lost_files(self) -> list[str]:
        """The files that a run with a result should have, but that are missing or cut short."""
        return [name for name, read in _READERS.items() if self.result and not _is_whole(self.folder / name, read)]

    @property
    def outputs(self) -> OutputFolder:
        """For the files that a person may edit."""
        return OutputFolder("--workdir", self.folder, is_ours=(self.folder / "config.json").exists())

    def is_finished(self, extra_steps: int) -> bool:
        """A result is not enough, because a run that is being extended still has its earlier one."""
        if self.result is None:
            return False
        values = self.stored_values
        if has_closed_form(values["method"], frozen_backbone=values["model.freeze_backbone"]):
            return True
        return self.result["steps"] >= values["train.steps"] + extra_steps

    def changed_inputs(self, fingerprints: dict[str, str]) -> list[str]:
        return [
            f"the {name.replace('_', ' ', 2)} differ"
            for name, fingerprint in fingerprints.items()
            if self.fingerprints.get(name, fingerprint) != fingerprint and not name.startswith((NAMES, FILES))
        ]

    def require_inputs(self, fingerprints: dict[str, str]) -> None:
        changes, advice = self.changed_inputs(fingerprints), ""
        if self.result and any(change.endswith(" images differ") for change in changes):
            advice = (
                f" To adapt its model to new images, run uda-jax adapt --workdir={self.folder} --input=NEW_IMAGES "
                f"--output=NEW_RUN. Or set train.start_from={self.folder} in a new workdir, to train with a source too."
            )
        self.refuse(changes, advice)

    def require_names(self, fingerprints: dict[str, str]) -> None:
        """A finished run's predictions would be taken for those of the images or rows that now have their names."""
        if self.fingerprints.get(NAMES, fingerprints[NAMES]) != fingerprints[NAMES]:
            raise InputError(
                f"{self.folder} is finished, but its target's rows are now in another order, or its images have other "
                "names. So predictions.csv no longer fits them. Undo that, choose a new --workdir, or label them with "
                f"uda-jax predict --workdir={self.folder}."
            )

    def refuse(self, changes: list[str], advice: str = "") -> None:
        if changes:
            raise InputError(
                f"{self.folder} holds another run: {'; '.join(changes)}. "
                f"Undo that to go on with it, or choose a new --workdir.{advice}"
            )

    def warn_of_other_surroundings(self) -> None:
        if not self._record:
            return
        before, now = (_in_words(record) for record in (self._record, surroundings()))
        if changes := [
            f"{name} was {was} and is now {now[name]}" for name, was in before.items() if now.get(name, was) != was
        ]:
            _log.warning("Resuming, though %s. The result may differ by rounding.", "; ".join(changes))

    def remember(self, compute: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Returns what `compute` gave when the run began."""
        if self._record and (path := self.folder / _REMEMBERED).exists():
            with reading(path), on_disk(path) as local, np.load(local) as file:
                return dict(file)
        arrays: dict[str, Any] = migrations.remembered_arrays(self._record) or compute()
        np.savez(content := io.BytesIO(), **arrays)
        self.outputs.write({_REMEMBERED: content.getvalue()})
        return arrays

    def mend_predictions(self, domains: Domains, *, will_write: bool) -> None:
        """Rebuilds a `predictions.csv` that is lost or cut short. An edited one stops a run that would replace it."""
        if self.result and "analysis.npz" not in self.lost_files():
            whole, path = predictions_csv(Analysis.read(self.folder), domains), self.folder / _PREDICTIONS
            found = path.read_bytes() if path.exists() else b""
            if found != whole and whole.startswith(found):
                _log.warning("%s was lost or cut short, and is rebuilt.", path)
                write_file(path, whole)
            if will_write and whole.startswith(found):  # That proves it unedited, even if the record of it is lost.
                self.outputs.write({_PREDICTIONS: whole})
        if will_write:
            self.outputs.check([_PREDICTIONS])

    def write_config(self, values: Values, fingerprints: dict[str, str]) -> None:
        record = {"config": traverse_util.unflatten_dict(values, sep="."), "fingerprints": fingerprints}
        try:
            self._write("config.json", {"format_version": VERSIONS["workdir"], **record, **surroundings()})
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.folder} ({error.strerror or error}). Choose another --workdir."
            ) from error

    def write_products(self, products: Products, label_page: bytes | None = None) -> None:
        """`result.json` is written last, so a run that has that file has all the others too."""
        self.check_lock()
        self.outputs.remove(self.report.name)
        write_file(self.folder / "model.safetensors", model_bytes(products.model, products.last_model))
        self.outputs.write({_PREDICTIONS: products.predictions_csv})
        write_file(self.folder / "analysis.npz", products.analysis.as_bytes())
        if not self.to_label.exists():  # It may hold the user's labels.
            write_file(self.to_label, products.to_label_csv)
        if label_page:
            self.outputs.write({self.label_page.name: label_page})
        self.write_result(products.result)

    def write_result(self, result: Result) -> None:
        """The report would be out of date, so it is removed."""
        self.outputs.remove(self.report.name)
        self._write("result.json", result)
        self.result = result

    def _check_outputs(self, inputs: list[str]) -> None:
        """`predictions.csv` is checked once the data is known, which shows whether it is edited or only cut short."""
        results = [_PREDICTIONS, *_READERS]
        for name in (*results, _REMEMBERED):
            require_no_input("--workdir", self.folder / name, inputs)
        pages = [self.report.name, self.label_page.name]
        self.outputs.check(pages if self.outputs.is_ours else [*pages, *results], inputs)

    def _load(self) -> None:
        record, self.result = read_records(self.folder)
        if record is None and (present := [name for name in _OUTPUTS if (self.folder / name).exists()]):
            raise InputError(f"{self.folder / present[0]} is not from uda-jax. Choose a new --workdir.")
        self._record = record if record and (self.result or saved_steps(self.folder / "checkpoints")) else {}
        # A key that is newer than the run counts as having had its default.
        self.stored_values: Values = self._record and default_values(()) | self._record["config"]
        self.fingerprints: dict[str, str] = self._record.get("fingerprints", {})

    def _write(self, name: str, content: Mapping[str, object]) -> None:
        self.check_lock()
        write_file(self.folder / name, json.dumps(content, indent=2).encode() + b"\n")


def changes_that_forbid_resuming(values: Values, stored: Values) -> list[str]:
    changes, free = [], _FREE_ON_RESUME
    if has_closed_form(values["method"], frozen_backbone=values["model.freeze_backbone"]):
        free |= {"train.steps", "train.extra_steps"}
    for name, value in values.items():
        was = stored.get(name, value)
        if name not in free and (value < was if name == "train.extra_steps" else value != was):
            longer = name == "train.steps" and value > was
            hint = f" (to extend the run, leave it and set train.extra_steps={value - was})" if longer else ""
            changes.append(f"{name} was {was} and is now {value}{hint}")
    return changes


def _is_whole(path: Location, read: Callable[[Path], object]) -> bool:
    with contextlib.suppress(FileNotFoundError, safetensors.SafetensorError), on_disk(path) as local:
        return bool(read(local))
    return False


def surroundings() -> dict[str, Any]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {
        "versions": {"uda-jax": uda_jax.__version__, "python": platform.python_version(), **libraries},
        "devices": [device.device_kind for device in jax.devices()],
        "hosts": jax.process_count(),
    }


def _in_words(record: dict[str, Any]) -> dict[str, Any]:
    devices = record["devices"]
    hardware = {"the hardware": f"{len(devices)} × {devices[0]}", "the number of hosts": record["hosts"]}
    return record["versions"] | hardware
