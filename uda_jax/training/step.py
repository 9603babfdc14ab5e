"""One training step, as a pure function. It is the same for every method and for any number of devices."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.typing import ArrayLike

from uda_jax.data.augment import changed_in_unit_range, training_view
from uda_jax.methods.base import STATE, Batch, Phase, Regulariser, Stage, Term, View
from uda_jax.methods.network import Network, classifier_of, forward_pass
from uda_jax.methods.registry import METHODS
from uda_jax.models.layers import Variables
from uda_jax.settings.sections import Settings
from uda_jax.training.data_loader import ReplicatedPart, ShardedPart
from uda_jax.training.metrics import Metrics
from uda_jax.training.optimisers import progress_at
from uda_jax.training.sharding import Parallelism

if TYPE_CHECKING:  # `state.py` imports this file.
    from uda_jax.training.state import TrainState

State: TypeAlias = "TrainState"
Step = Callable[[State, Batch], tuple[State, dict[str, jax.Array]]]


def make_step(stage: Stage, parallelism: Parallelism) -> Step:
    """Returns the step of `stage`. Its metrics are the value of each term, and `loss`, summed over the phases."""

    def step(state: State, batch: Batch) -> tuple[State, dict[str, jax.Array]]:
        augment_key, dropout_key = jax.random.split(jax.random.fold_in(state.key, state.step))
        batch = augment(batch, augment_key, state.settings)
        metrics = {"loss": jnp.zeros(())}
        for number, phase in enumerate(stage.phases):
            state, loss, values = _train_phase(
                state, batch, phase, jax.random.fold_in(dropout_key, number), parallelism
            )
            metrics |= values | {"loss": metrics["loss"] + loss}
        return state.replace(step=state.step + 1), metrics

    return step


def _train_phase(
    state: State, batch: Batch, phase: Phase, key: jax.Array, parallelism: Parallelism
) -> tuple[State, jax.Array, dict[str, jax.Array]]:
    params = traverse_util.flatten_dict(state.params, sep="/")
    progress = progress_at(state.step, state.settings.recipe)

    def loss_fn(trained: dict[str, jax.Array]) -> tuple[ArrayLike, tuple[dict[str, jax.Array], Variables]]:
        whole = parallelism.gather_params(traverse_util.unflatten_dict(params | trained, sep="/"))
        terms, mutated = state.apply_fn(
            state.variables | {"params": whole},
            *(phase, batch, progress),
            method=loss_terms,
            mutable=["batch_stats", STATE],
            rngs={"dropout": key},
        )
        loss = sum(term.weight * term.value for term in terms.values())
        return loss, ({name: term.value for name, term in terms.items()}, mutated)

    # Only the parameters that this phase updates are differentiated. The others get a gradient of 0.
    trained = {path: array for path, array in params.items() if phase.trains(path)}
    (loss, (values, mutated)), grads = jax.value_and_grad(loss_fn, has_aux=True)(trained)
    grads = jax.tree.map(jnp.zeros_like, params) | parallelism.mean_gradients(grads)
    return state.apply_phase(phase, traverse_util.unflatten_dict(grads, sep="/")).with_variables(mutated), loss, values


def loss_terms(network: Network, phase: Phase, batch: Batch, progress: jax.Array) -> dict[str, Term]:
    """The terms of one phase's loss, named `<method>/<term>`. `network` is bound to its variables."""
    records = forward_pass(network, batch, progress, parts_used(network.methods, phase))
    classifier, *regularisers = records
    terms = {classifier: phase.loss(classifier_of(network), records[classifier])}
    if phase.regularised:
        terms |= {name: getattr(network, name)(records[name]) for name in regularisers}
    return {f"{method}/{name}": term for method, its_terms in terms.items() for name, term in its_terms.items()}


def parts_used(methods: Sequence[tuple[str, object]], phase: Phase) -> dict[str, str]:
    """The parts of a batch that go through the network in `phase`, each with its domain."""
    regularisers = methods[1:] if phase.regularised else ()
    classes = [METHODS[name] for name, _ in regularisers]
    uses = {
        "source": phase.uses_source or any(issubclass(kind, Regulariser) and kind.uses_source for kind in classes),
        "target": phase.uses_target or bool(regularisers),
    }
    views = {name: view for name, view in _views_of(methods[:1]).items() if uses[view.domain]} | _views_of(regularisers)
    return {domain: domain for domain in uses if uses[domain]} | {name: view.domain for name, view in views.items()}


def augment(batch: Batch, key: jax.Array, settings: Settings) -> Batch:
    """Turns stored pixels into the network's input, and adds the views that the methods ask for."""

    def on_each(function: Callable[[jax.Array, jax.Array], jax.Array], key: jax.Array, rows: jax.Array) -> jax.Array:
        # An image's key follows from its position in the whole batch, whichever device holds it.
        return jax.vmap(function)(jax.vmap(jax.random.fold_in, (None, 0))(key, batch.positions), rows)

    def usual_view(key: jax.Array, rows: jax.Array) -> jax.Array:
        if rows.dtype != jnp.uint8:  # Features, and images that a user has prepared, stay as they are.
            return rows
        return on_each(lambda key, pixels: training_view(pixels, key, settings.data), key, rows)

    def named_view(key: jax.Array, view: View) -> jax.Array:
        crop_key, own_key = jax.random.split(key)
        rows = usual_view(crop_key, getattr(batch, view.domain))
        return changed_in_unit_range(rows, lambda scaled: on_each(view.augment, own_key, scaled))

    source_key, target_key = jax.random.split(key)
    views = enumerate(_views_of(settings.methods).items())
    return batch._replace(
        source=None if batch.source is None else usual_view(source_key, batch.source),
        target=usual_view(target_key, batch.target),
        views={name: named_view(jax.random.fold_in(key, 2**16 + number), view) for number, (name, view) in views},
    )


def make_steps(stage: Stage, state: State, max_steps: int, parallelism: Parallelism) -> Any:
    """Returns a function that runs up to `max_steps` steps in one call, so that the devices do not wait for Python.

    It maps the state and the two halves of the data loader's `Batches` to the new state and the `Metrics`. The number
    of steps is part of the data, so a shorter call does not compile again.
    """
    step = jax.jit(make_step(stage, parallelism))  # Under `jit` it is traced once, though it is called twice below.

    def run(state: State, sharded: ShardedPart, replicated: ReplicatedPart) -> tuple[State, Metrics]:
        def advance(number: ArrayLike, carry: tuple[State, Metrics | None]) -> tuple[State, Metrics]:
            state, values = step(carry[0], replicated.batch(number, sharded))
            return state, Metrics.of_step(values, state.step).merged_into(carry[1])

        if max_steps == 1:
            return advance(0, (state, None))
        _, metrics = jax.eval_shape(advance, 0, (state, None))
        return jax.lax.fori_loop(0, replicated.num_steps, advance, (state, Metrics.empty(metrics.averages)))

    return parallelism.parallelise(run, state)


def _views_of(methods: Sequence[tuple[str, object]]) -> dict[str, View]:
    return {
        f"{method}/{name}": view
        for method, settings in methods
        for name, view in METHODS[method].views(settings).items()
    }
