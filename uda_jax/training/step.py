"""One training step, as a pure function. It is the same for every method, device count and `parallel`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from uda_jax.data.augment import training_view
from uda_jax.data.settings import DataSettings
from uda_jax.methods.base import STATE, Batch, Phase, Stage
from uda_jax.methods.network import Network
from uda_jax.training.settings import Settings
from uda_jax.training.sharding import Layout
from uda_jax.training.state import TrainState, selected_params

Metrics = dict[str, jax.Array]
Step = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]


def make_step(stage: Stage, settings: Settings, layout: Layout) -> Step:
    """The step of `stage`. Its metrics are each term's value, and `loss`, summed over the phases."""

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        augment_key, dropout_key = jax.random.split(jax.random.fold_in(state.key, state.step))
        if not settings.model.freeze_backbone:
            batch = _augmented(batch, augment_key, settings.data)
        progress = jnp.minimum(jnp.float32(state.step) / settings.recipe.steps, 1)  # Extra steps stay at the end.
        metrics = {"loss": jnp.zeros(())}
        for number, phase in enumerate(stage.phases):
            state, loss, values = _update(
                state, batch, phase, progress, jax.random.fold_in(dropout_key, number), layout
            )
            metrics |= values | {"loss": metrics["loss"] + loss}
        return state.replace(step=state.step + 1), metrics

    return step


def _augmented(batch: Batch, key: jax.Array, settings: DataSettings) -> Batch:
    def views(images: jax.Array, key: jax.Array) -> jax.Array:
        # An image's key follows from its place in the global batch, whichever device holds it.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, batch.positions)
        return jax.vmap(training_view, (0, 0, None))(images, keys, settings)

    source_key, target_key = jax.random.split(key)
    return batch._replace(source=views(batch.source, source_key), target=views(batch.target, target_key))


def _update(
    state: TrainState, batch: Batch, phase: Phase, progress: jax.Array, key: jax.Array, layout: Layout
) -> tuple[TrainState, jax.Array, Metrics]:
    params = traverse_util.flatten_dict(state.params, sep="/")

    def loss_of(trained: dict[str, jax.Array]) -> tuple[Any, tuple[Metrics, dict[str, Any]]]:
        variables = state.variables | {"params": traverse_util.unflatten_dict(params | trained, sep="/")}
        terms, mutated = state.apply_fn(
            variables,
            phase,
            batch,
            progress,
            method=Network.terms,
            mutable=["batch_stats", STATE],
            rngs={"dropout": key},
        )
        loss = sum(term.weight * term.value for term in terms.values())
        return loss, ({name: term.value for name, term in terms.items()}, mutated)

    trained = selected_params(state.params, phase.optimisers)
    (loss, (values, mutated)), gradients = jax.value_and_grad(loss_of, has_aux=True)(trained)
    gradients = layout.average(gradients)

    updated, opt_state = dict(params), dict(state.opt_state)
    for optimiser in phase.optimisers:
        group = selected_params(state.params, [optimiser])
        directions, opt_state[optimiser.name] = optimiser.direction.update(
            {path: gradients[path] for path in group}, opt_state[optimiser.name], group
        )
        rate = optimiser.rate(progress)
        updated |= {path: updated[path] - rate * direction for path, direction in dict(directions).items()}
    state = state.with_variables({**mutated, "params": traverse_util.unflatten_dict(updated, sep="/")})
    return state.replace(opt_state=opt_state), loss, values
