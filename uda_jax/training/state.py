"""Everything that changes during training, and so everything that a checkpoint holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from flax.training import train_state

from uda_jax.methods.base import STATE, Batch, Stage
from uda_jax.methods.network import Network
from uda_jax.methods.recipe import Optimiser

_Result = TypeVar("_Result")


class TrainState(train_state.TrainState):
    """A method may have several optimisers, so `tx` is None and `opt_state` is keyed by their names."""

    batch_stats: dict[str, Any]
    method_state: dict[str, Any]  # Keyed by method: prototypes, pseudo-labels and the like.
    key: jax.Array  # Constant. Each step folds in its number.

    @property
    def variables(self) -> dict[str, Any]:
        """The Flax collections."""
        return {"params": self.params, "batch_stats": self.batch_stats, STATE: self.method_state}

    def with_variables(self, variables: dict[str, Any]) -> "TrainState":
        """Replaces the collections that `variables` has."""
        merged = self.variables | variables
        return self.replace(params=merged["params"], batch_stats=merged["batch_stats"], method_state=merged[STATE])


def as_arrays(state: TrainState | dict[str, Any]) -> dict[str, Any]:
    """Nested dictionaries of NumPy arrays. They are copies: on a CPU, a fetched array shares the device's buffer."""
    return jax.tree.map(np.array, jax.device_get(flax.serialization.to_state_dict(state)))


def restored(state: TrainState, step: int, variables: dict[str, Any]) -> TrainState:
    """`state` with the variables of another step, from a file, which holds no empty dictionary. It cannot train on."""
    shape = traverse_util.flatten_dict(flax.serialization.to_state_dict(state.variables), keep_empty_nodes=True)
    whole = traverse_util.unflatten_dict(shape | traverse_util.flatten_dict(variables))
    return state.with_variables(flax.serialization.from_state_dict(state.variables, whole)).replace(step=step)


def once_per_step(function: Callable[[TrainState], _Result]) -> Callable[[TrainState], _Result]:
    """Keeps the latest result, since the last evaluation's is wanted again for the run's files."""
    latest: dict[int, _Result] = {}

    def remembering(state: TrainState) -> _Result:
        if (step := int(state.step)) not in latest:
            latest.clear()
            latest[step] = function(state)
        return latest[step]

    return remembering


def selected_params(params: Mapping[str, Any], optimisers: Sequence[Optimiser]) -> dict[str, jax.Array]:
    """The parameters that any of `optimisers` updates, by path."""
    by_path = traverse_util.flatten_dict(dict(params), sep="/")
    return {path: value for path, value in by_path.items() if any(each.selects(path) for each in optimisers)}


def initial_state(
    network: Network, stages: Sequence[Stage], key: jax.Array, batch: Batch, backbone: dict[str, Any]
) -> TrainState:
    """The state at step 0. `backbone` holds its variables, or nothing if it is frozen. Only `batch`'s shapes matter."""
    phases = [phase for stage in stages for phase in stage.phases]

    def visit_every_layer(network: Network) -> None:
        for phase in phases:
            network.terms(phase, batch, jnp.zeros(()))

    init_key, train_key = jax.random.split(key)
    created = network.init({"params": init_key, "dropout": init_key}, method=visit_every_layer)
    variables: dict[str, Any] = {name: dict(created.get(name, {})) for name in ("params", "batch_stats", STATE)}
    for name, collection in backbone.items():
        variables[name]["backbone"] = collection
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        apply_fn=network.apply,
        params=variables["params"],
        tx=None,
        opt_state={
            optimiser.name: optimiser.direction.init(selected_params(variables["params"], [optimiser]))
            for phase in phases
            for optimiser in phase.optimisers
        },
        batch_stats=variables["batch_stats"],
        method_state=variables[STATE],
        key=train_key,
    )
