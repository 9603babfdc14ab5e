"""How the batch and the state are spread over the devices. This is all that the values of `parallel` differ in.

The backbone runs on each device's part of the batch. Its output is then gathered, and every device computes the same
loss on the whole batch.

- With `jit`, the step is written for the whole batch, and the compiler splits it over a mesh.
- With `fsdp`, the parameters and the optimiser's state are sharded over that mesh too.
- With `pmap`, the step is written for one device, with explicit collectives.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import KeyPath

from uda_jax.data.rows import Rows
from uda_jax.errors import InputError
from uda_jax.training.row_mapping import Tree, to_devices

_AXIS = "batch"
_SMALLEST_SHARDED = 1024  # Sharding an array with fewer entries would cost more time than it saves memory.


@dataclasses.dataclass(frozen=True)
class Parallelism:
    devices: tuple[jax.Device, ...]  # If there are none, the arrays stay wherever the caller has put them.
    mode: str = "jit"
    abstract: bool = False  # Whether to place only shapes. The devices then need not exist, as when only compiling.

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (_AXIS,))

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def by_rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(_AXIS))

    @property
    def axis_name(self) -> str | None:
        return _AXIS if self.mode == "pmap" else None

    @property
    def is_one_cpu(self) -> bool:
        return [device.platform for device in self.devices or jax.devices()] == ["cpu"]

    def memory_limit(self) -> int | None:
        """The memory of one accelerator in bytes, or None on a CPU."""
        local = next(device for device in self.devices if device.process_index == jax.process_index())
        return (local.memory_stats() or {}).get("bytes_limit")

    # The next functions put arrays on the devices.

    def replicate(self, tree: object) -> Any:
        return jax.tree.map(lambda array: self._put(array, self.replicated), tree)

    def shard_rows(self, tree: object) -> Any:
        """Gives each device its part of the first axis."""
        return jax.tree.map(lambda array: self._put(array, self.by_rows), tree)

    def shard_state(self, state: Tree) -> Tree:
        return jax.tree.map(self._put, state, self.state_shardings(state))

    def state_shardings(self, state: Tree) -> Tree:
        """The sharding of each array of a `TrainState`, or of its variables."""

        def sharding(path: KeyPath, array: jax.Array) -> NamedSharding:
            is_trained = jax.tree_util.keystr(path[:1], simple=True) in ("params", "opt_state")
            axes = [axis for axis, length in enumerate(array.shape) if length % len(self.devices) == 0]
            if self.mode != "fsdp" or not is_trained or not axes or math.prod(array.shape) < _SMALLEST_SHARDED:
                return self.replicated
            longest = max(axes, key=lambda axis: array.shape[axis])
            return NamedSharding(self.mesh, PartitionSpec(*[None] * longest, _AXIS))

        return jax.tree.map_with_path(sharding, state)

    def unshard(self, variables: Tree) -> Tree:
        """Gives every device all of the variables, so that any host can read them."""
        if self.mode != "fsdp":
            return variables
        return self.replicate(variables) if self.abstract else jax.device_put(variables, self.replicated)

    def with_device_axis(self, rows: np.ndarray) -> np.ndarray:
        """Under `pmap`, the rows of a batch need a first axis with one entry for each device."""
        return rows.reshape(len(self.devices), -1, *rows.shape[1:]) if self.mode == "pmap" else rows

    # The next functions are used inside a step.

    def gather_rows(self, tree: Tree) -> Tree:
        """Collects the rows of all devices on every device."""
        if self.mode == "pmap":
            return jax.lax.all_gather(tree, _AXIS, tiled=True)
        if not self.devices:
            return tree
        # The first constraint is for the backward pass. It splits the gradient again before that enters the backbone.
        return jax.lax.with_sharding_constraint(jax.lax.with_sharding_constraint(tree, self.by_rows), self.replicated)

    def gather_params(self, params: Tree) -> Tree:
        """Gives every device the full parameters. Otherwise the compiler might send activations, which is slower."""
        return jax.lax.with_sharding_constraint(params, self.replicated) if self.mode == "fsdp" else params

    def mean_gradients(self, gradients: Tree) -> Tree:
        """Under `pmap` each device differentiates its own copy of the whole loss, so a sum would be too large."""
        return jax.lax.pmean(gradients, _AXIS) if self.mode == "pmap" else gradients

    def parallelise(self, function: Callable[..., object], state: object) -> Any:
        """Applies `jit` or `pmap` to `function(state, sharded, replicated) -> (state, metrics)`. State is donated."""
        if self.mode == "pmap":
            options: Any = {"in_axes": (None, 0, None), "out_axes": None, "devices": self.devices}
            return jax.pmap(function, _AXIS, donate_argnums=0, **options)
        return jax.jit(function, donate_argnums=0, out_shardings=(self.state_shardings(state), self.replicated))

    def _put(
        self, array: np.ndarray | Rows | jax.ShapeDtypeStruct, sharding: NamedSharding
    ) -> jax.Array | jax.ShapeDtypeStruct:
        if self.abstract or isinstance(array, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        if isinstance(array, np.ndarray | np.generic):
            # Unlike `device_put`, this needs no communication with the other hosts.
            return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)
        return to_devices(array, sharding)


def make_parallelism(mode: str, batch_size: int, absent_devices: Sequence[jax.Device] | None = None) -> Parallelism:
    """Uses all devices of all hosts. With `absent_devices`, programs can be compiled for those but not run."""
    devices = absent_devices or _all_devices()
    count = len(devices)
    if batch_size % count:
        below = batch_size // count * count
        nearest = " or ".join(str(size) for size in (below, below + count) if size)
        raise InputError(
            f"train.batch_size is {batch_size}, which the {count} devices do not divide. "
            f"Set it to a multiple of {count}, such as {nearest}."
        )
    return Parallelism(tuple(devices), mode, abstract=absent_devices is not None)


def local_parallelism() -> Parallelism:
    """Uses this host's devices, for work that it does alone."""
    return Parallelism(tuple(device for device in _all_devices() if device.process_index == jax.process_index()))


def _all_devices() -> list[jax.Device]:
    return jax.devices()
