"""A method's network and stages, joined with the data and the devices."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.data.augment import evaluation_view
from uda_jax.data.rows import StoredRows
from uda_jax.evaluation.inference import ROWS_PER_DEVICE, RowMapper
from uda_jax.evaluation.validation import Rows
from uda_jax.methods.base import Batch, DomainOutputs, Outputs, RoundSummary, Sizes, Stage
from uda_jax.methods.network import Network
from uda_jax.methods.recipe import Optimiser, in_backbone
from uda_jax.methods.registry import host_class
from uda_jax.models.backbones import BACKBONES, frozen_layers, jit_for_one_call
from uda_jax.training.dispatch import Dispatcher
from uda_jax.training.feed import Feed, TrainingData
from uda_jax.training.rounds import make_begin_round, make_streamed_begin_round, make_update_from_outputs
from uda_jax.training.settings import Settings
from uda_jax.training.sharding import Layout
from uda_jax.training.state import TrainState, initial_state
from uda_jax.training.step import make_step

_ROWS_PER_PART = 2**15


class Trainer:
    def __init__(
        self,
        settings: Settings,
        data: TrainingData,
        num_classes: int,
        layout: Layout,
        class_prior: tuple[float, ...] = (),
    ) -> None:
        self.settings, self.layout = settings, layout
        self.data = data
        host, host_settings = settings.methods[0]
        stages = host_class(host).stages(host_settings, settings.recipe)
        self.stages = tuple(_leaving_alone(frozen_layers(settings.model), stage) for stage in stages)

        build = functools.partial(
            BACKBONES[settings.model.backbone].build,
            dtype=settings.train.precision,
            gradient_checkpointing=settings.model.gradient_checkpointing,
            on_one_cpu=layout.is_one_cpu,
        )
        frozen = settings.model.freeze_backbone
        widths = settings.model.bottleneck, settings.model.discriminator
        sizes = Sizes(num_classes, data.target.shape[0], *widths, class_prior)
        self._network = Network(
            None if frozen else build(axis_name=layout.axis_name), settings.methods, sizes, layout.gather
        )
        # The same variables fit this one, which runs outside the step, where there is no device axis.
        self._plain_network = Network(None if frozen else build(), settings.methods, sizes, lambda rows: rows)
        self._outputs = RowMapper(lambda variables, inputs: self._predict(variables, inputs)[:2], layout.by_rows)

    @functools.cached_property
    def feed(self) -> Feed:
        return Feed(self.data, self.settings, self.layout)

    def initial_state(self, backbone: dict[str, Any]) -> TrainState:
        """The state at step 0, on one device, from the backbone's starting variables."""
        key = jax.random.PRNGKey(self.settings.run.seed)  # Plain integers, which any checkpoint format can hold.
        return jit_for_one_call(self._create)(key, {} if self.settings.model.freeze_backbone else backbone)

    def state_shapes(self) -> TrainState:
        return jax.eval_shape(self._create, jax.random.PRNGKey(0), {})

    def dispatcher(self, stage: Stage, state: TrainState) -> Dispatcher:
        return Dispatcher(make_step(stage, self.settings, self.layout), state, self.feed, self.layout)

    def round_starter(self, stage: Stage) -> Callable[[TrainState, int], TrainState]:
        """A function that begins a round of `stage`, given its number. The state is donated."""
        if stage.begin_round is None:
            return lambda state, number: state
        make = make_streamed_begin_round if self.data.streamed else make_begin_round
        begin_round = make(stage, self._plain_network, self._predict, self.layout)
        return lambda state, number: begin_round(state, self.data, self.layout.replicate(np.int32(number)))

    def describe_round(self, stage: Stage, state: TrainState) -> RoundSummary:
        """The round that `state` is in, on the host. Its figures are named `<method>/<figure>`."""
        if stage.describe_round is None:
            return RoundSummary({})
        described = self._plain_network.apply(state.variables, stage.describe_round, method=Network.on_host)
        figures, *others = jax.device_get(described)
        host = self.settings.methods[0][0]
        return RoundSummary({f"{host}/{name}": value for name, value in figures.items()}, *others)

    def outputs(self, state: TrainState, inputs: StoredRows) -> Rows:
        return Rows(*self._outputs(state.variables, inputs))

    def logits(self, state: TrainState, inputs: StoredRows) -> np.ndarray:
        """In parts, since a large domain's features need not fit in memory."""
        parts = np.array_split(np.arange(len(inputs)), -(-len(inputs) // _ROWS_PER_PART))
        return np.concatenate([self.outputs(state, inputs.selection(part)).logits for part in parts])

    def programs(self) -> Iterator[tuple[str, Any]]:
        """What a run compiles, with a title each. It needs only the shapes of the data."""
        layout, data = self.layout, self.data
        state = layout.replicate(self.state_shapes())

        def rows(count: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((count, *data.source.shape[1:]), data.source.dtype, sharding=layout.by_rows)

        def round_start(stage: Stage) -> Any:
            number, sizes = layout.replicate(np.int32(0)), (data.source.shape[0], data.target.shape[0])
            if not data.streamed:
                begin_round: Any = make_begin_round(stage, self._plain_network, self._predict, layout)
                return begin_round.lower(state, data, number)
            padded = (rows(-(-size // chunk) * chunk) for size in sizes)
            source, target = (layout.by_device(jax.eval_shape(self._predict, state.variables, it)) for it in padded)
            update = make_update_from_outputs(stage, self._plain_network, layout)
            return update.lower(state, DomainOutputs(number, source, data.source_labels, target), sizes)

        chunk = ROWS_PER_DEVICE * len(layout.devices)
        for number, stage in enumerate(self.stages, start=1):
            of_stage = f" of stage {number}" if len(self.stages) > 1 else ""
            yield f"A step{of_stage}", self.dispatcher(stage, state).program
            if stage.begin_round:
                yield f"The start of a round{of_stage}", round_start(stage).compile()
        yield f"Predicting {chunk} images", self._outputs.on_rows.lower(state.variables, rows(chunk)).compile()

    def _create(self, key: jax.Array, backbone: dict[str, Any]) -> TrainState:
        size = self.settings.recipe.batch_size
        inputs = self._view(jnp.zeros((size, *self.data.source.shape[1:]), self.data.source.dtype))
        integers = jnp.zeros(size, jnp.int32)
        batch = Batch(inputs, inputs, integers, integers, integers)
        state = initial_state(self._plain_network, self.stages, key, batch, backbone)
        return state.replace(apply_fn=self._network.apply)

    def _predict(self, variables: dict[str, Any], inputs: jax.Array) -> Outputs:
        outputs: Any = self._plain_network.apply(variables, self._view(inputs))
        return outputs._replace(maps=None)

    def _view(self, inputs: jax.Array) -> jax.Array:
        return inputs if self.settings.model.freeze_backbone else evaluation_view(inputs, self.settings.data)


def _leaving_alone(layers: set[str], stage: Stage) -> Stage:
    """No optimiser of the new stage selects those layers of the backbone, so no gradient is computed for them."""

    def narrowed(optimiser: Optimiser) -> Optimiser:
        def selects(path: str) -> bool:
            return optimiser.selects(path) and not (in_backbone(path) and path.split("/")[1] in layers)

        return dataclasses.replace(optimiser, selects=selects)

    phases = (dataclasses.replace(it, optimisers=tuple(map(narrowed, it.optimisers))) for it in stage.phases)
    return dataclasses.replace(stage, phases=tuple(phases))
