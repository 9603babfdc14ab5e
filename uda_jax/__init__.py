"""Unsupervised domain adaptation for image classifiers, in JAX and Flax.

The public API is what `__all__` lists here, in `uda_jax.losses`, `uda_jax.prototypes`, `uda_jax.validators`,
`uda_jax.analysis`, `uda_jax.feature_space`, `uda_jax.methods`, `uda_jax.models`, `uda_jax.datasets` and
`uda_jax.configs`. Everything else is private, and may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from uda_jax.errors import InputError, Preempted, TrainingError

if TYPE_CHECKING:
    from uda_jax import analysis, feature_space, losses, prototypes, validators
    from uda_jax.estimator import DomainAdaptationClassifier
    from uda_jax.inference.model import Model, load
    from uda_jax.inference.predictions import Predictions
    from uda_jax.losses.reversal import reverse_gradient
    from uda_jax.run import train_and_evaluate
    from uda_jax.tasks.extraction import extract_features
    from uda_jax.training.own_loop import create_train_state, make_train_step

__version__ = "0.1.0"
__all__ = [
    "DomainAdaptationClassifier",
    "InputError",
    "Model",
    "Predictions",
    "Preempted",
    "TrainingError",
    "analysis",
    "create_train_state",
    "extract_features",
    "feature_space",
    "load",
    "losses",
    "make_train_step",
    "prototypes",
    "reverse_gradient",
    "train_and_evaluate",
    "validators",
]

# These are imported on first use, so that the losses need only JAX, and `--help` does not even need that.
_MODULE_OF = {
    "DomainAdaptationClassifier": "uda_jax.estimator",
    "extract_features": "uda_jax.tasks.extraction",
    "Model": "uda_jax.inference.model",
    "load": "uda_jax.inference.model",
    "Predictions": "uda_jax.inference.predictions",
    "reverse_gradient": "uda_jax.losses.reversal",
    "train_and_evaluate": "uda_jax.run",
    "create_train_state": "uda_jax.training.own_loop",
    "make_train_step": "uda_jax.training.own_loop",
}


def __getattr__(name: str) -> Any:
    if name in ("analysis", "feature_space", "losses", "prototypes", "validators"):
        return importlib.import_module(f"uda_jax.{name}")
    if name in _MODULE_OF:
        return getattr(importlib.import_module(_MODULE_OF[name]), name)
    raise AttributeError(f"module 'uda_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
