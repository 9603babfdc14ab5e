"""The train state's `tx`: one optax chain for each group of parameters that the method names."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from uda_jax.methods.base import Stage
from uda_jax.methods.recipe import Optimiser, Recipe


def make_optimiser(stages: Sequence[Stage], recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation whose `update` takes two further arguments.

    `groups` names the optimisers of the current phase. `step` is the run's step, which the schedules follow. Optax's
    own schedules would count updates, and a step may update a group several times or not at all.
    """
    optimisers = {each.name: each for stage in stages for phase in stage.phases for each in phase.optimisers}
    chains = [(name, _for_its_group(optimiser, recipe)) for name, optimiser in optimisers.items()]
    clipping = [("clip_norm", optax.clip_by_global_norm(recipe.clip_norm))] if recipe.clip_norm else []
    return optax.named_chain(*clipping, *chains)


def progress_at(step: jax.Array, recipe: Recipe) -> jax.Array:
    """The share of the run that is done. It stays at 1 during `train.extra_steps`."""
    return jnp.minimum(jnp.float32(step) / recipe.steps, 1)


def path_of(keys: Any) -> str:
    """Writes a pytree's key path as text, such as "backbone/conv1/kernel"."""
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _for_its_group(optimiser: Optimiser, recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    chain = optax.masked(
        optax.chain(optimiser.direction, _scale_by_learning_rate(optimiser, recipe)),
        lambda params: jax.tree.map_with_path(lambda keys, _: optimiser.selects(path_of(keys)), params),
    )

    def update(updates: Any, state: Any, params: Any, *, step: jax.Array, groups: Collection[str]) -> Any:
        return chain.update(updates, state, params, step=step) if optimiser.name in groups else (updates, state)

    return optax.GradientTransformationExtraArgs(chain.init, update)


def _scale_by_learning_rate(optimiser: Optimiser, recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    def update(updates: Any, state: Any, params: Any, *, step: jax.Array) -> Any:
        rate = optimiser.rate(progress_at(step, recipe))
        if recipe.warmup_steps:
            rate *= jnp.minimum((step + 1) / recipe.warmup_steps, 1)
        return jax.tree.map(lambda direction: -rate * direction, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
