"""Training steps on random inputs, to be timed. Their values do not change the work."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.models.backbones import BACKBONES, initial_variables
from uda_jax.training.feed import TrainingData
from uda_jax.training.settings import Settings
from uda_jax.training.sharding import Layout
from uda_jax.training.trainer import Trainer

NUM_CLASSES = 31

Steps = Callable[[], None]  # Returns once the devices have finished.


def training_steps(settings: Settings, layout: Layout, inputs: np.ndarray, steps: int) -> Steps:
    """The trainer's own feed and program. `inputs` serves as both domains."""
    labels = np.random.default_rng(0).integers(0, NUM_CLASSES, len(inputs), np.int32)
    trainer = Trainer(settings, TrainingData(*layout.replicate((inputs, labels, inputs))), NUM_CLASSES, layout)
    state = layout.replicate(jax.device_get(trainer.initial_state({})))
    dispatch, length = trainer.dispatcher(trainer.stages[0], state), min(steps, trainer.feed.max_steps)
    assert steps % length == 0
    calls = trainer.feed.calls((range(start, start + length) for start in itertools.count(0, length)), None)

    def run() -> None:
        nonlocal state
        for call in itertools.islice(calls, steps // length):
            state, _ = dispatch(state, call)
        jax.block_until_ready(state)

    return run


def bare_backbone_steps(settings: Settings, layout: Layout, steps: int) -> Steps:
    """The backbone's forward and backward pass on as many images, with no augmentation, method or optimiser."""
    side, num_images = settings.data.image_size, 2 * settings.recipe.batch_size
    backbone = BACKBONES[settings.model.backbone].build(dtype=settings.train.precision, on_one_cpu=layout.is_one_cpu)
    variables = layout.replicate(initial_variables(settings.model, side, seed=0))
    images = layout.by_device(np.random.default_rng(0).standard_normal((num_images, side, side, 3), np.float32))

    def loss(params: Any, variables: dict[str, Any], images: jax.Array) -> jax.Array:
        encoding: Any = backbone.apply(variables | {"params": params}, images, train=True, mutable=["batch_stats"])[0]
        return jnp.sum(encoding.pooled**2)

    arguments = variables["params"], variables, images
    gradients_of = jax.jit(jax.grad(loss), out_shardings=layout.replicated).lower(*arguments).compile()

    def run() -> None:
        for _ in range(steps):
            gradients = gradients_of(*arguments)
        jax.block_until_ready(gradients)

    return run
