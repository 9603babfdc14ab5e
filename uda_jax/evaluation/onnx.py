"""A model as ONNX, through jax2onnx."""

import importlib.util
import logging

import jax
import numpy as np

from uda_jax.errors import InputError
from uda_jax.evaluation.model import Forward

_OUTPUTS = ("probabilities", "features")


def require_converter() -> None:
    if not importlib.util.find_spec("jax2onnx"):
        raise InputError("--onnx needs jax2onnx. Install the onnx extra: pip install '.[onnx]'.")


def as_onnx(forward: Forward) -> bytes:
    """The converter replaces Flax's layers while it traces, so its result is run, and compared with JAX's."""
    import jax2onnx
    import onnxruntime

    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    weights, shape = forward.weights, (forward.data.stored_side, forward.data.stored_side, 3)
    pixels = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)

    def outputs(pixels: jax.Array) -> tuple[jax.Array, ...]:
        named = forward(weights, pixels)
        return tuple(named[name] for name in _OUTPUTS)

    expected = jax.jit(forward)(weights, pixels)
    try:
        batches = jax.ShapeDtypeStruct(("batch", *shape), np.uint8)
        model = jax2onnx.to_onnx(outputs, [batches], input_names=["pixels"], output_names=_OUTPUTS)
        del model.graph.value_info[:]  # After it has removed transposes, the shapes that it noted are out of date.
        content = model.SerializeToString()
        found = onnxruntime.InferenceSession(content).run(_OUTPUTS, {"pixels": pixels})
        for name, rows in zip(_OUTPUTS, found, strict=True):
            np.testing.assert_allclose(rows, expected[name], atol=1e-3 * max(1, np.abs(expected[name]).max()))
    except Exception as error:  # It raises whatever the layer that it cannot handle does.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"jax2onnx cannot convert this model ({cause}). Export without --onnx.") from error
    return content
