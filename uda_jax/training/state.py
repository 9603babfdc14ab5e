"""The train state. It holds everything that changes during training, and so everything that a checkpoint needs."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from flax.training import train_state
from flax.typing import VariableDict

from uda_jax.data.augment import evaluation_view
from uda_jax.data.rows import Rows
from uda_jax.data.task import Task
from uda_jax.errors import first_few
from uda_jax.methods.base import STATE, Batch, ClassTexts, Outputs, Phase, Sizes, Stage
from uda_jax.methods.network import Network, backbone_variables
from uda_jax.methods.recipe import Optimiser, in_backbone
from uda_jax.methods.registry import classifier_class
from uda_jax.models.backbones import build_backbone, jit_for_one_call, trainable
from uda_jax.models.layers import Variables
from uda_jax.settings.sections import Settings
from uda_jax.training.optimisers import make_optimiser, path_of
from uda_jax.training.row_mapping import Tree
from uda_jax.training.sharding import Parallelism
from uda_jax.training.step import augment, loss_terms, parts_used

TRAINED = ("params", "batch_stats")  # The collections that a later run can start from.

_log = logging.getLogger(__name__)


class TrainState(train_state.TrainState):
    """Flax's train state, with the other things that a method carries from step to step."""

    batch_stats: Variables
    method_state: Variables  # By the method's name: prototypes, pseudo-labels, a teacher and the like.
    key: jax.Array  # It never changes. Each step folds its number into it.
    settings: Settings = flax.struct.field(pytree_node=False)
    stages: tuple[Stage, ...] = flax.struct.field(pytree_node=False)

    @property
    def variables(self) -> Variables:
        """The Flax collections, as `apply_fn` takes them."""
        return {"params": self.params, "batch_stats": self.batch_stats, STATE: self.method_state}

    def with_variables(self, variables: VariableDict) -> "TrainState":
        """Replaces the collections that `variables` has."""
        merged = {**self.variables, **variables}
        return self.replace(params=merged["params"], batch_stats=merged["batch_stats"], method_state=merged[STATE])

    def predict(self, inputs: jax.Array) -> Outputs:
        """The `features` and `logits` for target inputs, without augmentation."""
        inputs = evaluation_view(inputs, self.settings.data) if inputs.dtype == jnp.uint8 else inputs
        return self.apply_fn(self.variables, inputs)._replace(maps=None)

    def apply_phase(self, phase: Phase, grads: optax.Updates) -> "TrainState":
        """Updates the parameters with the optimisers of `phase`. It does not count a step."""
        updates, opt_state = self.tx.update(grads, self.opt_state, self.params, step=self.step, phase=phase)
        return self.replace(params=optax.apply_updates(self.params, updates), opt_state=opt_state)

    def apply_gradients(self, *, grads: optax.Updates, **kwargs: object) -> "TrainState":
        """As in Flax. If the method has several phases, this uses the optimisers of the first."""
        return self.apply_phase(self.stages[0].phases[0], grads).replace(step=self.step + 1, **kwargs)


def initial_state(
    settings: Settings, task: Task, parallelism: Parallelism
) -> tuple[TrainState, Callable[[], TrainState]]:
    """Returns the shapes and shardings of the state, and a function that creates it in NumPy arrays."""
    sizes = sizes_of(settings, task.num_classes, len(task.target), task.class_prior, task.class_texts)
    sizes = sizes._replace(labelled=len(task.labelled.rows), prior_is_given=bool(settings.data.class_prior.strip()))
    initialise = state_initialiser(settings, task.target, sizes, parallelism)

    def create() -> TrainState:
        state = as_numpy(initialise(seed_key(settings), backbone_variables(task.variables)))
        return state.with_variables(_with_layers_of(task.variables, state.variables))

    return parallelism.shard_state(jax.eval_shape(initialise, seed_key(settings), {})), create


def _with_layers_of(start: VariableDict, variables: Variables) -> Variables:
    """Replaces each layer above the backbone that `start` has with the same shape."""
    own = traverse_util.flatten_dict({name: variables[name] for name in TRAINED}, keep_empty_nodes=True)
    theirs = {path: array for path, array in traverse_util.flatten_dict(start).items() if path[1] != "backbone"}
    if not theirs:
        return variables

    def shapes(flat: Mapping[tuple[str, ...], np.ndarray], layer: tuple[str, ...]) -> dict[tuple[str, ...], object]:
        return {path: array.shape for path, array in flat.items() if path[1:3] == layer}

    layers = {path[1:3] for path in own if len(path) > 2 and path[1] != "backbone"}
    # If a shared layer has another shape, the features change, and no layer above them can be kept.
    differing = {layer for layer in layers if shapes(own, layer) != shapes(theirs, layer)}
    fresh = layers if any(shapes(theirs, layer) for layer in differing) else differing
    if fresh:
        _log.info("train.start_from: starting %s afresh.", first_few(sorted(map("/".join, fresh))))
    return variables | traverse_util.unflatten_dict(
        own | {path: theirs[path] for path in own if path[1:3] in layers - fresh}
    )


def state_initialiser(
    settings: Settings, inputs: Rows | np.ndarray | jax.ShapeDtypeStruct, sizes: Sizes, parallelism: Parallelism
) -> Callable[[jax.Array, Variables], TrainState]:
    """Returns a jitted function from a key and the backbone's starting variables to the state at step 0.

    Of `inputs`, only the shape of a row and the dtype matter. An empty dictionary gives the backbone random weights.
    """
    stages = stages_of(settings)
    tx = make_optimiser(stages, settings.recipe)
    build = functools.partial(
        build_backbone,
        settings.model,
        dtype=settings.train.precision,
        gradient_checkpointing=settings.model.gradient_checkpointing,
        on_one_cpu=parallelism.is_one_cpu,
    )

    def build_network(axis_name: str | None, *gather: Callable) -> Network:
        backbone = None if settings.model.freeze_backbone else build(axis_name=axis_name)
        return Network(backbone, settings.methods, sizes, *gather)

    apply_fn = build_network(parallelism.axis_name, parallelism.gather_rows).apply

    def initialise(key: jax.Array, backbone: Variables) -> TrainState:
        init_key, train_key = jax.random.split(key)
        rows = jnp.zeros((settings.recipe.batch_size, *inputs.shape[1:]), inputs.dtype)
        integers = jnp.zeros(len(rows), jnp.int32)
        batch = augment(Batch(rows, rows, integers, integers, integers), key, settings)

        def visit_every_layer(network: Network) -> None:
            for phase in (phase for stage in stages for phase in stage.phases):
                loss_terms(network, phase, batch, jnp.zeros(()))

        # Initialising happens on one device, so this network has no collectives. It has the same variables.
        created = build_network(None).init({"params": init_key, "dropout": init_key}, method=visit_every_layer)
        variables: Variables = {name: dict(created.get(name, {})) for name in ("params", "batch_stats", STATE)}
        for name, collection in ({} if settings.model.freeze_backbone else backbone).items():
            # Whatever the starting variables lack, such as low-rank layers, keeps its random values.
            drawn, given = map(traverse_util.flatten_dict, (variables[name].get("backbone", {}), collection))
            variables[name]["backbone"] = traverse_util.unflatten_dict(drawn | given)
        return TrainState(
            step=jnp.zeros((), jnp.int32),
            apply_fn=apply_fn,
            params=variables["params"],
            tx=tx,
            opt_state=tx.init(variables["params"]),
            batch_stats=variables["batch_stats"],
            method_state=variables[STATE],
            key=train_key,
            settings=settings,
            stages=stages,
        )

    return jit_for_one_call(initialise)


def sizes_of(
    settings: Settings,
    num_classes: int,
    num_targets: int,
    class_prior: Iterable[float] = (),
    class_texts: np.ndarray | None = None,
) -> Sizes:
    widths = settings.model.bottleneck, settings.model.discriminator
    texts = None if class_texts is None else ClassTexts(class_texts)
    return Sizes(num_classes, num_targets, *widths, tuple(map(float, class_prior)), texts)


def seed_key(settings: Settings) -> jax.Array:
    """The run's key, as plain integers, which any checkpoint format can hold."""
    return jax.random.PRNGKey(settings.run.seed)


def stages_of(settings: Settings) -> tuple[Stage, ...]:
    """The classifier's stages. Their optimisers leave out what `model.frozen_blocks` and `lora_rank` freeze."""
    may_train = trainable(settings.model)

    def without_frozen_layers(optimiser: Optimiser) -> Optimiser:
        def selects(path: str) -> bool:
            return optimiser.selects(path) and (not in_backbone(path) or may_train(path.split("/")[1:]))

        return dataclasses.replace(optimiser, selects=selects)

    def changed(phase: Phase) -> Phase:
        return dataclasses.replace(phase, optimisers=tuple(map(without_frozen_layers, phase.optimisers)))

    name, its_settings = settings.methods[0]
    stages = classifier_class(name).stages(its_settings, settings.recipe)
    return tuple(dataclasses.replace(stage, phases=tuple(map(changed, stage.phases))) for stage in stages)


def needs_source(settings: Settings) -> bool:
    """Whether any phase of the method reads source data."""
    phases = (phase for stage in stages_of(settings) for phase in stage.phases)
    return any("source" in parts_used(settings.methods, phase).values() for phase in phases)


def arrays_by_path(tree: object) -> dict[str, Any]:
    """The leaves of any pytree, under names such as "params/backbone/conv1/kernel"."""
    return {path_of(keys): array for keys, array in jax.tree.leaves_with_path(tree)}


def with_arrays(tree: Tree, arrays: Mapping[str, object]) -> Tree:
    """The inverse of `arrays_by_path`: a pytree with the structure of `tree`, and the leaves in `arrays`."""
    return jax.tree.map_with_path(lambda keys, _: arrays[path_of(keys)], tree)


def as_numpy(tree: Tree) -> Tree:
    """Copies of the arrays. On a CPU, an array that is only fetched would share the device's buffer."""
    return jax.tree.map(np.array, jax.device_get(tree))
