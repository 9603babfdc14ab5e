"""The `harm` warning: evidence, without target labels, that a model is worse than one that was not adapted."""

import jax
import numpy as np

from uda_jax.methods.probes import linear_probes, overturned
from uda_jax.programs import quick_to_compile, reused

_LIMIT = 0.33
_LEAST_IMAGES = 20


def disagreement(
    source: np.ndarray, source_labels: np.ndarray, target: np.ndarray, predicted: np.ndarray, num_classes: int
) -> float:
    """Returns how far `predicted` overturns two linear probes on the pretrained features, on average."""

    def compute(source: jax.Array, source_labels: jax.Array, target: jax.Array, predicted: jax.Array) -> jax.Array:
        probes = linear_probes(source, jax.nn.one_hot(source_labels, num_classes), target)
        return (overturned(probes.plain, predicted) + overturned(probes.centred, predicted)) / 2

    with jax.default_matmul_precision("highest"):
        options = quick_to_compile(len(source) + len(target))
        program = reused((disagreement, num_classes, bool(options)), lambda: jax.jit(compute, compiler_options=options))
        return float(program(source, source_labels, target, predicted))


def harm_warnings(
    source: np.ndarray, source_labels: np.ndarray, target: np.ndarray, predicted: np.ndarray, num_classes: int
) -> list[dict[str, str]]:
    """Returns the warning, or nothing. `source` and `target` are the pretrained backbone's features of some images."""
    if len(target) < _LEAST_IMAGES:
        return []
    if (found := disagreement(source, source_labels, target, predicted, num_classes)) <= _LIMIT:
        return []
    message = (
        "Adaptation may have done harm. The model contradicts predictions of which linear classifiers, trained on the "
        f"source alone, are confident (disagreement {found:.2f}, limit {_LIMIT}). This happens when the method follows "
        "something other than the classes. Prefer source_only, or label a few target images and compare the two."
    )
    return [{"kind": "harm", "message": message}]
