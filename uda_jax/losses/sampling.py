"""Random pairs of rows, from which the pairwise losses estimate their value when there are too many pairs to visit."""

import numbers

import jax
import jax.numpy as jnp

NUM_PAIRS = 8192

_CHUNK = 32  # Members are counted in chunks of this many rows, which is much faster than sorting or numbering them all.


def can_draw(num_pairs: int, *masks: jax.Array) -> bool:
    """Checks `num_pairs`, and returns whether each of the batches has rows to draw."""
    if not isinstance(num_pairs, numbers.Integral) or num_pairs < 1:
        raise ValueError(
            f"num_pairs must be a Python integer of at least 1, but is {num_pairs}. Under jit, make it static."
        )
    return all(mask.size for mask in masks)


def draw_groups(key: jax.Array, weights: jax.Array, count: int) -> jax.Array:
    """Returns `count` indices of `weights`. Each index occurs in proportion to its weight, rounded at random."""
    ends = jnp.cumsum(weights)
    points = (jnp.arange(count) + jax.random.uniform(key)) / count * ends[-1]
    # Rounding can put a point at the very end, which must not select a group with no weight.
    last = jnp.max(jnp.where(weights > 0, jnp.arange(len(weights)), 0))
    return jnp.minimum(jnp.sum(points[:, None] >= ends, axis=1), last)


def draw_pairs(key: jax.Array, members: jax.Array, groups: jax.Array, *, distinct: bool) -> jax.Array:
    """Draws two members of each of the given groups, with equal probabilities.

    Args:
        key: A random key.
        members: `[groups, rows]`, true where a row belongs to a group.
        groups: `[pairs]`, the group from which to draw each pair.
        distinct: Whether the two must be different rows. If not, they are independent.

    Returns:
        The rows' indices, `[2, pairs]`. If a group has too few members, its indices are valid but have no meaning.
    """
    num_groups, rows = members.shape
    chunks = jnp.pad(members, ((0, 0), (0, -rows % _CHUNK))).reshape(-1, _CHUNK)
    counts = jnp.sum(chunks, axis=1)
    ends, sizes = jnp.cumsum(counts), jnp.sum(counts.reshape(num_groups, -1), axis=1)

    def member(rank: jax.Array) -> jax.Array:
        rank += (jnp.cumsum(sizes) - sizes)[groups]
        chunk = jnp.minimum(jnp.searchsorted(ends, rank, side="right", method="scan_unrolled"), len(chunks) - 1)
        offset = jnp.argmax(jnp.cumsum(chunks[chunk], axis=1) > (rank - (ends - counts)[chunk])[:, None], axis=1)
        return jnp.minimum(chunk % (len(chunks) // num_groups) * _CHUNK + offset, rows - 1)

    first_key, second_key = jax.random.split(key)
    first = jax.random.randint(first_key, groups.shape, 0, sizes[groups])
    second = jax.random.randint(second_key, groups.shape, 0, sizes[groups] - int(distinct))
    return jax.vmap(member)(jnp.stack([first, second + (second >= first) if distinct else second]))


def draw_real_pairs(key: jax.Array, mask: jax.Array, count: int, *, distinct: bool) -> jax.Array:
    """Like `draw_pairs`, with the real rows as the only group."""
    return draw_pairs(key, mask[None], jnp.zeros(count, int), distinct=distinct)
