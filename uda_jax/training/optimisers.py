"""The train state's `tx`: one optax chain for each group of parameters that the method names."""

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from uda_jax.errors import InputError
from uda_jax.methods.base import Phase, Stage
from uda_jax.methods.recipe import Optimiser, Recipe

_Updated = tuple[optax.Updates, optax.OptState]


def make_optimiser(stages: Sequence[Stage], recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation whose `update` takes two further arguments.

    `phase` is the current phase. Only its optimisers act, and all other parameters get an update of 0. `step` is the
    run's step, which the schedules follow. Optax's own schedules would count updates, and a step may update a group
    several times or not at all.
    """
    by_name = collections.defaultdict(list)
    for optimiser in (each for stage in stages for phase in stage.phases for each in phase.optimisers):
        by_name[optimiser.name].append(optimiser)
    clipping = optax.clip_by_global_norm(recipe.clip_norm) if recipe.clip_norm else optax.identity()
    return optax.named_chain(
        ("gradients", optax.chain(_zero_outside_the_phase(), clipping)),
        *((name, _for_one_group(optimisers, recipe)) for name, optimisers in by_name.items()),
    )


def progress_at(step: int | jax.Array, recipe: Recipe) -> jax.Array:
    """The share of the run that is done. It stays at 1 during `train.extra_steps`."""
    return jnp.minimum(jnp.float32(step) / recipe.steps, 1)


def path_of(keys: KeyPath) -> str:
    """Writes a pytree's key path as text, such as "backbone/conv1/kernel"."""
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _zero_outside_the_phase() -> optax.GradientTransformationExtraArgs:
    """`optax.masked` leaves the gradients that it does not select as they are. Those must not reach the weights."""

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params, *, step: jax.Array, phase: Phase
    ) -> _Updated:
        def if_trained(keys: KeyPath, gradient: jax.Array) -> jax.Array:
            return gradient if phase.trains(path_of(keys)) else jnp.zeros_like(gradient)

        return jax.tree.map_with_path(if_trained, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def _for_one_group(namesakes: Sequence[Optimiser], recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    """The optimisers of one name share a state, but each phase may have its own learning rate for them."""

    def chain_of(optimiser: Optimiser) -> optax.GradientTransformationExtraArgs:
        return optax.masked(
            optax.chain(optimiser.direction, _scale_by_learning_rate(optimiser, recipe)),
            lambda params: jax.tree.map_with_path(lambda keys, _: optimiser.selects(path_of(keys)), params),
        )

    def init(params: optax.Params) -> optax.OptState:
        first, *others = (chain_of(optimiser).init(params) for optimiser in namesakes)
        if len({jax.tree.structure(state) for state in (first, *others)}) > 1:
            raise InputError(
                f"Two phases have different optimisers that are both named {namesakes[0].name!r}. "
                "Give each selection of parameters its own name, as in recipe.optimisers(selects, name='mine')."
            )
        return first

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params, *, step: jax.Array, phase: Phase
    ) -> _Updated:
        for optimiser in phase.optimisers:
            if optimiser.name == namesakes[0].name:
                updates, state = chain_of(optimiser).update(updates, state, params, step=step)
        return updates, state

    return optax.GradientTransformationExtraArgs(init, update)


def _scale_by_learning_rate(optimiser: Optimiser, recipe: Recipe) -> optax.GradientTransformationExtraArgs:
    def update(updates: optax.Updates, state: optax.OptState, params: optax.Params, *, step: jax.Array) -> _Updated:
        rate = optimiser.rate(progress_at(step, recipe))
        if recipe.warmup_steps:
            rate *= jnp.minimum((step + 1) / recipe.warmup_steps, 1)
        return jax.tree.map(lambda direction: -rate * direction, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
