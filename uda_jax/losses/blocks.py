"""Work on all pairs of rows, a block of rows at a time, so that memory grows with the rows and not with their pairs."""

import functools
from collections.abc import Callable

import jax

# On a CPU, a block should fit in the processor's cache.
_CPU_BLOCK_ENTRIES = 2**19
# An accelerator would be idle between small blocks, so its limits are set by memory instead. A block has several arrays
# with one number for each pair. An array with several entries for each pair is summed at once, and so need not be
# stored. If the compiler does store it, it takes at most 512 MiB.
_ACCELERATOR_BLOCK_PAIRS = 2**22
_ACCELERATOR_BLOCK_ENTRIES = 2**27


def map_in_blocks(
    function: Callable[..., jax.Array], *arrays: jax.Array, partners: int, entries_per_pair: int = 1
) -> jax.Array:
    """Returns `jax.vmap(function)(*arrays)`, for a function that compares one row with many others.

    If the pairs do not fit in one block, the backward pass computes each block again instead of storing it.

    Args:
        function: Takes one row of each array.
        arrays: They have the same number of rows.
        partners: The number of rows with which `function` compares its row.
        entries_per_pair: How many numbers it computes for each of those.
    """
    entries = max(1, partners * entries_per_pair)

    def in_blocks(block_rows: int) -> jax.Array:
        if len(arrays[0]) <= block_rows:
            return jax.vmap(function)(*arrays)
        return jax.lax.map(jax.checkpoint(lambda row: function(*row)), arrays, batch_size=max(1, block_rows))

    on_cpu = _CPU_BLOCK_ENTRIES // entries
    if len(arrays[0]) <= on_cpu:
        return in_blocks(on_cpu)
    elsewhere = min(_ACCELERATOR_BLOCK_PAIRS // max(1, partners), _ACCELERATOR_BLOCK_ENTRIES // entries)
    return jax.lax.platform_dependent(
        cpu=functools.partial(in_blocks, on_cpu), default=functools.partial(in_blocks, elsewhere)
    )
