"""Any method's train state and step, for a training loop and a data pipeline of your own."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from uda_jax.data.prior import class_prior
from uda_jax.data.settings import FEATURES
from uda_jax.errors import InputError
from uda_jax.methods.base import Batch, Stage
from uda_jax.methods.registry import METHODS
from uda_jax.models.backbones import initial_variables
from uda_jax.models.checks import check_backbone
from uda_jax.models.layers import Variables
from uda_jax.settings.defaults import resolve
from uda_jax.settings.keys import Config, custom_optimiser, flatten, to_settings
from uda_jax.settings.sections import Settings
from uda_jax.training.data_loader import TrainingData
from uda_jax.training.rounds import begin_round, rounds_of
from uda_jax.training.sharding import Parallelism
from uda_jax.training.state import TrainState, needs_source, seed_key, sizes_of, state_initialiser
from uda_jax.training.step import Step, make_step

_Arrays = Mapping[str, ArrayLike]
_UNPLACED = Parallelism(devices=())


def create_train_state(config: Config, inputs: ArrayLike, num_classes: int, *, num_targets: int = 0) -> TrainState:
    """Returns the state at step 0 of the method that `config` names. It is a Flax `TrainState`.

    The config's keys for files, logging and checkpoints have no effect. `train.steps` sets the length of the schedules.

    Args:
        config: A config from `uda_jax.configs`, or a dictionary such as `{"method": "scda", "train": {"steps": 500}}`.
        inputs: Some inputs. Only their dtype and the shape of a row matter. They are either features `[rows, width]`,
            which need no backbone, or images `[rows, side, side, 3]`. The step crops, flips and normalises images in
            uint8 as the config says. It takes images in floating point as they are.
        num_classes: The labels go from 0 to `num_classes - 1`.
        num_targets: The number of target images. Only methods that keep a value for each of them need it.

    Raises:
        InputError: If a setting is wrong, or does not fit the inputs or the method.
    """
    row = jax.eval_shape(_as_inputs, inputs)
    settings = _settings_for(config, row)
    if num_classes < 2:
        raise InputError(f"num_classes is {num_classes}. A classifier needs at least 2 classes.")
    if any("texts" in METHODS[name].needs for name, _ in settings.methods):
        raise InputError(f"{settings.run.method} needs the names of the classes. Run it with train_and_evaluate.")
    backbone = {}
    if not settings.model.freeze_backbone:
        check_backbone(settings.model, settings.data.image_size)
        backbone = initial_variables(settings.model, settings.data.image_size, settings.run.seed)
    prior = class_prior(settings.data.class_prior, [str(number) for number in range(num_classes)], ())

    def initialiser(num_targets: int) -> Callable[[jax.Array, Variables], TrainState]:
        return state_initialiser(settings, row, sizes_of(settings, num_classes, num_targets, prior), _UNPLACED)

    if not num_targets:
        one, two = (jax.eval_shape(initialiser(count), seed_key(settings), {}).method_state for count in (1, 2))
        if one != two:
            raise InputError(
                f"{settings.run.method} keeps a value for each target image. Pass num_targets to create_train_state."
            )
    return initialiser(num_targets)(seed_key(settings), backbone)


def make_train_step(state: TrainState) -> Callable[..., tuple[TrainState, dict[str, jax.Array]]]:
    """Returns the pure function `train_step(state, batch, domains=None) -> (state, metrics)`. Pass it to `jax.jit`.

    It follows the method's stages and rounds by `state.step`, so one compiled step serves the whole run.

    - `batch` is a dictionary with the inputs `"source"` and `"target"`, which have the same number of rows, and with
      `"source_labels"`. If the state was made with `num_targets`, it also has `"target_index"`, the position of each
      target row in its domain.
    - `domains` has `"source"`, `"source_labels"` and `"target"` for the whole of both domains. Only methods with rounds
      need it, and they read it only at the start of a round.
    - `metrics` has `"loss"` and the value of each term. A term that the current stage lacks is 0.

    A method that uses no source data needs no source in either dictionary.

    Args:
        state: From `create_train_state`. The step works for this state and for those that follow from it.
    """
    stages, rounds, method = state.stages, rounds_of(state), state.settings.run.method
    steps = [jax.jit(make_step(stage, _UNPLACED)) for stage in stages]  # Under `jit`, each is traced only once.
    starts = np.array([each.steps.start for each in rounds])
    stage_numbers = np.array([stages.index(each.stage) for each in rounds])
    keys = ["target", "source", "source_labels"] if needs_source(state.settings) else ["target"]
    needs_index = state.apply_fn.__self__.sizes.num_targets > 0  # type: ignore[attr-defined]

    def train_step(
        state: TrainState, batch: _Arrays, domains: _Arrays | None = None
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        examples = _as_batch(_with_keys("batch", batch, [*keys, "target_index"] if needs_index else keys))
        current = jnp.searchsorted(starts, state.step, side="right", method="compare_all") - 1
        stage_number, round_number = jnp.array([stage_numbers, [each.number for each in rounds]])[:, current]

        def begin_if_due(state: TrainState, number: int, stage: Stage) -> TrainState:
            if domains is None:
                raise InputError(f"{method} reads both whole domains in each round. Pass them as the step's `domains`.")
            data = _as_data(_with_keys("domains", domains, keys))
            begin = functools.partial(begin_round, data=data, number=round_number, stage=stage, parallelism=_UNPLACED)
            return jax.lax.cond(
                (stage_number == number) & jnp.any(state.step == starts), begin, lambda same: same, state
            )

        for number, stage in enumerate(stages):
            state = begin_if_due(state, number, stage) if stage.begin_round else state
        zeros = {name: jnp.zeros(()) for step in steps for name in jax.eval_shape(step, state, examples)[1]}

        def branch(step: Step, state: TrainState) -> tuple[TrainState, dict[str, jax.Array]]:
            state, metrics = step(state, examples)
            return state, zeros | jax.tree.map(jnp.float32, metrics)

        return jax.lax.switch(stage_number, [functools.partial(branch, step) for step in steps], state)

    return train_step


def _settings_for(config: Config, row: jax.ShapeDtypeStruct) -> Settings:
    given = flatten(config)
    if row.ndim == 2:
        given |= {"data.dataset": FEATURES}
    elif row.ndim != 4 or row.shape[1] != row.shape[2] or row.shape[3] != 3:
        raise InputError(
            f"The inputs are {list(row.shape)}. Give features [rows, width] or images [rows, side, side, 3]."
        )
    elif given.setdefault("model.freeze_backbone", False):
        raise InputError("model.freeze_backbone is True, but the inputs are images. Give their features, or unset it.")
    settings = to_settings(resolve(given, {}), custom_optimiser(config))
    data = settings.data
    if row.ndim == 4 and row.shape[1] != (side := data.stored_side if row.dtype == jnp.uint8 else data.image_size):
        raise InputError(
            f"The images are {row.shape[1]} pixels wide, but data.image_size={data.image_size} and "
            f"data.crop={data.crop} need {side} in {row.dtype}. Resize them, or change those keys."
        )
    return settings


def _with_keys(name: str, arrays: _Arrays, keys: list[str]) -> dict[str, jax.Array]:
    if missing := [key for key in keys if key not in arrays]:
        raise InputError(f"`{name}` lacks {missing[0]!r}. This method needs: {', '.join(keys)}.")
    return {key: jnp.asarray(arrays[key]) for key in keys}


def _as_inputs(rows: ArrayLike) -> jax.Array:
    """Only images stay in uint8."""
    rows = jnp.asarray(rows)
    return rows if rows.ndim == 4 and rows.dtype == jnp.uint8 else rows.astype(jnp.float32)


def _as_data(arrays: dict[str, jax.Array]) -> TrainingData:
    source, target = jax.tree.map(_as_inputs, (arrays.get("source"), arrays["target"]))
    return TrainingData(source, arrays.get("source_labels", jnp.zeros(0, jnp.int32)), target)


def _as_batch(arrays: dict[str, jax.Array]) -> Batch:
    if len(set(lengths := {key: len(array) for key, array in arrays.items()}.values())) > 1:
        raise InputError(
            f"The arrays of `batch` have {' and '.join(map(str, set(lengths)))} rows. Give them all one length."
        )
    (source, labels, target), positions = _as_data(arrays), jnp.arange(len(arrays["target"]))
    return Batch(source, target, positions, labels, arrays.get("target_index", positions))
