"""Runs a stage's steps on the devices, many to a call, on data that stays there."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from uda_jax.data._sampling import SOURCE, TARGET, batch_indices
from uda_jax.methods._interface import Batch
from uda_jax.training._settings import Settings
from uda_jax.training._sharding import Layout
from uda_jax.training._state import TrainState
from uda_jax.training._step import Step
from uda_jax.training._tally import Tally, merge


class TrainingData(NamedTuple):
    """All that training sees. The inputs are stored pixels, or a frozen backbone's features."""

    source: jax.Array
    source_labels: jax.Array
    target: jax.Array

    def batch(self, indices: jax.Array, positions: jax.Array) -> Batch:
        """The rows at `positions` of the global batch, whose `indices` are `[domain, batch size]`."""
        return Batch(
            source=self.source[indices[SOURCE, positions]],
            target=self.target[indices[TARGET, positions]],
            positions=positions,
            source_labels=self.source_labels[indices[SOURCE]],
            target_index=indices[TARGET],
        )


class Dispatcher:
    """Compiles once, when it is made. How many steps a call runs is an argument of the program, not a shape."""

    def __init__(self, step: Step, state: TrainState, data: TrainingData, settings: Settings, layout: Layout) -> None:
        self.max_steps = _steps_per_dispatch(settings)
        self._data, self._settings, self._layout = data, settings, layout
        self._positions = layout.positions(settings.recipe.batch_size)

        step = jax.jit(step)  # So that it is traced once, though it is called twice below.

        def run(state: TrainState, positions: jax.Array, inputs: Any) -> tuple[TrainState, Tally]:
            data, indices, count = inputs

            def advance(number: Any, carry: tuple[TrainState, Tally | None]) -> tuple[TrainState, Tally]:
                state, metrics = step(carry[0], data.batch(indices[number], positions))
                return state, merge(carry[1], Tally.of_step(metrics, state.step))

            if self.max_steps == 1:
                return advance(0, (state, None))
            _, tally = jax.eval_shape(advance, 0, (state, None))
            return jax.lax.fori_loop(0, count, advance, (state, Tally.empty(tally.averages)))

        inputs = self._inputs(range(1), None)
        self.program = layout.parallelise(run).lower(state, self._positions, inputs).compile()

    def __call__(self, state: TrainState, steps: range, target_pool: ArrayLike | None) -> tuple[TrainState, Tally]:
        """Starts `steps`, and returns without waiting for them. `state` is donated. `target_pool` is the `Round`'s."""
        return self.program(state, self._positions, self._inputs(steps, target_pool))

    def _inputs(self, steps: range, target_pool: ArrayLike | None) -> Any:
        seed, batch_size = self._settings.run.seed, self._settings.recipe.batch_size
        indices = np.zeros((self.max_steps, 2, batch_size), np.int32)
        indices[: len(steps), SOURCE] = batch_indices(seed, SOURCE, len(self._data.source), batch_size, steps)
        pool = np.arange(len(self._data.target)) if target_pool is None else np.flatnonzero(target_pool)
        pool = pool if len(pool) else np.arange(len(self._data.target))
        indices[: len(steps), TARGET] = pool[batch_indices(seed, TARGET, len(pool), batch_size, steps)]
        return self._data, *self._layout.replicate((indices, np.int32(len(steps))))


def _steps_per_dispatch(settings: Settings) -> int:
    if settings.model.freeze_backbone:
        return 100
    # On a CPU a step through a backbone takes far longer than a call does, and a progress bar should move.
    return 1 if jax.default_backend() == "cpu" else 20
