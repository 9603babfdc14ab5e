"""Writes a trained model in formats that run without this package."""

import contextlib
import dataclasses
import importlib.util
import json
import logging
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from uda_jax import migrations
from uda_jax.data.bands import parse_bands
from uda_jax.data.intensities import parse_range
from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError
from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.imagenet import IMAGENET_MEAN, IMAGENET_STD
from uda_jax.inference.exported_model import FILE
from uda_jax.inference.forward import Forward
from uda_jax.inference.model_card import model_card
from uda_jax.inference.model_file import HEAD, StoredModel, flattened, read_model
from uda_jax.inference.recall import with_recall
from uda_jax.models.backbones import ModelSettings, architecture_of
from uda_jax.models.layers import Variables
from uda_jax.models.origins import without_paths
from uda_jax.storage.files import Location
from uda_jax.storage.outputs import OutputFolder
from uda_jax.storage.versions import VERSIONS

_FILES = ("model.jax", "model.onnx", "model.json", FILE, "MODEL_CARD.md")
# With these, JAX records no source file in a program. Their paths would name the user's folders.
_WITHOUT_LOCATIONS = {"jax_traceback_in_locations_limit": 0, "jax_include_full_tracebacks_in_locations": True}

_log = logging.getLogger(__name__)


def export(
    run: FinishedRun,
    folder: Location,
    checkpoint: str,
    *,
    onnx: bool,
    adaptable: bool = False,
    recall: Sequence[str] = (),
) -> list[str]:
    """Writes the exported files to `folder`, and returns their names.

    All files are built in memory first, so a failed conversion writes nothing.
    """
    if onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise InputError("--onnx needs onnx and onnxruntime. Install the onnx extra: pip install '.[onnx]'.")
    outputs = OutputFolder("--output", folder, is_ours=_holds_an_export(folder), record="checksums.json")
    outputs.check(name for name in _FILES if onnx or name != "model.onnx")
    stored, threshold = with_recall(_to_hand_over(read_model(run.folder, checkpoint), adaptable), recall)
    forward = Forward(stored)
    data, weights = forward.data, forward.weights
    if not data.has_images:
        raise InputError(
            "An exported model takes images, but this run was trained on features. "
            "Use uda-jax predict or uda_jax.load instead."
        )
    shape = data.stored_side, data.stored_side, 3

    def one_image(pixels: jax.Array) -> dict[str, jax.Array]:
        return {name: rows[0] for name, rows in forward(weights, pixels[None]).items()}

    # Layers may call `len` on a batch, which fails if its size is symbolic. Under vmap, they never see that size.
    batches = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), np.uint8)
    with _without_source_locations():
        exported = jax.export.export(jax.jit(jax.vmap(one_image)), platforms=("cpu", "cuda", "tpu"))(batches)
    description = _description(run, stored, jax.tree.unflatten(exported.out_tree, exported.out_avals))
    files = {
        "model.jax": bytes(exported.serialize()),
        **({"model.onnx": _as_onnx(Forward(stored, "float32"))} if onnx else {}),
        "model.json": json.dumps(description, indent=2).encode() + b"\n",
        FILE: safetensors.numpy.save(
            _used_weights(forward, weights, shape) | flattened(stored.memory | {HEAD: weights.get(HEAD, {})}),
            {name: json.dumps(value) for name, value in description.items()},
        ),
        "MODEL_CARD.md": model_card(run, stored, threshold, onnx=onnx).encode(errors="replace"),
    }
    outputs.write(files)
    if not onnx and (stale := folder / "model.onnx").exists():
        _log.warning("%s is from an earlier export, and may be of another model. Add --onnx to renew it.", stale)
    return list(files)


def _description(run: FinishedRun, stored: StoredModel, outputs: dict[str, jax.ShapeDtypeStruct]) -> dict[str, object]:
    """The content of `model.json`. The caller does what `preprocessing` says, and the function what `built_in` says."""
    data, descriptions = stored.section(DataSettings, "data"), stored.section(ModelSettings, "model").descriptions
    optional = {"intensity_range": parse_range(data.intensity_range), "bands": parse_bands(data.bands)}
    preprocessing = {"resize": data.resize, "resize_to": data.stored_side, "filter": data.interpolation}
    return {
        "format_version": VERSIONS["export"],
        "classes": stored.predicted_classes,
        "inputs": {"pixels": {"shape": ["batch", data.stored_side, data.stored_side, 3], "dtype": "uint8"}},
        "outputs": {
            name: {"shape": ["batch", *its.shape[1:]], "dtype": its.dtype.name} for name, its in outputs.items()
        },
        "thresholds": stored.thresholds,
        "preprocessing": preprocessing | {name: value for name, value in optional.items() if value},
        "built_in": {"centre_crop_to": data.image_size, "divide_by": 255, "mean": IMAGENET_MEAN, "std": IMAGENET_STD},
        "calibrated": stored.head is not None,
        "head_input": "backbone" if stored.config["model.freeze_backbone"] else "features",
        "backbone": stored.config["model.backbone"],
        **({"architecture": descriptions} if descriptions else {}),
        "method": run.result["method"],
        "step": stored.step,
        "jax_version": jax.__version__,
        "settings": {key: value for key, value in stored.config.items() if key.startswith(f"{stored.classifier}.")},
    }


def _to_hand_over(stored: StoredModel, adaptable: bool) -> StoredModel:
    """Leaves out what could show a single image, or name one of the user's folders."""
    if adaptable and not stored.statistics:
        raise InputError("--adaptable needs class statistics, which only a run on a frozen backbone has. Leave it out.")
    if architecture_of(model := stored.section(ModelSettings, "model")).is_onnx:
        raise InputError(
            "A model with an ONNX backbone cannot be exported. Use uda-jax predict or uda_jax.load instead."
        )
    public = without_paths(model)
    config = stored.config | {"model.backbone": public.backbone, "model.architecture": public.architecture}
    statistics = stored.statistics.without_single_images() if adaptable and stored.statistics else None
    return dataclasses.replace(
        stored, config=config, head=migrations.head_to_export(stored.head), statistics=statistics
    )


def _holds_an_export(folder: Location) -> bool:
    return all((folder / name).is_file() for name in _FILES if name != "model.onnx")


def _as_onnx(forward: Forward) -> bytes:
    """The converted model is run once, and its outputs are compared with JAX's."""
    import onnxruntime

    from uda_jax.inference.onnx_graph import to_onnx

    weights, shape = forward.weights, (forward.data.stored_side, forward.data.stored_side, 3)
    pixels = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    expected = jax.jit(forward)(weights, pixels)
    try:
        content = to_onnx(lambda batch: forward(weights, batch), "pixels", jax.ShapeDtypeStruct(shape, np.uint8))
        found = onnxruntime.InferenceSession(content).run(list(expected), {"pixels": pixels})
        for rows, wanted in zip(found, expected.values(), strict=True):
            np.testing.assert_allclose(rows, wanted, atol=1e-3 * max(1, np.abs(wanted).max()))
    except Exception as error:  # The runtime's errors have no common base class.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"This model cannot be converted to ONNX ({cause}). Export without --onnx.") from error
    return content


def _used_weights(forward: Forward, weights: Variables, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Returns the weights that prediction reads, without training-only ones such as discriminators and prototypes."""
    flat = dict(sorted(flattened(weights).items()))
    pixels = jax.ShapeDtypeStruct((1, *shape), np.uint8)
    program = jax.make_jaxpr(lambda flat, pixels: forward(traverse_util.unflatten_dict(flat, "/"), pixels))(
        flat, pixels
    )
    read = {id(variable) for equation in program.jaxpr.eqns for variable in equation.invars}
    return {
        path: flat[path] for path, variable in zip(flat, program.jaxpr.invars, strict=False) if id(variable) in read
    }


@contextlib.contextmanager
def _without_source_locations() -> Iterator[None]:
    before = {name: jax.config.values[name] for name in _WITHOUT_LOCATIONS}
    try:
        for name, value in _WITHOUT_LOCATIONS.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
