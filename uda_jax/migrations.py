"""Converts what earlier releases stored, as it is read. No other module knows that there were earlier formats."""

import base64
import hashlib
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from uda_jax.feature_space.arrays import Array, margin, namespace, unit
from uda_jax.feature_space.head import Head, tempered, with_unknown
from uda_jax.storage.files import Location

_log = logging.getLogger(__name__)


# The workdir.


def fingerprints(stored: Mapping[str, str]) -> dict[str, str]:
    return {"labelled_target_images": "none", **stored}


def remembered_arrays(config_record: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`config.json` once held the images that were left out of training, as a bit mask."""
    if not (found := config_record.get("unknown")):
        return {}
    mask = np.unpackbits(np.frombuffer(base64.b64decode(found["rejected"]), np.uint8))
    return {"rejected": np.flatnonzero(mask), "presence": np.array(found["presence"])}


def result(stored: dict[str, Any]) -> dict[str, Any]:
    """Adds the entries that the run did not compute."""
    later = "estimated_accuracy", "before_adaptation", "estimated_shares", "chosen", "zero_shot_accuracy", "images"
    return stored | {name: None for name in (*later, "estimated_per_class") if name not in stored}


# Checkpoints. Version 1 has a checksum for each file, keeps the selected variables in a file of their own, and has no
# optax chains. Version 2 may hold arrays that no method has any more, which are simply not read.


def verified_manifest(
    folder: Location, manifest: dict[str, Any], checksum: Callable[[], str | None]
) -> dict[str, Any] | None:
    """Returns the manifest in today's form, or None if the checkpoint does not have its checksum."""
    if manifest["format_version"] > 1:
        return manifest if manifest["sha256"] == checksum() else None
    for name, expected in manifest["sha256"].items():
        if hashlib.sha256((folder / name).read_bytes()).hexdigest() != expected:
            return None
    # Orbax ignores a folder without this file, so it would never remove this checkpoint or the one before it.
    for path in folder.parent.glob("[0-9]*/manifest.json") if isinstance(folder, Path) else ():
        path.with_name("commit_success.txt").touch()
    found = _selected_of_version_1(folder)
    return manifest | {"selected": {"step": int(found["step"]), "score": float(found["score"])} if found else None}


def checkpoint_arrays(folder: Location, version: int, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Gives the arrays of an earlier checkpoint today's names."""
    if version > 1:
        return arrays
    arrays = arrays | _selected_of_version_1(folder) | {"step": np.asarray(int(folder.name), np.int32)}
    renamed = {re.sub(r"^(opt_state/[^/]+)/", r"\1/inner_state/0/", path): array for path, array in arrays.items()}
    return {re.sub(r"^variables/", "selected/", path): np.asarray(array) for path, array in renamed.items()}


def _selected_of_version_1(folder: Location) -> dict[str, np.ndarray]:
    path = folder / "selected.safetensors"
    return safetensors.numpy.load(path.read_bytes()) if path.exists() else {}


# Models. Version 1 has no head, and version 2 has another one. An export of version 1 has either.

_SIMILARITY, _SHARPNESS = 2.0, 30.0  # They are part of that format.


class EarlierHead(NamedTuple):
    """The head of a model of version 2. No `Head` computes the same function, so it keeps its own formula."""

    calibration: Mapping[str, Array]
    rejector: Mapping[str, Array] | None = None

    def probabilities(self, features: Array, logits: Array) -> Array:
        xp, own, predicted = namespace(features), self.calibration, logits.argmax(axis=1)
        rows = unit(unit(features) - own["centre"][None])
        scores = rows @ own["linear"] + own["bias"][None]
        scores += xp.exp(_SIMILARITY * (rows @ own["labelled"] - 1)) @ own["corrections"]
        margins = margin(scores, predicted), margin(rows @ own["clusters"], predicted)
        known = tempered(logits, own["slopes"][0] * margins[0] + own["slopes"][1] * margins[1] + own["offset"])
        if not (anchors := self.rejector):
            return known
        cosines = unit(unit(features) - anchors["centre"][None]) @ anchors["anchors"]
        weights = xp.exp(_SHARPNESS * (cosines - anchors["floor"]))
        return with_unknown(known, ((weights * anchors["unknown"][None]).sum(axis=1) + 1) / (weights.sum(axis=1) + 1))

    def as_arrays(self) -> dict[str, Array]:
        return {name: dict(part) for name, part in self._asdict().items() if part}


AnyHead = Head | EarlierHead


def model_description(stored: dict[str, Any]) -> dict[str, Any]:
    return {"columns": [], **stored}


def export_description(stored: dict[str, Any]) -> dict[str, Any]:
    """Version 1 lists under `preprocessing` also the steps that the exported function does itself."""
    return {"built_in": {}, "thresholds": {}, **stored}


def head(arrays: Mapping[str, Array]) -> AnyHead:
    return EarlierHead(**arrays) if "calibration" in arrays else Head.from_arrays(arrays)


def head_to_export(head: AnyHead | None) -> AnyHead | None:
    """An earlier head holds the features of single images. Those of labelled ones only adjust the confidence."""
    if not isinstance(head, EarlierHead):
        return head
    if head.rejector:
        _log.warning(
            "This model is from an earlier release. To reject images, it needs the features of some target images, "
            "so the export holds those. To avoid that, train it again in a new workdir."
        )
    emptied = {name: np.zeros_like(head.calibration[name]) for name in ("labelled", "corrections")}
    return head._replace(calibration={**head.calibration, **emptied})
