"""Losses that measure how certain a batch's predictions are, and how evenly they use the classes."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import any_row, class_shares, masked_rows, masked_weights, mean_of_rows, row_entropies


def entropy(
    logits: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """The mean entropy of a batch's predictions, in nats.

    With `p = softmax(logits)`:

        L = mean_i weights_i · H(p_i),    H(p) = −Σ_k p_k log p_k

    Args:
        logits: `[..., classes]`.
        weights: `[...]`, 1 by default. They keep their gradient, and the divisor stays the number of real rows.
        mask: `[...]`, true for real rows. With no real row the result is 0.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar.

    Example:
        >>> round(float(entropy(jnp.zeros((3, 2)))), 4)
        0.6931

    Reference:
        Grandvalet and Bengio, "Semi-supervised Learning by Entropy Minimization", NeurIPS 2004.
    """
    logits, mask = masked_rows("logits", logits, "mask", mask)
    weights = masked_weights("weights", weights, "logits", logits, mask)
    return mean_of_rows(weights * row_entropies(logits), mask, axis_name)


def certainty(logits: ArrayLike, *, mask: ArrayLike | None = None, axis_name: Hashable | None = None) -> jax.Array:
    """Returns how certain each prediction is. CDAN+E and MCC give each row the weight `1 + certainty`.

        certainty = exp(−H(softmax(logits)))

    Args:
        logits: `[..., classes]`. They get a gradient.
        mask: `[...]`, true for real rows. The others give 0.
        axis_name: Has no effect. The rows are independent, so each device gets the values of its own rows.

    Returns:
        `[...]`, from `1 / classes` for a uniform prediction up to 1.

    Example:
        >>> [round(value, 4) for value in certainty(jnp.array([[0.0, 0.0], [99.0, 0.0]])).tolist()]
        [0.5, 1.0]

    Reference:
        Long et al., "Conditional Adversarial Domain Adaptation", NeurIPS 2018.
    """
    del axis_name
    logits, mask = masked_rows("logits", logits, "mask", mask, any_rank=True)
    return jnp.where(mask, jnp.exp(-row_entropies(logits)), 0)


def class_imbalance(
    logits: ArrayLike,
    *,
    prior: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """MCD's balance term, which grows when a batch's predictions neglect a class.

    With `p = softmax(logits)`, and `π` the prior, normalised to sum to 1 and uniform by default:

        L = −Σ_k π_k log(mean_i p_ik + 1e-6)

    Args:
        logits: `[..., classes]`.
        prior: `[classes]`, the expected class frequencies, as counts or proportions. It gets no gradient.
        mask: `[...]`, true for real rows. With no real row the result is 0.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar. Its minimum is about the entropy of `π`, and is reached when the mean prediction equals `π`.

    Example:
        >>> round(float(class_imbalance(jnp.array([[99.0, 0.0], [0.0, 99.0]]))), 4)
        0.6931

    Reference:
        Saito et al., "Maximum Classifier Discrepancy for Unsupervised Domain Adaptation", CVPR 2018.
    """
    logits, mask = masked_rows("logits", logits, "mask", mask)
    shares = mean_of_rows(jax.nn.softmax(logits), mask, axis_name)
    return jnp.where(any_row(mask, axis_name), -jnp.sum(class_shares(prior, logits) * jnp.log(shares + 1e-6)), 0)
