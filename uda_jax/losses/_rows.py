"""What the losses share: shape checks, row masks, and reductions over devices."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# Its exponential is 0 in every float type, and unlike -inf it can be multiplied by 0.
_LOG_ZERO = -1e4


def one_per_row(name: str, values: ArrayLike, matrix_name: str, matrix: jax.Array) -> jax.Array:
    """Checks that `values` has one entry for each row of `matrix`."""
    values = jnp.asarray(values)
    if values.shape != matrix.shape[:-1]:
        raise ValueError(
            f"{name} must have shape {matrix.shape[:-1]}, one entry for each row of {matrix_name}, "
            f"but has shape {values.shape}."
        )
    return values


def masked_rows(
    name: str,
    rows: ArrayLike,
    mask_name: str,
    mask: ArrayLike | None,
    *,
    any_rank: bool = False,
    axes: str = "rows, classes",
) -> tuple[jax.Array, jax.Array]:
    """Returns `rows` in at least float32 with its padding set to 0, and the mask as booleans.

    The padding is replaced before any arithmetic, because masking afterwards leaves a NaN in the gradient.
    """
    rows = jnp.asarray(rows)
    if rows.ndim == 0 or rows.shape[-1] == 0 or (rows.ndim != 2 and not any_rank):
        raise ValueError(f"{name} must have shape [{axes}], but has shape {rows.shape}.")
    rows = rows.astype(jnp.promote_types(rows.dtype, jnp.float32))
    if mask is None:
        return rows, jnp.ones_like(rows[..., 0], dtype=bool)
    mask = one_per_row(mask_name, mask, name, rows).astype(bool)
    return jnp.where(mask[..., None], rows, 0), mask


def log_probabilities(logits: jax.Array) -> jax.Array:
    """A log-softmax that stays finite when a class is ruled out with a logit of -inf."""
    return jnp.maximum(jax.nn.log_softmax(logits), _LOG_ZERO)


def global_rows(rows: jax.Array, axis_name: Hashable | None) -> jax.Array:
    """The rows of every device, in the devices' order."""
    return rows if axis_name is None else jax.lax.all_gather(rows, axis_name, tiled=True)


def global_sum(values: Any, axis_name: Hashable | None) -> Any:
    return values if axis_name is None else jax.lax.psum(values, axis_name)


def global_mean(total: jax.Array, count: jax.Array, axis_name: Hashable | None) -> jax.Array:
    """`total / count`, each summed over the devices; 0 when nothing was counted."""
    total, count = global_sum((total, count), axis_name)
    return total / jnp.maximum(count, 1)


def unsharded(rows: jax.Array) -> jax.Array:
    """Replicates an array that is split over explicit mesh axes, where JAX refuses to pair or loop over its rows."""
    sharding = jax.typeof(rows).sharding
    if not any(sharding.spec):
        return rows
    return jax.sharding.reshard(rows, sharding.update(spec=jax.sharding.PartitionSpec()))
