"""How a batch is spread over the devices. This is all that `jit` and `pmap` differ in.

The backbone runs on each device's share of the batch. Its output is then gathered, and every device computes the same
loss on the global batch. The state is replicated, and has no device axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from uda_jax.errors import InputError
from uda_jax.evaluation.inference import to_devices

_AXIS = "batch"


class Layout:
    """`parallel=jit`: the program is written for the global batch, and the compiler splits it over a mesh."""

    axis_name: str | None = None

    def __init__(self, devices: Sequence[Any], *, shapes_only: bool = False) -> None:
        """With `shapes_only`, nothing is read or sent, so the devices need not exist: programs can only be compiled."""
        self.devices, self._shapes_only = list(devices), shapes_only
        mesh = Mesh(np.array(self.devices), (_AXIS,))
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.by_rows = NamedSharding(mesh, PartitionSpec(_AXIS))

    @property
    def is_one_cpu(self) -> bool:
        return [device.platform for device in self.devices] == ["cpu"]

    def replicate(self, tree: Any) -> Any:
        return self._put(tree, self.replicated)

    def by_device(self, tree: Any) -> Any:
        """Gives each device its share of the first axis."""
        return self._put(tree, self.by_rows)

    def apply(self, function: Callable[[Any], Any], tree: Any) -> Any:
        """Runs `function` on replicated arrays."""
        jitted = jax.jit(function, out_shardings=self.replicated)
        return self.replicate(jitted.eval_shape(tree)) if self._shapes_only else jitted(tree)

    def arranged(self, rows: np.ndarray) -> np.ndarray:
        """The rows of a global batch, as `by_device` must get them for a function that `parallelise` made."""
        return rows

    def memory_limit(self) -> int | None:
        """Of an accelerator, in bytes."""
        own = next(device for device in self.devices if device.process_index == jax.process_index())
        return (own.memory_stats() or {}).get("bytes_limit")

    def gather(self, tree: Any) -> Any:
        """From each device's rows to all rows on every device."""
        # The first constraint is for the backward pass, which it splits again before it enters the backbone.
        return jax.lax.with_sharding_constraint(jax.lax.with_sharding_constraint(tree, self.by_rows), self.replicated)

    def average(self, gradients: Any) -> Any:
        """From what each device computed to the gradient of the global loss."""
        return gradients

    def parallelise(self, function: Callable[[Any, Any, Any], Any]) -> Any:
        """Transforms `function(state, share, common)`, whose arguments are donated, split and replicated."""
        return jax.jit(function, donate_argnums=0, out_shardings=self.replicated)

    def _put(self, tree: Any, sharding: NamedSharding) -> Any:
        if self._shapes_only:
            return jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape, rows.dtype, sharding=sharding), tree)
        return jax.tree.map(lambda rows: to_devices(rows, sharding), tree)


class PmapLayout(Layout):
    """`parallel=pmap`: the program is written for one device, with explicit collectives."""

    axis_name = _AXIS

    def arranged(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(self.devices), -1, *rows.shape[1:])

    def gather(self, tree: Any) -> Any:
        return jax.lax.all_gather(tree, _AXIS, tiled=True)

    def average(self, gradients: Any) -> Any:
        # Every device differentiates its own copy of the global loss, so a sum would count it once for each device.
        return jax.lax.pmean(gradients, _AXIS)

    def parallelise(self, function: Callable[[Any, Any, Any], Any]) -> Any:
        return jax.pmap(function, _AXIS, in_axes=(None, 0, None), out_axes=None, donate_argnums=0, devices=self.devices)


def make_layout(parallel: str, batch_size: int, imagined: Sequence[Any] | None = None) -> Layout:
    """The layout over all devices of all hosts, or for compiling alone, over `imagined` ones."""
    devices = imagined or _all_devices()
    count = len(devices)
    if batch_size % count:
        below = batch_size // count * count
        nearest = " or ".join(str(size) for size in (below, below + count) if size)
        raise InputError(
            f"train.batch_size is {batch_size}, which the {count} devices do not divide. "
            f"Set it to a multiple of {count}, such as {nearest}."
        )
    return {"jit": Layout, "pmap": PmapLayout}[parallel](devices, shapes_only=imagined is not None)


def local_layout() -> Layout:
    """The layout over this host's devices, for work that it does alone."""
    return Layout([device for device in _all_devices() if device.process_index == jax.process_index()])


def _all_devices() -> list[Any]:
    return jax.devices()
