"""`uda-jax export`: a finished model, in forms that run without this package."""

import json
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

import uda_jax
from uda_jax.errors import InputError
from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.evaluation.model import Forward
from uda_jax.evaluation.model_file import flattened, read_model
from uda_jax.evaluation.onnx import as_onnx, require_converter
from uda_jax.evaluation.summary import lines_of
from uda_jax.files import Location, atomically
from uda_jax.imagenet import IMAGENET_MEAN, IMAGENET_STD

FORMAT_VERSION = 1

_RESIZING = {
    "squash": "image = image.resize((side, side), Image.BILINEAR)",
    "crop": "image = ImageOps.fit(image, (side, side), Image.BILINEAR)",
    "pad": """small = image.resize([max(1, round(n * side / max(image.size))) for n in image.size], Image.BILINEAR)
    image = Image.new("RGB", (side, side))
    image.paste(small, [(side - n) // 2 for n in small.size])""",
}
_CARD = """\
# An image classifier, adapted with {method}

A {backbone} with {num_classes} classes, trained by uda-jax {version} with seed {seed}.

- Labelled images: {source}
- Unlabelled images: {target}
- The backbone's starting weights, whose licence still applies: {weights}

## Results

{results}

## Limits

- It is meant for images like the target's, and gives every image one of its classes, even an image of none.
- Its probabilities are uncalibrated: adaptation makes a model surer than it is right.
{warnings}
## Files

| File | Content |
|---|---|
| `model.jax` | A `jax.export` function with its weights, for a CPU, GPU or TPU |
{onnx}| `model.json` | The classes, in the order of the probabilities; the preprocessing; the host's settings |
| `weights.safetensors` | The weights, under their Flax paths and in Flax's layout. Its metadata repeats `model.json` |

## Use

The function maps uint8 RGB `[batch, {side}, {side}, 3]` to `probabilities` and `features`, and crops and normalises by
itself. This example needs jax, flatbuffers and pillow. Run it in this folder, with image files as its arguments:

```python
{example}```
"""
_EXAMPLE = """\
import json
import sys
from pathlib import Path

import jax
import numpy as np
from PIL import Image, ImageOps

description = json.loads(Path("model.json").read_text())
model = jax.export.deserialize(bytearray(Path("model.jax").read_bytes()))


def pixels(path, side=description["preprocessing"]["resize_to"]):
    image = Image.open(path)
    image.draft(None, (max(2 * side, 512),) * 2)
    image = ImageOps.exif_transpose(image).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    {resizing}
    return np.asarray(image)


paths = sys.argv[1:]
for path, row in zip(paths, np.asarray(model.call(np.stack([pixels(it) for it in paths]))["probabilities"])):
    print(path, description["classes"][row.argmax()], row.max(), sep="\\t")
"""


def export(run: FinishedRun, folder: Location, checkpoint: str, *, onnx: bool) -> list[str]:
    """Returns the names of the files that it wrote. All are made before any is written."""
    if onnx:
        require_converter()
    stored = read_model(run.folder, checkpoint)
    forward = Forward(stored)
    data, weights = forward.data, forward.weights
    if not data.has_images:
        raise InputError("An export takes images, but this run took features. Use uda-jax predict, or uda_jax.load.")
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
    description = {"format_version": FORMAT_VERSION, "classes": stored.classes, "preprocessing": preprocessing}
    description |= {"backbone": stored.config["model.backbone"], "method": run.result["method"], "step": stored.step}
    description["settings"] = {key: it for key, it in stored.config.items() if key.startswith(f"{stored.classifier}.")}

    def one_image(pixels: jax.Array) -> dict[str, jax.Array]:
        return {name: rows[0] for name, rows in forward(weights, pixels[None]).items()}

    # Under vmap no layer meets the symbolic size, which `len` could not return.
    batches = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *shape), np.uint8)
    exported = jax.export.export(jax.jit(jax.vmap(one_image)), platforms=("cpu", "cuda", "tpu"))(batches)
    files = {
        "model.jax": bytes(exported.serialize()),
        **({"model.onnx": as_onnx(Forward(stored, "float32"))} if onnx else {}),
        "model.json": json.dumps(description, indent=2).encode() + b"\n",
        "weights.safetensors": safetensors.numpy.save(
            _used(forward, weights, shape), {name: json.dumps(value) for name, value in description.items()}
        ),
        "MODEL_CARD.md": _card(run, forward, onnx).encode(errors="replace"),
    }
    for name, content in files.items():
        with atomically(folder / name) as scratch:
            scratch.write_bytes(content)
    return list(files)


def _used(forward: Callable[..., Any], weights: dict[str, Any], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Without discriminators, prototypes and whatever else only training reads."""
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
    result, stored = run.result, forward.stored
    results = lines_of(result)
    if stored.step != result["selection"]["step"]:
        results = [f"This is the model of the last step, {stored.step}, and not the one that the run chose."]
        results += [f"Target accuracy: {result['accuracy']['last']:.1%}"] if result["accuracy"] else []
    return _CARD.format(
        **{name: _as_code(result[name]) for name in ("method", "source", "target")},
        backbone=_as_code(stored.config["model.backbone"]),
        weights=_as_code(stored.config["train.start_from"] or stored.config["model.weights"]),
        num_classes=len(stored.classes),
        version=uda_jax.__version__,
        seed=result["seed"],
        results="\n".join(f"- {line}" for line in results),
        warnings="".join(f"- {warning['message']}\n" for warning in result["warnings"]),
        side=forward.data.stored_side,
        onnx="| `model.onnx` | The same function in float32, whose input is named `pixels` |\n" * onnx,
        example=_EXAMPLE.format(resizing=_RESIZING[forward.data.resize]),
    )


def _as_code(text: str) -> str:
    """Keeps a user's name from being read as Markdown."""
    return "`" + re.sub(r"[`\s]", " ", text) + "`"
