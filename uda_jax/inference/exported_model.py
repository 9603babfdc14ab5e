"""Reads an export's `weights.safetensors` back, so that an exported model can predict and be adapted."""

import json
from typing import Any

import numpy as np
import safetensors
from flax import traverse_util

from uda_jax import migrations
from uda_jax.inference.model_file import HEAD, MEMORY, SCORES, StoredModel, with_parts
from uda_jax.models.architectures import NO_WEIGHTS
from uda_jax.models.layers import variables_under
from uda_jax.models.transformer import LORA
from uda_jax.storage.files import Location, on_disk
from uda_jax.storage.versions import checked_version, reading

FILE = "weights.safetensors"


def is_export(folder: Location) -> bool:
    """A workdir into which a model was exported is still a workdir."""
    return (folder / FILE).is_file() and not (folder / "config.json").exists()


def read_exported(folder: Location) -> StoredModel:
    path = folder / FILE
    with (
        reading(path, "Export the model again."),
        on_disk(path) as local,
        safetensors.safe_open(local, "numpy") as file,
    ):
        description, names = {name: json.loads(text) for name, text in file.metadata().items()}, file.keys()
        checked_version(description["format_version"], "export", path)
        return _model(migrations.export_description(description), {name: file.get_tensor(name) for name in names})


def _model(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> StoredModel:
    """The description does not give the layers' widths, so they are taken from the arrays."""
    with_layers = {path.split("/")[1] for path in arrays if not path.startswith((HEAD, MEMORY, SCORES))} - {"backbone"}
    (classifier,) = with_layers or [description["method"]]
    steps, frozen = description["preprocessing"] | description["built_in"], description.get("head_input") == "backbone"

    def narrowest(*parts: str, axis: slice = slice(1, 2)) -> int:
        kernels = (array for path, array in arrays.items() if all(part in path for part in parts) and array.ndim == 2)
        return min((size for kernel in kernels for size in kernel.shape[axis]), default=0)

    config = description["settings"] | {
        "data.dataset": "custom",
        "data.image_size": steps["centre_crop_to"],
        "data.crop": "none" if steps["resize_to"] == steps["centre_crop_to"] else "center",
        "data.crop_fraction": steps["centre_crop_to"] / steps["resize_to"],
        "data.resize": steps["resize"],
        "data.interpolation": steps["filter"],
        "data.intensity_range": ",".join(map(str, steps.get("intensity_range", ()))),
        "data.bands": ",".join(map(str, steps.get("bands", ()))),
        "model.backbone": description["backbone"],
        "model.architecture": json.dumps(description["architecture"]) if "architecture" in description else "",
        "model.weights": NO_WEIGHTS,
        "model.freeze_backbone": frozen,
        "model.lora_rank": narrowest("params/backbone/", LORA, axis=slice(None)),
        "model.bottleneck": narrowest(f"params/{classifier}/", "bottleneck/dense/"),
        "model.discriminator": narrowest(f"params/{classifier}/", "/dense1/") or 1,
        "train.precision": "float32",
    }
    variables = traverse_util.unflatten_dict(arrays, sep="/")
    backbone = variables_under("backbone", variables) if frozen else {}
    for kind in backbone:
        del variables[kind]["backbone"]
    classes = description["classes"][: -1 if "rejector" in variables.get(HEAD, {}) else None]
    return with_parts(
        StoredModel(
            config,
            classifier,
            classes,
            1,
            description["step"],
            variables,
            backbone,
            thresholds=description["thresholds"],
        )
    )
