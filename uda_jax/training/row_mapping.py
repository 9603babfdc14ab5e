"""Applies a network to every image of a domain exactly once."""

import contextlib
import os
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from uda_jax.data.rows import Rows
from uda_jax.models.layers import Variables

ROWS_PER_DEVICE = 32
_ROWS_PER_CORE = 4

Tree = TypeVar("Tree")  # A pytree of arrays.


def to_devices(rows: np.ndarray | Rows, sharding: NamedSharding) -> jax.Array:
    """Puts `rows` on the devices, reading only the rows that this process's devices hold.

    Unlike `jax.device_put`, this does not communicate with the other processes.
    """
    return jax.make_array_from_callback(rows.shape, sharding, lambda index: rows[index[0] if index else ...])


def for_inference(variables: Variables, precision: str) -> Variables:
    """Puts a transformer's variables on the device, and rounds the kernels to `precision` once for all calls."""

    def rounded(path: KeyPath, array: np.ndarray) -> np.ndarray:
        return array.astype(jnp.dtype(precision), copy=False) if path[-1].key == "kernel" else array

    return jax.device_put(jax.tree.map_with_path(rounded, variables))


def map_on_cores(
    function: Callable[[Variables, np.ndarray], object],
    variables: Variables,
    inputs: np.ndarray | Rows,
    on_rows_done: Callable[[int], object] = lambda count: None,
) -> Any:
    """Applies a jitted `function(variables, rows)` to a few rows at a time, with one call on each core of the CPU.

    For a transformer this is faster than one large batch, whose activations do not fit the CPU's cache, and whose
    smaller operations XLA runs on a single core.
    """

    def outputs_from(start: int) -> object:
        indices = np.minimum(np.arange(start, start + _ROWS_PER_CORE), len(inputs) - 1)
        return jax.tree.map(np.array, function(variables, inputs[indices]))

    starts = range(0, len(inputs), _ROWS_PER_CORE)
    chunks = []
    # Closing the results cancels the calls that have not begun, so an interrupted run stops at once.
    with (
        ThreadPoolExecutor(_cores()) as pool,
        contextlib.closing(cast(Generator, pool.map(outputs_from, starts))) as results,
    ):
        for start, chunk in zip(starts, results, strict=True):
            chunks.append(chunk)
            on_rows_done(min(_ROWS_PER_CORE, len(inputs) - start))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(inputs)], *chunks)


def rows_at_once(by_core: bool, by_rows: NamedSharding) -> int:
    """The number of rows that keeps all cores busy in `map_on_cores`, or else all devices in a `RowMapper`."""
    return _ROWS_PER_CORE * _cores() if by_core else ROWS_PER_DEVICE * by_rows.num_devices


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class RowMapper:
    """Applies `function(variables, rows)` to any number of rows.

    The rows are processed in chunks of a fixed size, so the function is compiled only once. Each chunk is sharded over
    all devices.
    """

    def __init__(
        self,
        function: Callable[[Variables, jax.Array], object],
        by_rows: NamedSharding,
        rows_per_device: int = ROWS_PER_DEVICE,
    ) -> None:
        self._by_rows = by_rows
        self._chunk = rows_per_device * by_rows.num_devices
        whole = NamedSharding(by_rows.mesh, PartitionSpec())  # Replicated, so every process can read the outputs.

        def on_rows(variables: Variables, rows: jax.Array) -> object:
            return jax.lax.with_sharding_constraint(function(variables, rows), by_rows)

        self.on_rows = jax.jit(on_rows, out_shardings=whole)

    def __call__(
        self, variables: Variables, inputs: Rows, on_rows_done: Callable[[int], object] = lambda count: None
    ) -> Any:
        """Reads `inputs` from the disk, and returns the outputs as a pytree of NumPy arrays with one row per input."""
        return jax.tree.map(lambda rows: rows[: len(inputs)], self.padded(variables, inputs, on_rows_done))

    def padded(
        self, variables: Variables, inputs: Rows, on_rows_done: Callable[[int], object] = lambda count: None
    ) -> Any:
        """Like calling the mapper, but repeats the last row until the length is a multiple of the chunk size."""
        starts = range(0, len(inputs), self._chunk)
        chunk = self._start(variables, inputs, 0)
        outputs = jax.tree.map(lambda rows: np.empty((len(starts) * len(rows), *rows.shape[1:]), rows.dtype), chunk)
        for start in starts:
            # Starting the next chunk before fetching this one keeps the devices busy. They hold at most two chunks.
            following = None if start == starts[-1] else self._start(variables, inputs, start + self._chunk)
            for whole, rows in zip(jax.tree.leaves(outputs), jax.tree.leaves(chunk), strict=True):
                whole[start : start + self._chunk] = rows
            on_rows_done(min(self._chunk, len(inputs) - start))
            chunk = following
        return outputs

    def _start(self, variables: Variables, inputs: Rows, start: int) -> object:
        indices = np.minimum(np.arange(start, start + self._chunk, dtype=np.int32), len(inputs) - 1)
        return self.on_rows(variables, to_devices(inputs.selection(indices), self._by_rows))
