"""Reference values and gradients from other implementations, for checking our losses.

reference.json was computed in float64 with the code of BIT-DA/SCDA (commit fcce149), thuml/Transfer-Learning-Library
(c4aa59e) and KevinMusgrave/pytorch-adapt (1366df7).
"""

import importlib.resources
import json
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from uda_jax import losses

# One reference case. It has the name of a `function`, its `args` and `kwargs`, the expected `value`, and the expected
# `grads`, keyed by the position of the argument.
Case = dict[str, Any]


def reference_cases() -> list[Case]:
    return json.loads(importlib.resources.files(losses).joinpath("reference.json").read_bytes())["cases"]


def value_and_gradients(case: Case, dtype: DTypeLike = jnp.float32) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """Computes our loss's value and gradients for a case, with the floating-point inputs cast to `dtype`."""

    def total(*arguments: jax.Array) -> tuple[jax.Array, jax.Array]:
        value = jnp.asarray(getattr(losses, case["function"])(*arguments, **case["kwargs"]))
        return value.sum(), value

    arrays = map(jnp.asarray, case["args"])
    arguments = [array.astype(dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array for array in arrays]
    gradients, value = jax.jit(jax.grad(total, tuple(map(int, case["grads"])), has_aux=True))(*arguments)
    return value, gradients
