"""Operations that take the arrays of NumPy and of JAX alike.

With NumPy, this package starts at once, because nothing is compiled. With JAX, the same code runs inside a round of
training, inside an exported model, and under `jax.grad` when its numbers are fitted.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any  # An array of NumPy or of JAX. A union of their types would reject most arithmetic.
State = TypeVar("State")

_ROWS_AT_ONCE = 256


def namespace(*arrays: Array) -> ModuleType:
    return jnp if any(isinstance(array, jax.Array) for array in jax.tree.leaves(arrays)) else np


def unit(rows: Array) -> Array:
    """Scales each row to length 1."""
    return rows / ((rows * rows).sum(axis=-1, keepdims=True) + 1e-12) ** 0.5


def mean_row(rows: Array) -> Array:
    return rows.mean(axis=0, keepdims=True)


def one_hot(labels: Array, num_classes: int) -> Array:
    return (labels[:, None] == np.arange(num_classes)[None]).astype(np.float32)


def softmax(logits: Array) -> Array:
    # Without the lower limit, NumPy would compute with subnormal numbers, which is very slow.
    odds = namespace(logits).exp((logits - logits.max(axis=1, keepdims=True)).clip(min=-30))
    return odds / odds.sum(axis=1, keepdims=True)


def sigmoid(logits: Array) -> Array:
    return 1 / (1 + namespace(logits).exp(-logits.clip(-30, 30)))


def margin(scores: Array, classes: Array | None = None) -> Array:
    """How far each row's score for its class lies above its best other score. The default is the best class."""
    xp = namespace(scores)
    is_chosen = xp.arange(scores.shape[1])[None] == (scores.argmax(axis=1) if classes is None else classes)[:, None]
    return xp.where(is_chosen, scores, 0).sum(axis=1) - xp.where(is_chosen, -1e4, scores).max(axis=1)


def top_k(values: Array, count: int) -> tuple[Array, Array]:
    """The largest values of each row in falling order, and their positions."""
    if namespace(values) is jnp:
        return jax.lax.top_k(values, count)
    found = np.argpartition(values, -count, axis=1)[:, -count:]
    found = np.take_along_axis(found, np.take_along_axis(-values, found, axis=1).argsort(axis=1), axis=1)
    return np.take_along_axis(values, found, axis=1), found


def repeat(count: int, step: Callable[[State], State], state: State) -> State:
    if namespace(state) is jnp:
        return jax.lax.fori_loop(0, count, lambda _, state: step(state), state)
    for _ in range(count):
        state = step(state)
    return state


def in_blocks(function: Callable[[Array], tuple[Array, ...]], rows: Array) -> tuple[Array, ...]:
    """Applies `function` to a few rows at a time, which limits its memory."""
    if namespace(rows) is jnp:
        return jax.lax.map(lambda row: tuple(part[0] for part in function(row[None])), rows, batch_size=_ROWS_AT_ONCE)
    blocks = (function(rows[start : start + _ROWS_AT_ONCE]) for start in range(0, len(rows), _ROWS_AT_ONCE))
    return tuple(map(np.concatenate, zip(*blocks, strict=True)))
