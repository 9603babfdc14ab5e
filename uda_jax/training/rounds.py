"""The rounds of a run. When one begins, the network runs on both whole domains and the method updates its state."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.methods.base import STATE, DomainOutputs, Outputs, RoundSummary, Stage
from uda_jax.methods.network import backbone_variables, classifier_of
from uda_jax.models.layers import Variables
from uda_jax.training.data_loader import TrainingData
from uda_jax.training.row_mapping import ROWS_PER_DEVICE, RowMapper, Tree
from uda_jax.training.sharding import Parallelism
from uda_jax.training.state import TrainState

_FEW_ROWS = 8192


class Round(NamedTuple):
    stage: Stage
    number: int  # Within the stage, from 0.
    steps: range


def rounds_of(state: TrainState) -> list[Round]:
    """Cuts the run into rounds. A very short run leaves some out. The last round also takes `train.extra_steps`."""
    shares = [0.0, *itertools.accumulate(stage.share for stage in state.stages)]
    edges = [round(state.settings.recipe.steps * share / shares[-1]) for share in shares]
    rounds = []
    for stage, (start, stop) in zip(state.stages, itertools.pairwise(edges), strict=True):
        cuts = [start + (stop - start) * number // stage.rounds for number in range(stage.rounds + 1)]
        rounds += [Round(stage, number, range(*ends)) for number, ends in enumerate(itertools.pairwise(cuts))]
    rounds[-1] = rounds[-1]._replace(steps=range(rounds[-1].steps.start, state.settings.total_steps))
    return [each for each in rounds if each.steps]


def begin_round(
    state: TrainState, data: TrainingData, number: jax.Array, stage: Stage, parallelism: Parallelism
) -> TrainState:
    """Begins a round of `stage`, with the data on the devices. It is a pure function."""
    whole = state.replace(params=parallelism.gather_params(state.params))
    source, target = jax.tree.map(lambda rows: in_chunks(whole.predict, rows, parallelism), (data.source, data.target))
    return _update_method(state, stage, DomainOutputs(number, source, data.source_labels, target))


def make_begin_round(
    stage: Stage, state: TrainState, data: TrainingData, parallelism: Parallelism
) -> Callable[[TrainState, int], TrainState]:
    """Returns a function of the state and the round's number. It compiles only once, and donates the state."""
    if stage.begin_round is None:
        return lambda state, number: state
    program = jit_begin_round(stage, state, data, parallelism)
    if not data.streamed:
        return lambda state, number: program(state, data, parallelism.replicate(np.int32(number)))
    predict = RowMapper(predict_with(state), parallelism.by_rows)

    def from_disk(state: TrainState, number: int) -> TrainState:
        """The outputs are collected in main memory, and go back to the devices in one piece."""
        variables = parallelism.unshard(state.variables)
        outputs = jax.tree.map(lambda rows: predict.padded(variables, rows), (data.source, data.target))
        source, target = parallelism.shard_rows(outputs)
        return program(
            state, DomainOutputs(parallelism.replicate(np.int32(number)), source, data.source_labels, target)
        )

    return from_disk


def jit_begin_round(
    stage: Stage, state: TrainState, data: TrainingData, parallelism: Parallelism
) -> jax.stages.Wrapped:
    """The jitted part of `make_begin_round`. For streamed data it takes outputs whose rows are padded."""
    num_targets = data.target.shape[0]

    def begin_round_on_devices(state: TrainState, data: TrainingData, number: jax.Array) -> TrainState:
        return begin_round(state, data, number, stage, parallelism)

    def begin_round_from_outputs(state: TrainState, padded: DomainOutputs) -> TrainState:
        source = jax.tree.map(lambda rows: rows[: len(padded.source_labels)], padded.source)
        target = jax.tree.map(lambda rows: rows[:num_targets], padded.target)
        return _update_method(state, stage, padded._replace(source=source, target=target))

    function: Callable[..., TrainState] = begin_round_from_outputs if data.streamed else begin_round_on_devices
    is_light = state.settings.model.freeze_backbone and parallelism.is_one_cpu
    options = _quick_to_compile(num_targets + data.source_labels.shape[0]) if is_light else None
    shardings = parallelism.state_shardings(state)
    return jax.jit(function, donate_argnums=0, out_shardings=shardings, compiler_options=options)


def summarise_round(state: TrainState, this_round: Round) -> tuple[RoundSummary, dict[str, float]]:
    """Reads the summary from the method's state. Also returns its figures, named as in the log."""
    stage, summary = this_round.stage, RoundSummary({})
    if describe := stage.describe_round:
        summary = jax.device_get(
            state.apply_fn(state.variables, method=lambda network: describe(classifier_of(network)))
        )
    figures = {f"{state.settings.methods[0][0]}/{name}": value.item() for name, value in summary.figures.items()}
    return summary, figures | ({"round": this_round.number + 1} if stage.begin_round else {})


def predict_with(state: TrainState) -> Callable[[Variables, jax.Array], Outputs]:
    """Returns `state.predict` as a function of the variables and the inputs. It keeps none of the state's arrays."""
    empty = jax.tree.map(lambda array: None, state)
    return lambda variables, inputs: empty.with_variables(variables).predict(inputs)


def in_chunks(function: Callable[[jax.Array], Tree], inputs: jax.Array, parallelism: Parallelism) -> Tree:
    """Applies `function` to all of `inputs`, a few rows at a time. Each device computes and keeps its own rows."""
    devices, size = len(parallelism.devices) or 1, len(inputs)
    num_chunks = -(-size // (devices * ROWS_PER_DEVICE))
    # The last chunk is filled up with copies of the last row, which are cut off below.
    indices = jnp.minimum(jnp.arange(devices * num_chunks * ROWS_PER_DEVICE), size - 1)
    chunks = indices.reshape(devices, num_chunks, -1).swapaxes(0, 1).reshape(num_chunks, -1)

    def split(rows: Any) -> Any:
        return jax.lax.with_sharding_constraint(rows, parallelism.by_rows) if parallelism.devices else rows

    def in_order(outputs: jax.Array) -> jax.Array:
        by_device = outputs.reshape(num_chunks, devices, ROWS_PER_DEVICE, *outputs.shape[2:]).swapaxes(0, 1)
        return split(jax.lax.collapse(by_device, 0, 3))[:size]

    return jax.tree.map(in_order, jax.lax.map(lambda chunk: split(function(inputs[split(chunk)])), chunks))


def _update_method(state: TrainState, stage: Stage, outputs: DomainOutputs) -> TrainState:
    update = stage.begin_round
    assert update
    _, mutated = state.apply_fn(
        state.variables,
        outputs._replace(backbone=backbone_variables(state.variables)),
        method=lambda network, outputs: update(classifier_of(network), outputs),
        mutable=["params", "batch_stats", STATE],
        rngs={"selection": jax.random.fold_in(state.key, state.step)},
    )
    return state.with_variables(mutated)


def _quick_to_compile(rows: int) -> dict[str, int] | None:
    """Compiler options for a program that does some linear algebra on so many rows of features, a few times.

    On a CPU, optimising such a program takes five times as long as running it on a few thousand rows.
    """
    if rows > _FEW_ROWS:
        return None
    # Later releases of XLA no longer have the second option.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_backend_optimization_level": 0, **older}
