"""Training steps on random inputs, to be timed. Their values do not change the work."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.models.backbones import build_backbone, initial_variables
from uda_jax.models.layers import Variables
from uda_jax.settings.sections import Settings
from uda_jax.training.data_loader import DataLoader, TrainingData
from uda_jax.training.hooks import Hooks
from uda_jax.training.loop import compile_train_steps
from uda_jax.training.sharding import Parallelism
from uda_jax.training.state import as_numpy, seed_key, sizes_of, state_initialiser

NUM_CLASSES = 31

Steps = Callable[[], None]  # Returns once the devices have finished.


def training_steps(settings: Settings, parallelism: Parallelism, inputs: np.ndarray, steps: int) -> Steps:
    """Runs the trainer's own data loader and step. `inputs` serves as both domains."""
    labels = np.random.default_rng(0).integers(0, NUM_CLASSES, len(inputs), np.int32)
    every_call_is_full = dataclasses.replace(settings.train, log_every=0, eval_every=0, checkpoint_every=0)
    settings = dataclasses.replace(settings, train=every_call_is_full)
    loader = DataLoader(TrainingData(*parallelism.replicate((inputs, labels, inputs))), settings, parallelism)
    initialise = state_initialiser(settings, inputs, sizes_of(settings, NUM_CLASSES, len(inputs)), parallelism)
    state = parallelism.shard_state(as_numpy(initialise(seed_key(settings), {})))
    train_steps = compile_train_steps(state.stages[0], state, loader, parallelism, Hooks())

    def run() -> None:
        nonlocal state
        for batches in loader.load(range(steps)):
            state, _ = train_steps(state, batches)
        jax.block_until_ready(state)

    return run


def bare_backbone_steps(settings: Settings, parallelism: Parallelism, steps: int) -> Steps:
    """The backbone's forward and backward pass on as many images, with no augmentation, method or optimiser."""
    side, num_images = settings.data.image_size, 2 * settings.recipe.batch_size
    backbone = build_backbone(settings.model, dtype=settings.train.precision, on_one_cpu=parallelism.is_one_cpu)
    variables = parallelism.replicate(initial_variables(settings.model, side, seed=0))
    images = parallelism.shard_rows(np.random.default_rng(0).standard_normal((num_images, side, side, 3), np.float32))

    def loss(params: Variables, variables: Variables, images: jax.Array) -> jax.Array:
        encoding: Any = backbone.apply(variables | {"params": params}, images, train=True, mutable=["batch_stats"])[0]
        return jnp.sum(encoding.pooled**2)

    arguments = variables["params"], variables, images
    gradients_of = jax.jit(jax.grad(loss), out_shardings=parallelism.replicated).lower(*arguments).compile()

    def run() -> None:
        for _ in range(steps):
            gradients = gradients_of(*arguments)
        jax.block_until_ready(gradients)

    return run
