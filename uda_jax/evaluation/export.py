"""`uda-jax export` writes a trained model in formats that run without this package."""

import importlib.util
import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

import uda_jax
from uda_jax.data.intensities import parse_range
from uda_jax.errors import InputError
from uda_jax.evaluation.exported_model import FILE, FORMAT_VERSION
from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.evaluation.model import Forward
from uda_jax.evaluation.model_file import flattened, read_model
from uda_jax.evaluation.summary import lines_of
from uda_jax.files import Location, atomically, remove_abandoned
from uda_jax.imagenet import IMAGENET_MEAN, IMAGENET_STD
from uda_jax.outputs import EXPORT, is_ours, require_all_replaceable

_RESIZING = {
    "squash": "image = image.resize((side, side), Image.BILINEAR)",
    "crop": "image = ImageOps.fit(image, (side, side), Image.BILINEAR)",
    "pad": """small = image.resize([max(1, round(n * side / max(image.size))) for n in image.size], Image.BILINEAR)
    image = Image.new("RGB", (side, side))
    image.paste(small, [(side - n) // 2 for n in small.size])""",
}
_CARD = """\
# An image classifier, adapted with {method}

This model has {num_classes} classes and a {backbone} backbone. It was trained by uda-jax {version} with seed {seed}.

- Labelled images: {source}
- Unlabelled images: {target}
- Initial weights, whose licence also applies to this model: {weights}

## Results

{results}

## Limits

- The model is meant for images that resemble the unlabelled images above.
- {rejection}
- {calibration}
{warnings}
## Files

| File | Content |
|---|---|
| `model.jax` | A `jax.export` function with its weights, for a CPU, GPU or TPU |
{onnx}| `model.json` | The classes in the order of the probabilities, the preprocessing and the classifier's settings |
| `weights.safetensors` | The weights, under their Flax paths and in Flax's layout{memory} |

## Use

The function takes uint8 RGB images of shape `[batch, {side}, {side}, 3]`, and returns `probabilities` and `features`.
It crops and normalises the images itself. Run {which} in this folder, with image files as its arguments.
{examples}"""
_RUNTIMES = {
    "onnx": {
        "needs": "onnxruntime, numpy and pillow",
        "imports": "import numpy as np\nimport onnxruntime",
        "loading": 'onnxruntime.InferenceSession("model.onnx")',
        "calling": 'model.run(["probabilities"], {"pixels": batch})[0]',
    },
    "jax": {
        "needs": "jax, flatbuffers and pillow",
        "imports": "import jax\nimport numpy as np",
        "loading": 'jax.export.deserialize(bytearray(Path("model.jax").read_bytes()))',
        "calling": 'np.asarray(model.call(batch)["probabilities"])',
    },
}
_EXAMPLE = """
This example needs {needs}:

```python
import json
import sys
from pathlib import Path

{imports}
from PIL import Image, ImageOps

description = json.loads(Path("model.json").read_text())
model = {loading}


def pixels(path, side=description["preprocessing"]["resize_to"]):
    image = Image.open(path)
    image.draft(None, (max(2 * side, 512),) * 2)
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # A grey image with more than 8 bits.
        low, high = description["preprocessing"].get("intensity_range", (0, 1 if image.mode == "F" else 65535))
        values = (np.asarray(image, float) - low) / (high - low)
        image = Image.fromarray(np.rint(255 * values.clip(0, 1)).astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    {resizing}
    return np.asarray(image)


for path in sys.argv[1:]:
    batch = pixels(path)[None]
    (row,) = {calling}
    print(path, description["classes"][row.argmax()], row.max(), sep="\\t")
```
"""

_log = logging.getLogger(__name__)


def export(run: FinishedRun, folder: Location, checkpoint: str, *, onnx: bool) -> list[str]:
    """Writes the exported files to `folder`, and returns their names.

    All files are built in memory first, so a failed conversion writes nothing.
    """
    if onnx and not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise InputError("--onnx needs onnx and onnxruntime. Install the onnx extra: pip install '.[onnx]'.")
    require_all_replaceable("--output", folder, {name: it for name, it in EXPORT.items() if onnx or "onnx" not in name})
    if isinstance(folder, Path):
        remove_abandoned(folder, "model.onnx")
    stored = read_model(run.folder, checkpoint)
    forward = Forward(stored)
    data, weights = forward.data, forward.weights
    if not data.has_images:
        raise InputError(
            "An exported model takes images, but this run was trained on features. "
            "Use uda-jax predict or uda_jax.load instead."
        )
    shape = data.stored_side, data.stored_side, 3
    preprocessing = {
        "resize": data.resize,
        "resize_to": data.stored_side,
        "filter": "bilinear",
        "centre_crop_to": data.image_size,
        "divide_by": 255,
        "mean": IMAGENET_MEAN,
        "std": IMAGENET_STD,
    }
    if shown := parse_range(data.intensity_range):
        preprocessing["intensity_range"] = shown
    description = {"format_version": FORMAT_VERSION, "classes": stored.predicted_classes}
    description |= {"preprocessing": preprocessing, "calibrated": stored.head is not None}
    description["head_input"] = "backbone" if stored.config["model.freeze_backbone"] else "features"
    description |= {"backbone": stored.config["model.backbone"], "method": run.result["method"], "step": stored.step}
    description["settings"] = {key: it for key, it in stored.config.items() if key.startswith(f"{stored.classifier}.")}

    def one_image(pixels: jax.Array) -> dict[str, jax.Array]:
        return {name: rows[0] for name, rows in forward(weights, pixels[None]).items()}

    # Layers may call `len` on a batch, which fails if its size is symbolic. Under vmap, they never see that size.
    batches = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), np.uint8)
    exported = jax.export.export(jax.jit(jax.vmap(one_image)), platforms=("cpu", "cuda", "tpu"))(batches)
    files = {
        "model.jax": bytes(exported.serialize()),
        **({"model.onnx": _as_onnx(Forward(stored, "float32"))} if onnx else {}),
        "model.json": json.dumps(description, indent=2).encode() + b"\n",
        FILE: safetensors.numpy.save(
            _used_weights(forward, weights, shape) | flattened(stored.memory),
            {name: json.dumps(value) for name, value in description.items()},
        ),
        "MODEL_CARD.md": _card(run, forward, onnx).encode(errors="replace"),
    }
    for name, content in files.items():
        with atomically(folder / name) as scratch:
            scratch.write_bytes(content)
    if not onnx and (stale := folder / "model.onnx").exists() and is_ours(stale, EXPORT["model.onnx"]):
        _log.warning("%s is from an earlier export, and may be of another model. Add --onnx to renew it.", stale)
    return list(files)


def _as_onnx(forward: Forward) -> bytes:
    """The converted model is run once, and its outputs are compared with JAX's."""
    import onnxruntime

    from uda_jax.evaluation.onnx_graph import to_onnx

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


def _used_weights(
    forward: Callable[..., Any], weights: dict[str, Any], shape: tuple[int, ...]
) -> dict[str, np.ndarray]:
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


def _card(run: FinishedRun, forward: Forward, onnx: bool) -> str:
    """Returns the text of `MODEL_CARD.md`."""
    result, stored = run.result, forward.stored
    results = lines_of(result)
    if stored.step != result["selection"]["step"]:
        results = [f"This model is from the last step, {stored.step}. The run selected an earlier checkpoint."]
        results += [f"Target accuracy: {result['accuracy']['last']:.1%}"] if result["accuracy"] else []
    return _CARD.format(
        **{name: _as_code(result[name]) for name in ("method", "target")},
        source=_as_code(result["source"]) if run.has_source else "none. The run adapted the model of an earlier run.",
        backbone=_as_code(stored.config["model.backbone"]),
        weights=_as_code(stored.config["train.start_from"] or stored.config["model.weights"]),
        num_classes=len(stored.classes),
        rejection="Its last probability is for `unknown`, which stands for every class that it was not trained on."
        if stored.head and stored.head.rejector
        else "It assigns one of its classes to every image, even to an image that belongs to none of them.",
        calibration="Its probabilities were calibrated without labels, so they are only an estimate."
        if stored.head
        else "Its probabilities are uncalibrated. After adaptation, confidence is usually higher than accuracy.",
        memory=". It also holds each class's mean features, which `uda-jax adapt` uses" * bool(stored.statistics),
        version=uda_jax.__version__,
        seed=result["seed"],
        results="\n".join(f"- {line}" for line in results),
        warnings="".join(f"- {warning['message']}\n" for warning in result["warnings"]),
        side=forward.data.stored_side,
        onnx="| `model.onnx` | The same function in float32, whose input is named `pixels` |\n" * onnx,
        which="either example" if onnx else "the example",
        examples="".join(
            _EXAMPLE.format(resizing=_RESIZING[forward.data.resize], **parts)
            for runtime, parts in _RUNTIMES.items()
            if onnx or runtime != "onnx"
        ),
    )


def _as_code(text: str) -> str:
    """Formats a name that the user chose as inline code, so that it is not interpreted as Markdown."""
    return "`" + re.sub(r"[`\s]", " ", text) + "`"
