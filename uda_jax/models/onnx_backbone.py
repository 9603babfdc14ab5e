"""A frozen backbone that ONNX Runtime runs, for any network that has no counterpart here."""

import hashlib
import importlib.util
import math
import threading
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.errors import InputError
from uda_jax.imagenet import IMAGENET_MEAN, IMAGENET_STD, renormalised
from uda_jax.models.descriptions import Description, preprocessing
from uda_jax.models.from_transformers import read_processor
from uda_jax.models.layers import NO_ATTENTION, Attention, Backbone, Encoding, Variables

SUFFIX = ".onnx"
_OUTPUTS = ("features", "image_embeds", "pooler_output", "last_hidden_state")  # Without these, the first is taken.
_TYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(uint8)": "uint8"}
_USUAL_PROCESSOR = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD, "resample": 2}

_sessions: dict[str, Any] = {}  # By the graph's digest.
_opening = threading.Lock()


class OnnxBackbone(Backbone):
    """Its only parameter holds the bytes of the graph, so that a run's model does not depend on the file."""

    digest: str = ""
    size: int = 0
    input_type: str = "float32"
    channels_first: bool = True
    output: str = ""
    output_shape: tuple[int, ...] = ()  # For one image: features, tokens `[count, width]`, or maps with channels first.
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        graph = self.param("graph", nn.initializers.zeros, (self.size,), jnp.uint8)
        if self.input_type == "uint8":
            images = jnp.round(renormalised(images, (0,) * 3, (1 / 255,) * 3)).clip(0, 255)
        else:
            images = renormalised(images, self.mean, self.std)
        images = (jnp.moveaxis(images, 3, 1) if self.channels_first else images).astype(self.input_type)
        digest, output = self.digest, self.output

        def run(graph: np.ndarray, images: np.ndarray) -> np.ndarray:
            return _outputs(_session(digest, graph), output, np.asarray(images))

        maps = _as_maps(jax.pure_callback(run, jnp.zeros((len(images), *self.output_shape)), graph, images))
        return Encoding(jnp.mean(attention.before_pooling(maps), axis=(1, 2)), maps)


def describe(file: str) -> Description:
    """It runs the graph once. A `preprocessor_config.json` beside the file, or in the folder above, is followed."""
    graph = load_graph(file)["params"]["graph"]
    digest = hashlib.sha256(graph.data).hexdigest()
    try:
        session = _session(digest, graph)
        (given, *others), names = session.get_inputs(), [output.name for output in session.get_outputs()]
        if others or len(given.shape) != 4 or given.type not in _TYPES:
            raise ValueError(f"it takes {', '.join(f'{each.name} {each.shape}' for each in (given, *others))}")
        channels_first = given.shape[3] != 3
        folder = Path(file).expanduser().absolute().parent
        steps, statistics = read_processor(
            str(folder.parent if folder.name == "onnx" else folder), _USUAL_PROCESSOR, 224
        )
        if isinstance(side := given.shape[2], int) and side != steps["image_size"]:
            steps = preprocessing(side, side, "squash", steps["interpolation"])
        shape = (3, *[steps["image_size"]] * 2) if channels_first else (*[steps["image_size"]] * 2, 3)
        output = next((name for name in _OUTPUTS if name in names), names[0])
        example = _outputs(session, output, np.zeros((1, *shape), _TYPES[given.type]))
        if example.ndim not in (2, 3, 4):
            raise ValueError(f"its output {output} has the shape {example.shape}")
    except InputError:
        raise
    except Exception as error:  # The runtime's errors have no common base class.
        raise InputError(
            f"{file} cannot be a backbone ({' '.join(str(error).split())[:200]}). Export a network that takes only a "
            "batch of square RGB images, and returns their features, tokens or maps."
        ) from error
    network = {"digest": digest, "size": len(graph), "input_type": _TYPES[given.type], "channels_first": channels_first}
    network |= {"output": output, "output_shape": example.shape[1:]}
    return Description(family="onnx", network=network | statistics, preprocessing=steps)


def load_graph(file: str) -> Variables:
    """Weights that lie in a file of their own beside the graph become part of it."""
    _require_the_extra()
    import onnx

    try:
        content = onnx.load(Path(file).expanduser()).SerializeToString()
    except Exception as error:  # Protocol buffers have errors of their own.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"Cannot read {file} ({cause}). Give an ONNX model of at most 2 GB.") from error
    return {"params": {"graph": np.frombuffer(content, np.uint8)}}


def _require_the_extra() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise InputError("An ONNX backbone needs onnx and onnxruntime. Install the onnx extra: pip install '.[onnx]'.")


def _session(digest: str, graph: np.ndarray) -> Any:
    """A session uses one thread, because each core of the CPU gets images of its own."""
    import onnxruntime

    with _opening:
        if digest not in _sessions:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            _sessions[digest] = onnxruntime.InferenceSession(
                np.asarray(graph).tobytes(), options, ["CPUExecutionProvider"]
            )
        return _sessions[digest]


def _outputs(session: Any, output: str, images: np.ndarray) -> np.ndarray:
    """Many graphs take only batches of one size, so each image gets a batch of its own."""
    given = session.get_inputs()[0]
    copies = given.shape[0] if isinstance(given.shape[0], int) else 1
    batches = (np.repeat(image[None], copies, axis=0) for image in images)
    return np.stack([session.run([output], {given.name: batch})[0][0] for batch in batches], dtype=np.float32)


def _as_maps(outputs: jax.Array) -> jax.Array:
    """Tokens that fill a square are maps. Of any others, the first is the class token."""
    if outputs.ndim == 4:
        return outputs if outputs.shape[1] == outputs.shape[2] != outputs.shape[3] else jnp.moveaxis(outputs, 1, 3)
    if outputs.ndim == 2:
        return outputs[:, None, None]
    side = math.isqrt(outputs.shape[1])
    return outputs.reshape(len(outputs), side, side, -1) if side**2 == outputs.shape[1] else outputs[:, :1, None]
