"""Maximum mean discrepancies between two domains."""

import functools
from collections.abc import Hashable, Sequence
from typing import Literal

import jax
from jax.typing import ArrayLike

from uda_jax.losses.estimators import pairs_for
from uda_jax.losses.kernels import SCALES, bandwidth_for, gaussians
from uda_jax.losses.rows import check_above_zero, check_same_rows, masked_domains, replicated, whole_domains
from uda_jax.losses.sampling import NUM_PAIRS


def maximum_mean_discrepancy(
    source_features: ArrayLike,
    target_features: ArrayLike,
    *,
    scales: Sequence[float] = SCALES,
    bandwidth: ArrayLike | None = None,
    estimator: Literal["quadratic", "linear"] = "quadratic",
    key: jax.Array | None = None,
    num_pairs: int = NUM_PAIRS,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """DAN's loss: an unbiased estimate of the squared maximum mean discrepancy, MMD, with several Gaussian kernels.

    With source rows `s`, target rows `t`, and `i′` the next real row after `i` (the first row follows the last):

        k(x, y) = Σ_scale exp(−‖x − y‖² / (2 · scale · bandwidth))
        quadratic = mean_{i≠j} k(s_i, s_j) + mean_{i≠j} k(t_i, t_j) − 2 mean_ij k(s_i, t_j)
        linear = mean_i [k(s_i, s_i′) + k(t_i, t_i′) − k(s_i, t_i′) − k(s_i′, t_i)]

    Args:
        source_features: `[..., width]`.
        target_features: `[..., width]`.
        scales: One factor of the bandwidth for each kernel, above 0.
        bandwidth: A squared distance, above 0. By default the mean over all ordered pairs of the two domains' pooled
            rows, each row with itself included. That mean is held constant.
        estimator: `"quadratic"`, or the noisier `"linear"`, which needs two batches of the same shape. If their masks
            leave `n` and `m` rows, it uses only the first `min(n, m)` of each.
        key: A random key. With it, the result is an unbiased estimate of the quadratic one, from a sample of pairs.
        num_pairs: The number of pairs to draw from each domain.
        source_mask: `[...]`, true for real rows.
        target_mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar, which can be negative. It is 0 if either domain has too few real rows: the quadratic estimate needs
        two, the linear one needs one.

    Example:
        >>> import jax.numpy as jnp
        >>> float(maximum_mean_discrepancy(jnp.zeros((2, 1)), jnp.full((3, 1), 99.0), scales=[1], bandwidth=1.0))
        2.0

    Reference:
        Long et al., "Learning Transferable Features with Deep Adaptation Networks", ICML 2015.
    """
    source, target, source_mask, target_mask = whole_domains(
        *masked_domains("features", source_features, target_features, source_mask, target_mask), axis_name
    )
    pairs = pairs_for(estimator, source_mask, target_mask, key, num_pairs)
    kernel = functools.partial(
        gaussians, scales=scales, bandwidth=bandwidth_for((source, target), pairs.masks, bandwidth)
    )
    return replicated(pairs.estimate(kernel, [pairs.pool(source, target)]), axis_name)


def joint_maximum_mean_discrepancy(
    source_features: ArrayLike,
    source_logits: ArrayLike,
    target_features: ArrayLike,
    target_logits: ArrayLike,
    *,
    scales: Sequence[float] = SCALES,
    probability_width: float = 0.92,
    estimator: Literal["quadratic", "linear"] = "quadratic",
    key: jax.Array | None = None,
    num_pairs: int = NUM_PAIRS,
    source_mask: ArrayLike | None = None,
    target_mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """JAN's loss: `maximum_mean_discrepancy` between the joint distributions of features and predictions.

    With that function's kernel `k` on the features `f`, and `p = softmax(logits)`, the kernel of two rows is

        k(f_i, f_j) · exp(−‖p_i − p_j‖² / (2 · probability_width²))

    Args:
        source_features: `[..., width]`.
        source_logits: `[..., classes]`. They get a gradient too.
        target_features: `[..., width]`.
        target_logits: `[..., classes]`.
        scales: As in `maximum_mean_discrepancy`, with its default bandwidth.
        probability_width: The standard deviation of the kernel on predictions, above 0.
        estimator: As in `maximum_mean_discrepancy`.
        key: A random key. With it, the result is an unbiased estimate of the quadratic one, from a sample of pairs.
        num_pairs: The number of pairs to draw from each domain.
        source_mask: `[...]`, true for real rows.
        target_mask: `[...]`, true for real rows.
        axis_name: The axis of `shard_map` or `pmap` over which the rows are split.

    Returns:
        A scalar, which can be negative; 0 if either domain has too few real rows for the estimator.

    Example:
        >>> import jax.numpy as jnp
        >>> features, logits = jnp.ones((2, 3)), jnp.array([[99.0, 0.0], [99.0, 0.0]])
        >>> round(float(joint_maximum_mean_discrepancy(features, logits, features, -logits)), 2)
        6.93

    Reference:
        Long et al., "Deep Transfer Learning with Joint Adaptation Networks", ICML 2017.
    """
    source, target, source_mask, target_mask = masked_domains(
        "features", source_features, target_features, source_mask, target_mask
    )
    check_same_rows("source_logits", source_logits, "source_features", source)
    check_same_rows("target_logits", target_logits, "target_features", target)
    check_above_zero("probability_width", probability_width)
    source_logits, target_logits, _, _ = whole_domains(
        *masked_domains("logits", source_logits, target_logits, source_mask, target_mask), axis_name
    )
    source, target, source_mask, target_mask = whole_domains(source, target, source_mask, target_mask, axis_name)
    pairs = pairs_for(estimator, source_mask, target_mask, key, num_pairs)
    probabilities = jax.nn.softmax(pairs.pool(source_logits, target_logits))
    bandwidth = bandwidth_for((source, target), pairs.masks)

    def kernel(of_features: jax.Array, of_probabilities: jax.Array) -> jax.Array:
        return gaussians(of_features, scales, bandwidth) * gaussians(of_probabilities, [1], probability_width**2)

    return replicated(pairs.estimate(kernel, [pairs.pool(source, target), probabilities]), axis_name)
