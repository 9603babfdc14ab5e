"""The input to a domain discriminator, and the loss on its output."""

import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import check_same_rows, global_sum, masked_rows


def multilinear_map(
    features: ArrayLike,
    probabilities: ArrayLike,
    *,
    projections: tuple[ArrayLike, ArrayLike] | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """CDAN's input to the discriminator: each row's features `f`, conditioned on its prediction `p`.

        without projections:  flatten(p ⊗ f)
        with (A_f, A_p):      (f A_f) ⊙ (p A_p) / √m

    The gradient flows to both inputs. CDAN itself passes `stop_gradient(probabilities)`.

    Args:
        features: `[..., width]`.
        probabilities: `[..., classes]`.
        projections: `A_f`, `[width, m]`, and `A_p`, `[classes, m]`. CDAN draws their entries once, from N(0, 1).
        mask: `[...]`, true for real rows. The others give 0.
        axis_name: Has no effect. The rows are independent, so each device gets the values of its own rows.

    Returns:
        `[..., classes · width]`, ordered by class and then by feature. With projections, `[..., m]`.

    Example:
        >>> multilinear_map(jnp.array([[4.0, 8.0]]), jnp.array([[0.25, 0.75]])).tolist()
        [[1.0, 2.0, 3.0, 6.0]]

    Reference:
        Long et al., "Conditional Adversarial Domain Adaptation", NeurIPS 2018.
    """
    del axis_name
    features, mask = masked_rows("features", features, "mask", mask, axes="rows, ..., width")
    check_same_rows("probabilities", probabilities, "features", features)
    probabilities, _ = masked_rows("probabilities", probabilities, "mask", mask)
    width, classes = features.shape[-1], probabilities.shape[-1]
    if projections is None:
        return (probabilities[..., None] * features[..., None, :]).reshape(*mask.shape, classes * width)
    shapes = [jnp.shape(projection) for projection in projections]
    size = shapes[0][-1] if shapes and shapes[0] else 0
    if shapes != [(width, size), (classes, size)]:
        raise ValueError(f"projections must have the shapes [{width}, m] and [{classes}, m], but have {shapes}.")
    return jnp.matmul(features, projections[0]) * jnp.matmul(probabilities, projections[1]) / math.sqrt(size)


def domain_cross_entropy(
    source_scores: ArrayLike,
    target_scores: ArrayLike,
    *,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """A domain discriminator's binary cross-entropy, in which both domains count the same whatever their sizes.

    With the scores `u` and the weights `w`, whose sums in the divisors are held constant:

        L = ½ Σ_source w_i softplus(−u_i) / Σ_source w_i + ½ Σ_target w_j softplus(u_j) / Σ_target w_j

    The discriminator should minimise this loss and the feature extractor should maximise it, so compute the scores
    from `reverse_gradient(features)`.

    Args:
        source_scores: `[...]`, the discriminator's logits for "source". Further dimensions may hold the logits of
            several discriminators, whose cross-entropies are averaged.
        target_scores: `[...]`, also logits for "source".
        source_weights: At least 0, and 1 by default. In the numerator they keep their gradient. They have the shape of
            the scores or of their first dimensions, such as one weight for each pixel or for each image.
        target_weights: The same for the target.
        source_mask: True for real rows. It too has the shape of the scores or of their first dimensions.
        target_mask: The same for the target.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar: log 2 at chance, and 0 if either domain has no real row with a weight above 0.

    Example:
        >>> round(float(domain_cross_entropy(jnp.zeros(3), jnp.zeros(5))), 4)
        0.6931

    Reference:
        Ganin and Lempitsky, "Unsupervised Domain Adaptation by Backpropagation", ICML 2015. The weights follow Long
        et al., "Conditional Adversarial Domain Adaptation", NeurIPS 2018.
    """
    source, has_source = _mean_of_domain("source", source_scores, source_weights, source_mask, axis_name)
    target, has_target = _mean_of_domain("target", target_scores, target_weights, target_mask, axis_name)
    return jnp.where(has_source & has_target, (source + target) / 2, 0)


def _mean_of_domain(
    domain: str, given_scores: ArrayLike, weights: ArrayLike | None, mask: ArrayLike | None, axis_name: Hashable | None
) -> tuple[jax.Array, jax.Array]:
    """Returns one domain's weighted mean cross-entropy, and whether any of its rows has a weight above 0."""
    name, scores = f"{domain}_scores", jnp.asarray(given_scores)
    if scores.ndim == 0 or 0 in scores.shape[1:]:
        raise ValueError(f"{name} must have shape [rows] or [rows, ...], but has shape {scores.shape}.")

    def for_each_score(kind: str, given: ArrayLike | None) -> jax.Array:
        if given is None:
            return jnp.ones_like(scores)
        values = jnp.asarray(given)
        if values.ndim == 0 or values.shape != scores.shape[: values.ndim]:
            raise ValueError(
                f"{domain}_{kind} must have the shape of {name}, {scores.shape}, or of its first dimensions, "
                f"but has shape {values.shape}."
            )
        return jnp.expand_dims(values, range(values.ndim, scores.ndim)) * jnp.ones_like(scores)

    scores = scores.astype(jnp.promote_types(scores.dtype, jnp.float32))
    mask = for_each_score("mask", mask).astype(bool)
    scores, weights = jnp.where(mask, scores, 0), jnp.where(mask, for_each_score("weights", weights), 0)
    costs = jax.nn.softplus(-scores if domain == "source" else scores)
    total, weight = global_sum((jnp.sum(weights * costs), jax.lax.stop_gradient(jnp.sum(weights))), axis_name)
    return total / jnp.where(weight == 0, 1, weight), weight != 0
