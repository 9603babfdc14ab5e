"""Gradient reversal."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

Tree = TypeVar("Tree")


@jax.custom_vjp
def reverse_gradient(x: Tree, scale: ArrayLike = 1.0) -> Tree:
    """Returns `x`, and multiplies the gradient that flows back through it by `-scale`.

    Args:
        x: An array, or any pytree of arrays.
        scale: A scalar. It may be traced, so changing it causes no recompilation. Its own gradient is zero.

    Example:
        >>> float(jax.grad(lambda x: 3 * reverse_gradient(x, scale=0.5))(1.0))
        -1.5

    Reference:
        Ganin and Lempitsky, "Unsupervised Domain Adaptation by Backpropagation", ICML 2015.
    """
    if jnp.ndim(scale) != 0:
        raise ValueError(f"scale must be a scalar, but has shape {jnp.shape(scale)}.")
    return x


def _forward(x: Any, scale: ArrayLike) -> tuple[Any, ArrayLike]:
    return reverse_gradient(x, scale), scale


def _backward(scale: jax.Array, cotangents: Any) -> tuple[Any, None]:
    def reverse(cotangent: jax.Array) -> jax.Array:
        if cotangent.dtype == jax.dtypes.float0:  # An integer leaf, which has no gradient.
            return cotangent
        return (-cotangent * scale).astype(cotangent.dtype)

    return jax.tree.map(reverse, cotangents), None


reverse_gradient.defvjp(_forward, _backward)
