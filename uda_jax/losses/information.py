"""The mutual information between images and their predicted classes."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import class_shares, log_probabilities, masked_rows, mean_of_rows

# Avoids the logarithm of zero for a class that no row predicts. Derivatives use the square of this value, so the square
# must not underflow in float32.
_LEAST_PROBABILITY = 1e-18
_LEAST_SHARE = 1e-4


def mutual_information(
    logits: ArrayLike,
    *,
    prior: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """The mutual information between a batch's rows and their predicted classes, in nats (SCDA's Eq. 7).

    With `p = softmax(logits)` and the entropy `H`:

        MI = H(mean_i p_i) − mean_i H(p_i)

    It is highest when each prediction is certain and the classes are used equally, so subtract it from the loss.
    With a prior `π`, the first term becomes `H(π) − KL(mean_i p_i ‖ π)`, which is highest when the mean prediction
    equals `π`. A uniform `π` gives the same value as no prior. Inside the logarithm, each `π_k` is raised to at least
    `1e-4 / classes`, so that a prior of 0 gives a finite loss.

    Args:
        logits: `[..., classes]`.
        prior: `[classes]`, the expected class frequencies, as counts or proportions. It gets no gradient.
        mask: `[...]`, true for real rows. With no real row the result is 0.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar. Without a prior, it lies between 0 and the logarithm of the number of classes.

    Example:
        >>> round(float(mutual_information(jnp.array([[99.0, 0.0], [0.0, 99.0]]))), 4)
        0.6931

    Reference:
        Li et al., "Semantic Concentration for Domain Adaptation", ICCV 2021.
    """
    logits, mask = masked_rows("logits", logits, "mask", mask)
    log_p = log_probabilities(logits)
    p = jnp.exp(log_p)
    mean_entropy = mean_of_rows(-jnp.sum(p * log_p, axis=-1), mask, axis_name)
    mean_p = mean_of_rows(p, mask, axis_name)
    information = -jnp.sum(mean_p * jnp.log(jnp.maximum(mean_p, _LEAST_PROBABILITY))) - mean_entropy
    if prior is None:
        return information
    shares = class_shares(prior, logits)
    log_shares = jnp.log(jnp.maximum(shares, _LEAST_SHARE / len(shares)))
    return information + jnp.sum((mean_p - shares * jnp.sum(mean_p)) * log_shares)
