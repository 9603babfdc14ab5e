"""Helpers that the losses share: shape checks, row masks, and reductions over devices.

A row is one vector along the last axis of an array, so a mask or the labels have the array's leading shape. Most losses
keep that shape. Those that need a matrix get it from `as_rows` or `whole_batch`, after the shapes have been checked.
"""

from collections.abc import Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# Stands in for log(0). Its exponential is 0 in every float type, and unlike -inf it gives no NaN when multiplied by 0.
LOG_ZERO = -1e4
# Avoids a division by zero when a zero vector is normalised. It is large enough that derivatives still fit in float32.
_LEAST_SQUARED_NORM = 1e-18


_Tree = TypeVar("_Tree")


def check_above_zero(name: str, value: object) -> None:
    """Raises an error if a Python number is not above 0. Arrays are not checked, because they may be traced."""
    if isinstance(value, int | float) and not value > 0:
        raise ValueError(f"{name} must be above 0, but is {value}.")


def check_same_shape(name: str, values: ArrayLike, other_name: str, other: jax.Array) -> None:
    shape = jnp.asarray(values).shape
    if shape != other.shape:
        raise ValueError(f"{name} must have the shape of {other_name}, {other.shape}, but has {shape}.")


def check_same_rows(name: str, values: ArrayLike, other_name: str, other: jax.Array) -> None:
    shape = jnp.asarray(values).shape
    if shape[:-1] != other.shape[:-1]:
        raise ValueError(f"{name} must have the leading shape of {other_name}, {other.shape[:-1]}, but has {shape}.")


def one_per_row(name: str, values: ArrayLike, matrix_name: str, matrix: jax.Array) -> jax.Array:
    """Checks that `values` has one entry for each row of `matrix`."""
    values = jnp.asarray(values)
    if values.shape != matrix.shape[:-1]:
        raise ValueError(
            f"{name} must have shape {matrix.shape[:-1]}, one entry for each row of {matrix_name}, "
            f"but has shape {values.shape}. The classes or features must be on the last axis of {matrix_name}."
        )
    return values


def masked_rows(
    name: str,
    rows: ArrayLike,
    mask_name: str,
    mask: ArrayLike | None,
    *,
    any_rank: bool = False,
    axes: str = "rows, ..., classes",
) -> tuple[jax.Array, jax.Array]:
    """Returns `rows` in at least float32 with its padding set to 0, and the mask as booleans.

    The padding is replaced before any arithmetic, because masking afterwards leaves a NaN in the gradient.
    """
    rows = jnp.asarray(rows)
    if rows.ndim == 0 or rows.shape[-1] == 0 or (rows.ndim == 1 and not any_rank):
        raise ValueError(f"{name} must have shape [{axes}], but has shape {rows.shape}.")
    rows = rows.astype(jnp.promote_types(rows.dtype, jnp.float32))
    if mask is None:
        return rows, jnp.ones_like(rows[..., 0], dtype=bool)
    mask = one_per_row(mask_name, mask, name, rows).astype(bool)
    return jnp.where(mask[..., None], rows, 0), mask


def masked_domains(
    kind: str, source: ArrayLike, target: ArrayLike, source_mask: ArrayLike | None, target_mask: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Applies `masked_rows` to `source_<kind>` and `target_<kind>`, and checks that they have the same width."""
    axes = "rows, ..., classes" if kind == "logits" else "rows, ..., width"
    source, source_mask = masked_rows(f"source_{kind}", source, "source_mask", source_mask, axes=axes)
    target, target_mask = masked_rows(f"target_{kind}", target, "target_mask", target_mask, axes=axes)
    if target.shape[-1] != source.shape[-1]:
        raise ValueError(
            f"target_{kind} must have the {source.shape[-1]} columns of source_{kind}, but has shape {target.shape}."
        )
    return source, target, source_mask, target_mask


def labelled_rows(rows: jax.Array, mask: jax.Array, labels: jax.Array, num_classes: int) -> tuple[jax.Array, jax.Array]:
    """Takes the result of `masked_rows`, and also masks the rows whose label is no class, such as -1 or 255."""
    labels = labels.astype(int)  # Masks for segmentation are often uint8, which cannot hold every number of classes.
    mask &= (labels >= 0) & (labels < num_classes)
    return jnp.where(mask[..., None], rows, 0), mask


def masked_weights(
    name: str, weights: ArrayLike | None, matrix_name: str, matrix: jax.Array, mask: jax.Array
) -> jax.Array:
    """Returns one weight for each row of `matrix`. The weights are 1 by default, and always 0 for padding."""
    if weights is None:
        return mask.astype(matrix.dtype)
    return jnp.where(mask, one_per_row(name, weights, matrix_name, matrix).astype(matrix.dtype), 0)


def class_shares(prior: ArrayLike | None, logits: jax.Array) -> jax.Array:
    """Returns `prior` normalised to sum to 1, or a uniform distribution if `prior` is None or all 0."""
    classes = logits.shape[-1]
    weights = jnp.ones(classes, logits.dtype) if prior is None else jnp.asarray(prior, logits.dtype)
    if weights.shape != (classes,):
        raise ValueError(f"prior must have shape {(classes,)}, one entry for each class, but has {weights.shape}.")
    weights = jax.lax.stop_gradient(jnp.where(jnp.any(weights > 0), weights, 1))
    return weights / jnp.sum(weights)


def log_probabilities(logits: jax.Array) -> jax.Array:
    """A log-softmax that stays finite when a class is ruled out with a logit of -inf."""
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(log_p < LOG_ZERO, LOG_ZERO, log_p)


def unbounded_log_probabilities(logits: jax.Array) -> jax.Array:
    """A log-softmax that replaces only -inf, so that a very wrong row still has a gradient in a cross-entropy."""
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(jnp.isneginf(log_p), LOG_ZERO, log_p)


def row_entropies(logits: jax.Array) -> jax.Array:
    """Returns the entropy of each row's softmax."""
    log_p = log_probabilities(logits)
    return -jnp.sum(jnp.exp(log_p) * log_p, axis=-1)


def directions(rows: jax.Array) -> jax.Array:
    """Scales each row to length 1."""
    return rows * jax.lax.rsqrt(jnp.maximum(jnp.sum(jnp.square(rows), axis=-1, keepdims=True), _LEAST_SQUARED_NORM))


def at_labels(rows: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns `rows[i, labels[i]]` for each `i`.

    Unlike indexing, this accepts out-of-range labels in padding rows, and arrays that are sharded over explicit mesh
    axes.
    """
    return jnp.sum(jnp.where(labels[..., None] == jnp.arange(rows.shape[-1]), rows, 0), axis=-1)


def global_rows(rows: jax.Array, axis_name: Hashable | None) -> jax.Array:
    """Gathers the rows of all devices, in the order of the devices."""
    return rows if axis_name is None else jax.lax.all_gather(rows, axis_name, tiled=True)


def global_sum(values: _Tree, axis_name: Hashable | None) -> _Tree:
    return values if axis_name is None else jax.lax.psum(values, axis_name)


def global_mean(total: jax.Array, count: jax.Array, axis_name: Hashable | None) -> jax.Array:
    """Sums `total` and `count` over the devices, and returns `total / count`, or 0 if the count is 0."""
    total, count = global_sum((total, count), axis_name)
    return total / jnp.maximum(count, 1)


def mean_of_rows(values: jax.Array, mask: jax.Array, axis_name: Hashable | None) -> jax.Array:
    """Averages `values`, `[...]` or `[..., width]`, over the real rows of all devices. With none, it returns 0."""
    real = mask if values.ndim == mask.ndim else mask[..., None]
    return global_mean(jnp.sum(jnp.where(real, values, 0), axis=tuple(range(mask.ndim))), jnp.sum(mask), axis_name)


def any_row(mask: jax.Array, axis_name: Hashable | None) -> jax.Array:
    """Returns whether any device has a real row."""
    return global_sum(jnp.sum(mask), axis_name) > 0


def centred(rows: jax.Array, mask: jax.Array) -> jax.Array:
    """Subtracts the mean of the real rows from each real row, and sets the padding to 0."""
    # The second pass removes the rounding error of the first. This matters when all rows are identical, because that
    # error is then the whole result.
    for _ in range(2):
        rows = jnp.where(mask[..., None], rows - mean_of_rows(rows, mask, None), 0)
    return rows


def as_rows(*arrays: jax.Array, mask: jax.Array) -> list[jax.Array]:
    """Returns the arrays and then the mask, with the mask's dimensions flattened into one in each."""
    return [unsharded(array).reshape(mask.size, *array.shape[mask.ndim :]) for array in (*arrays, mask)]


def whole_batch(*arrays: jax.Array, mask: jax.Array, axis_name: Hashable | None) -> list[jax.Array]:
    """Like `as_rows`, with the rows of all devices. Pass a loss that is computed from them to `replicated`."""
    return [global_rows(rows, axis_name) for rows in as_rows(*arrays, mask=mask)]


def whole_domains(
    source: jax.Array, target: jax.Array, source_mask: jax.Array, target_mask: jax.Array, axis_name: Hashable | None
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Applies `whole_batch` to each domain of the result of `masked_domains`."""
    source, source_mask = whole_batch(source, mask=source_mask, axis_name=axis_name)
    target, target_mask = whole_batch(target, mask=target_mask, axis_name=axis_name)
    return source, target, source_mask, target_mask


def replicated(value: jax.Array, axis_name: Hashable | None) -> jax.Array:
    """Tells `shard_map` that a value, which each device has computed separately, is the same on all devices."""
    return value if axis_name is None else jax.lax.pmean(value, axis_name)


def unsharded(rows: jax.Array) -> jax.Array:
    """Replicates an array that is sharded over explicit mesh axes, since JAX cannot pair or loop over such rows."""
    sharding = jax.typeof(rows).sharding
    if not any(sharding.spec):
        return rows
    return jax.sharding.reshard(rows, sharding.update(spec=jax.sharding.PartitionSpec()))
