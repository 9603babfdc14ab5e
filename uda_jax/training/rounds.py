"""The start of a round: the network runs on both domains, and the host updates itself from what it finds."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from uda_jax.evaluation.inference import ROWS_PER_DEVICE, RowMapper
from uda_jax.methods.base import STATE, DomainOutputs, Outputs, Stage
from uda_jax.methods.network import Network, backbone_variables
from uda_jax.training.feed import TrainingData
from uda_jax.training.sharding import Layout
from uda_jax.training.state import TrainState

Predict = Callable[[dict[str, Any], jax.Array], Outputs]
BeginRound = Callable[[TrainState, TrainingData, jax.Array], TrainState]


def make_begin_round(stage: Stage, network: Network, predict: Predict, layout: Layout) -> BeginRound:
    """`(state, data, round) -> state`, which donates the state and compiles once for all rounds."""

    def begin_round(state: TrainState, data: TrainingData, number: jax.Array) -> TrainState:
        source, target = (
            in_chunks(lambda rows: predict(state.variables, rows), inputs, layout.by_rows)
            for inputs in (data.source, data.target)
        )
        return _updated(stage, network, state, DomainOutputs(number, source, data.source_labels, target))

    return jax.jit(begin_round, donate_argnums=0, out_shardings=layout.replicated)


def make_streamed_begin_round(stage: Stage, network: Network, predict: Predict, layout: Layout) -> BeginRound:
    """The same for inputs on the disk. Their outputs gather on the host, and go back to the devices in one piece."""
    outputs_of, update = RowMapper(predict, layout.by_rows), make_update_from_outputs(stage, network, layout)

    def begin_round(state: TrainState, data: TrainingData, number: Any) -> TrainState:
        source, target = (
            layout.by_device(outputs_of.padded(state.variables, inputs)) for inputs in (data.source, data.target)
        )
        return update(
            state, DomainOutputs(number, source, data.source_labels, target), (len(data.source), len(data.target))
        )

    return begin_round


def make_update_from_outputs(stage: Stage, network: Network, layout: Layout) -> Any:
    """`(state, survey with padded rows, the domains' sizes) -> state`."""

    def update(state: TrainState, padded: DomainOutputs, sizes: tuple[int, int]) -> TrainState:
        source = jax.tree.map(lambda rows: rows[: sizes[0]], padded.source)
        target = jax.tree.map(lambda rows: rows[: sizes[1]], padded.target)
        return _updated(stage, network, state, padded._replace(source=source, target=target))

    return jax.jit(update, static_argnums=2, donate_argnums=0, out_shardings=layout.replicated)


def _updated(stage: Stage, network: Network, state: TrainState, survey: DomainOutputs) -> TrainState:
    _, mutated = network.apply(
        state.variables,
        stage.begin_round,
        survey._replace(backbone=backbone_variables(state.variables)),
        method=Network.on_host,
        mutable=["params", "batch_stats", STATE],
        rngs={"selection": jax.random.fold_in(state.key, state.step)},
    )
    return state.with_variables(dict(mutated))


def in_chunks(function: Callable[[jax.Array], Any], inputs: Any, by_rows: NamedSharding) -> Any:
    """`function` of all of `inputs`, a few rows at a time. Each device computes, and keeps, its own stretch of rows."""
    devices, size = by_rows.num_devices, len(inputs)
    num_chunks = -(-size // (devices * ROWS_PER_DEVICE))
    # The end is filled up with the last row, whose copies are cut off below.
    indices = jnp.minimum(jnp.arange(devices * num_chunks * ROWS_PER_DEVICE), size - 1)
    chunks = indices.reshape(devices, num_chunks, -1).swapaxes(0, 1).reshape(num_chunks, -1)

    def split(rows: Any) -> Any:
        return jax.lax.with_sharding_constraint(rows, by_rows)

    def in_order(outputs: jax.Array) -> jax.Array:
        by_device = outputs.reshape(num_chunks, devices, ROWS_PER_DEVICE, *outputs.shape[2:]).swapaxes(0, 1)
        return split(jax.lax.collapse(by_device, 0, 3))[:size]

    return jax.tree.map(in_order, jax.lax.map(lambda chunk: split(function(inputs[split(chunk)])), chunks))
