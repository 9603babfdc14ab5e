"""Applying a network to every image of a domain, exactly once."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

ROWS_PER_DEVICE = 32


class RowMapper:
    """Maps `function(variables, rows)` over inputs of any length, in chunks of one shape that all devices share."""

    def __init__(self, function: Callable[[Any, jax.Array], Any], by_rows: NamedSharding) -> None:
        self._by_rows = by_rows
        self._chunk = ROWS_PER_DEVICE * by_rows.num_devices
        self._on_rows = jax.jit(function)
        self._on_indices = jax.jit(lambda variables, inputs, indices: function(variables, inputs[indices]))

    def __call__(self, variables: Any, inputs: Any, on_rows_done: Callable[[int], Any] = lambda count: None) -> Any:
        """Returns `function`'s pytree with a row for each of `inputs`, which are on the host or on every device."""
        chunks: list[Any] = []
        for start in range(0, len(inputs), self._chunk):
            # The last chunk is filled up with the last row, whose copies are cut off below.
            indices = np.minimum(np.arange(start, start + self._chunk, dtype=np.int32), len(inputs) - 1)
            if isinstance(inputs, jax.Array):
                chunks.append(self._on_indices(variables, inputs, jax.device_put(indices, self._by_rows)))
            else:
                chunks.append(self._on_rows(variables, jax.device_put(inputs[indices], self._by_rows)))
            if len(chunks) > 1:  # Fetching the chunk before keeps the devices busy, and no more than two on them.
                chunks[-2] = jax.device_get(chunks[-2])
            on_rows_done(min(self._chunk, len(inputs) - start))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(inputs)], *chunks)
