"""A method's network and stages, joined with the data and the devices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.data._augment import evaluation_view
from uda_jax.evaluation._inference import RowMapper
from uda_jax.methods._interface import Batch, Stage, Survey, Task
from uda_jax.methods._network import Network
from uda_jax.methods._registry import host_class
from uda_jax.models._backbones import BACKBONES
from uda_jax.training._dispatch import Dispatcher, TrainingData
from uda_jax.training._settings import Settings
from uda_jax.training._sharding import Layout
from uda_jax.training._state import TrainState, initial_state
from uda_jax.training._step import make_step


class Trainer:
    def __init__(self, settings: Settings, data: TrainingData, num_classes: int, layout: Layout) -> None:
        self.settings, self.layout = settings, layout
        self.data = data
        host, host_settings = settings.methods[0]
        self.stages = host_class(host).stages(host_settings, settings.recipe)

        build = functools.partial(BACKBONES[settings.model.backbone].build, dtype=settings.train.precision)
        frozen, task = settings.model.freeze_backbone, Task(num_classes, len(data.target))
        self._network = Network(
            None if frozen else build(axis_name=layout.axis_name), settings.methods, task, layout.gather
        )
        # The same variables fit this one, which runs outside the step, where there is no device axis.
        self._plain_network = Network(None if frozen else build(), settings.methods, task, lambda rows: rows)
        self._outputs = RowMapper(self._predict, layout.by_rows)
        self._logits = RowMapper(lambda variables, inputs: self._predict(variables, inputs).logits, layout.by_rows)

    def initial_state(self, backbone: dict[str, Any]) -> TrainState:
        """The state at step 0, from the backbone's starting variables."""

        def create(key: jax.Array, backbone: dict[str, Any]) -> TrainState:
            size = self.settings.recipe.batch_size
            inputs = self._view(jnp.zeros((size, *self.data.source.shape[1:]), self.data.source.dtype))
            integers = jnp.zeros(size, jnp.int32)
            batch = Batch(inputs, inputs, integers, integers, integers)
            return initial_state(self._plain_network, self.stages, key, batch, backbone)

        key = jax.random.PRNGKey(self.settings.run.seed)  # Plain integers, which any checkpoint format can hold.
        backbone = {} if self.settings.model.freeze_backbone else backbone
        state = jax.jit(create, out_shardings=self.layout.replicated)(key, backbone)
        return state.replace(apply_fn=self._network.apply)

    def dispatcher(self, stage: Stage, state: TrainState) -> Dispatcher:
        return Dispatcher(make_step(stage, self.settings, self.layout), state, self.data, self.settings, self.layout)

    def begin_round(self, stage: Stage, number: int, state: TrainState) -> TrainState:
        if stage.begin_round is None:
            return state
        source, target = (self._outputs(state.variables, inputs) for inputs in (self.data.source, self.data.target))
        variables = stage.begin_round(state.variables, Survey(number, source, self.data.source_labels, target))
        # A copy, because an update may put one array in two places, and an array cannot be donated twice.
        return self.layout.replicate(jax.tree.map(jnp.copy, state.with_variables(variables)))

    def target_logits(self, state: TrainState) -> np.ndarray:
        return self._logits(state.variables, self.data.target)

    def _predict(self, variables: dict[str, Any], inputs: jax.Array) -> Any:
        outputs: Any = self._plain_network.apply(variables, self._view(inputs))
        return outputs._replace(maps=None)

    def _view(self, inputs: jax.Array) -> jax.Array:
        return inputs if self.settings.model.freeze_backbone else evaluation_view(inputs, self.settings.data)
