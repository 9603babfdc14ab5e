"""MCC's loss, which measures how much a batch's predictions confuse one class with another."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.entropies import certainty
from uda_jax.losses.rows import any_row, check_above_zero, class_shares, masked_rows, mean_of_rows

# Avoids a division by zero for a class that no row predicts. Derivatives use the square of this value, so the square
# must not underflow in float32.
_LEAST_MASS = 1e-12


def minimum_class_confusion(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 2.5,
    prior: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """MCC's loss: the mean share of a class's probability mass that it has in common with other classes.

    With `p = softmax(logits / T)` and the weights `w_i = 1 + exp(−H(p_i))`, which are held constant:

        M_jk = Σ_i w_i p_ij p_ik
        L = 1 − Σ_j π_j M_jj / Σ_k M_jk

    `π` is the prior, normalised to sum to 1. By default it is uniform, so the loss encourages predictions of every
    class, including a class that is absent from the target.

    Args:
        logits: `[..., classes]`, of the target.
        temperature: `T`, above 0.
        prior: `[classes]`, the expected class frequencies, as counts or proportions. It gets no gradient.
        mask: `[...]`, true for real rows. With no real row the result is 0.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar between 0 and 1. Uniform predictions give `1 − 1 / classes`.

    Example:
        >>> round(float(minimum_class_confusion(jnp.zeros((3, 4)))), 4)
        0.75

    Reference:
        Jin et al., "Minimum Class Confusion for Versatile Domain Adaptation", ECCV 2020.
    """
    logits, mask = masked_rows("logits", logits, "mask", mask)
    check_above_zero("temperature", temperature)
    logits = logits / temperature
    p = jax.nn.softmax(logits)
    weighted = jax.lax.stop_gradient(1 + certainty(logits))[..., None] * p
    # Each p_i sums to 1, so the diagonal and the row sums of M can be computed without building M.
    diagonal, mass = mean_of_rows(weighted * p, mask, axis_name), mean_of_rows(weighted, mask, axis_name)
    purity = jnp.sum(class_shares(prior, logits) * diagonal / jnp.maximum(mass, _LEAST_MASS))
    return jnp.where(any_row(mask, axis_name), 1 - purity, 0)
