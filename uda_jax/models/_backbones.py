"""The backbones by name, and the settings that choose one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from uda_jax._fields import one_of
from uda_jax.models._layers import Backbone
from uda_jax.models._resnet import ResNet
from uda_jax.models._small_cnn import SmallCnn
from uda_jax.models._weights import load_weights

NO_WEIGHTS = "none"
_PAPER_WEIGHTS = {"resnet50": "timm/resnet50.tv_in1k", "resnet101": "timm/resnet101.tv_in1k"}


class Architecture(NamedTuple):
    build: Callable[..., Backbone]
    weights: str  # The default of `model.weights`.


def _resnet(name: str, depths: tuple[int, ...], *, bottleneck_blocks: bool) -> dict[str, Architecture]:
    build = functools.partial(ResNet, depths=depths, bottleneck_blocks=bottleneck_blocks)
    return {name: Architecture(build, f"timm/{name}.a1_in1k")}


BACKBONES = {
    "small_cnn": Architecture(SmallCnn, NO_WEIGHTS),
    **_resnet("resnet18", (2, 2, 2, 2), bottleneck_blocks=False),
    **_resnet("resnet34", (3, 4, 6, 3), bottleneck_blocks=False),
    **_resnet("resnet50", (3, 4, 6, 3), bottleneck_blocks=True),
    **_resnet("resnet101", (3, 4, 23, 3), bottleneck_blocks=True),
    **_resnet("resnet152", (3, 8, 36, 3), bottleneck_blocks=True),
}


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    backbone: str = one_of("resnet50", BACKBONES)
    weights: str = NO_WEIGHTS  # Follows the backbone unless it is set.
    freeze_backbone: bool = False


def spelt_out(weights: str, backbone: str) -> str:
    """Replaces `paper` by the weights that the papers used, or by the default for a backbone that they did not use."""
    if weights.lower() == "paper":
        return _PAPER_WEIGHTS.get(backbone, BACKBONES[backbone].weights)
    return NO_WEIGHTS if weights.lower() == NO_WEIGHTS else weights


def initial_variables(settings: ModelSettings, seed: int) -> dict[str, Any]:
    """The backbone's `params` and `batch_stats` as NumPy arrays: pretrained, or drawn from `seed`."""
    initialise = functools.partial(BACKBONES[settings.backbone].build().init, train=False)
    arguments = jax.random.key(seed), jnp.zeros((1, 32, 32, 3))
    if settings.weights == NO_WEIGHTS:
        return jax.device_get(jax.jit(initialise)(*arguments))
    return load_weights(settings.weights, jax.eval_shape(initialise, *arguments), settings.backbone)
