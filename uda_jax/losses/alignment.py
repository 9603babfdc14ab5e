"""The distance between two domains' prototypes."""

from collections.abc import Hashable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from uda_jax.losses.rows import global_mean, global_sum, masked_rows


def prototype_alignment(
    source_prototypes: ArrayLike,
    target_prototypes: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    reduction: Literal["sum", "mean"] = "sum",
    axis_name: Hashable | None = None,
) -> jax.Array:
    """The squared distance between each class's two prototypes (PFAN's Eq. 9).

        L = Σ_k ‖source_prototypes[k] − target_prototypes[k]‖²

    Args:
        source_prototypes: `[..., classes, width]`.
        target_prototypes: `[..., classes, width]`.
        mask: `[..., classes]`, true for the classes to include. If there are none, the result is 0.
        reduction: `"sum"` as above, or `"mean"` over those classes and the width, as in MSTN's code. The sum grows
            with the number of classes and the width, and can easily become much larger than a cross-entropy.
        axis_name: The axis of `shard_map` or `pmap` over which the *classes* are split. Leave it out for prototypes
            that are replicated on every device, such as those from `uda_jax.prototypes`.

    Returns:
        A scalar.

    Example:
        >>> float(prototype_alignment(jnp.array([[0.0, 0.0], [1.0, 1.0]]), jnp.array([[3.0, 4.0], [1.0, 2.0]])))
        26.0

    Reference:
        Chen et al., "Progressive Feature Alignment for Unsupervised Domain Adaptation", CVPR 2019.
    """
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean', but is {reduction!r}.")
    source, counted = masked_rows("source_prototypes", source_prototypes, "mask", mask, axes="..., classes, width")
    if jnp.shape(target_prototypes) != source.shape:
        raise ValueError(
            f"target_prototypes must have shape {source.shape}, as source_prototypes has, "
            f"but has shape {jnp.shape(target_prototypes)}."
        )
    target, _ = masked_rows("target_prototypes", target_prototypes, "mask", mask)
    total = jnp.sum(jnp.square(source - target))
    if reduction == "sum":
        return global_sum(total, axis_name)
    return global_mean(total, jnp.sum(counted), axis_name) / source.shape[-1]
