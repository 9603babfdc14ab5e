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
        """Returns `function`'s pytree with a row for each of `inputs`, which are on the disk or on every device."""
        return jax.tree.map(lambda rows: rows[: len(inputs)], self.padded(variables, inputs, on_rows_done))

    def padded(self, variables: Any, inputs: Any, on_rows_done: Callable[[int], Any] = lambda count: None) -> Any:
        """The same, filled up with copies of the last row to a length that the devices divide."""
        starts = range(0, len(inputs), self._chunk)
        chunk = self._start(variables, inputs, 0)
        outputs = jax.tree.map(lambda rows: np.empty((len(starts) * len(rows), *rows.shape[1:]), rows.dtype), chunk)
        for start in starts:
            # Starting the next chunk before fetching this one keeps the devices busy, and no more than two on them.
            following = None if start == starts[-1] else self._start(variables, inputs, start + self._chunk)
            for whole, rows in zip(jax.tree.leaves(outputs), jax.tree.leaves(chunk), strict=True):
                whole[start : start + self._chunk] = rows
            on_rows_done(min(self._chunk, len(inputs) - start))
            chunk = following
        return outputs

    def _start(self, variables: Any, inputs: Any, start: int) -> Any:
        indices = np.minimum(np.arange(start, start + self._chunk, dtype=np.int32), len(inputs) - 1)
        if isinstance(inputs, jax.Array):
            return self._on_indices(variables, inputs, jax.device_put(indices, self._by_rows))
        return self._on_rows(variables, jax.device_put(inputs[indices], self._by_rows))
