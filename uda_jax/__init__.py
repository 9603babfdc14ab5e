"""Unsupervised domain adaptation for image classifiers, in JAX and Flax.

The public API is what `__all__` lists here, in `uda_jax.losses`, `uda_jax.prototypes`, `uda_jax.validators`,
`uda_jax.methods` and `uda_jax.configs`. Every module whose name starts with an underscore is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from uda_jax.errors import InputError, Preempted, TrainingError

if TYPE_CHECKING:
    from uda_jax import losses, prototypes, validators
    from uda_jax.evaluation.model import Model, load
    from uda_jax.evaluation.predictions import Predictions
    from uda_jax.losses.reversal import reverse_gradient
    from uda_jax.training.run import train_and_evaluate

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Model",
    "Predictions",
    "Preempted",
    "TrainingError",
    "load",
    "losses",
    "prototypes",
    "reverse_gradient",
    "train_and_evaluate",
    "validators",
]

# Loaded on first use, so that the losses need only JAX and `--help` needs nothing.
_MODULE_OF = {
    "Model": "uda_jax.evaluation.model",
    "load": "uda_jax.evaluation.model",
    "Predictions": "uda_jax.evaluation.predictions",
    "reverse_gradient": "uda_jax.losses.reversal",
    "train_and_evaluate": "uda_jax.training.run",
}


def __getattr__(name: str) -> Any:
    if name in ("losses", "prototypes", "validators"):
        return importlib.import_module(f"uda_jax.{name}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(_MODULE_OF[name]), name)
    raise AttributeError(f"module 'uda_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
