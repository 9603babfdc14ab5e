"""Estimates how long fine-tuning would take on a CPU."""

import functools
import logging
import timeit
from typing import cast

import jax
import jax.numpy as jnp

from uda_jax.models.architectures import NO_WEIGHTS
from uda_jax.models.backbones import architecture_of, build_backbone
from uda_jax.progress import duration_in_words
from uda_jax.settings.sections import Settings

_PASSES_PER_STEP = 3  # The gradients for the inputs and for the weights each cost as much as the forward pass.
# A step's speed divided by that of the timed convolution, as measured with ResNet-18 and ResNet-50 on 2 cores of an
# EPYC.
_EFFICIENCY = 1.2

_log = logging.getLogger(__name__)


def announce_time_on_cpu(settings: Settings) -> None:
    """Tells the user, before any long work, how long fine-tuning would take on a CPU."""
    model = settings.model
    meant_for_cpu = architecture_of(model).weights == NO_WEIGHTS
    if jax.default_backend() == "cpu" and not (model.freeze_backbone or meant_for_cpu):
        _log.info(
            "There is no accelerator. On this CPU, fine-tuning %s for %d steps will take roughly %s. "
            "With --config.model.freeze_backbone=True, each image passes through it only once.",
            *(
                model.backbone,
                settings.recipe.steps,
                duration_in_words(settings.recipe.steps * seconds_per_step(settings)),
            ),
        )


def seconds_per_step(settings: Settings) -> float:
    """An estimate from the backbone's operations and one timed convolution. Compiling the step would take a minute."""
    backbone, side = build_backbone(settings.model), settings.data.image_size
    image = jax.ShapeDtypeStruct((1, side, side, 3), jnp.float32)
    variables = jax.eval_shape(functools.partial(backbone.init, train=False), jax.random.key(0), image)
    forward = _operations(jax.jit(functools.partial(backbone.apply, train=False)).lower(variables, image))
    return _PASSES_PER_STEP * forward * 2 * settings.recipe.batch_size / (_EFFICIENCY * _operations_per_second())


def _operations_per_second() -> float:
    def loss(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
        layout = "NHWC", "HWIO", "NHWC"
        return jnp.sum(jax.lax.conv_general_dilated(inputs, kernel, (1, 1), "SAME", dimension_numbers=layout) ** 2)

    arguments = jnp.ones((16, 28, 28, 128)), jnp.ones((3, 3, 128, 128))
    lowered = jax.jit(jax.grad(loss, (0, 1))).lower(*arguments)
    program = lowered.compile()
    seconds = min(timeit.repeat(lambda: jax.block_until_ready(program(*arguments)), number=1, repeat=3))
    return _operations(lowered) / seconds


def _operations(lowered: jax.stages.Lowered) -> float:
    return cast(dict[str, float], lowered.cost_analysis())["flops"]
