"""The backbones by name, and the settings that choose one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from uda_jax._errors import InputError
from uda_jax._fields import bounded, one_of
from uda_jax.models._alexnet import AlexNet
from uda_jax.models._layers import Backbone
from uda_jax.models._lenet import LeNet
from uda_jax.models._resnet import ResNet
from uda_jax.models._small_cnn import SmallCnn
from uda_jax.models._weights import load_weights

NO_WEIGHTS = "none"
_ALEXNET_REMEDY = (
    " Where torchvision and safetensors are installed, this writes AlexNet's ImageNet weights to a file:\n"
    '  python -c "import safetensors.torch as s, torchvision; '
    "s.save_file(torchvision.models.alexnet(weights='IMAGENET1K_V1').state_dict(), 'alexnet.safetensors')\""
)
_PAPER_WEIGHTS = {"resnet50": "timm/resnet50.tv_in1k", "resnet101": "timm/resnet101.tv_in1k"}


class Architecture(NamedTuple):
    build: Callable[..., Backbone]
    weights: str  # The default of `model.weights`. Empty if the hub has no official copy.
    sides: range = range(8, 2049)  # The values of `data.image_size` that it takes.


def _resnet(name: str, depths: tuple[int, ...], *, bottleneck_blocks: bool) -> dict[str, Architecture]:
    build = functools.partial(ResNet, depths=depths, bottleneck_blocks=bottleneck_blocks)
    return {name: Architecture(build, f"timm/{name}.a1_in1k")}


BACKBONES = {
    "small_cnn": Architecture(SmallCnn, NO_WEIGHTS),
    "lenet": Architecture(LeNet, NO_WEIGHTS, range(16, 65)),
    "lenet_plain": Architecture(functools.partial(LeNet, normalised=False), NO_WEIGHTS, range(16, 65)),
    "alexnet": Architecture(AlexNet, "", range(63, 2049)),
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
    gradient_checkpointing: bool = False
    bottleneck: int = bounded(256, at_least=0, at_most=2**14)  # These widths hold for every method, so that
    discriminator: int = bounded(1024, at_least=1, at_most=2**14)  # a config compares methods on one network.


def spelt_out(weights: str, backbone: str) -> str:
    """Replaces `paper` by the weights that the papers used, or by the default for a backbone that they did not use."""
    if weights.lower() == "paper":
        return _PAPER_WEIGHTS.get(backbone, BACKBONES[backbone].weights)
    return NO_WEIGHTS if weights.lower() == NO_WEIGHTS else weights


def check_backbone(settings: ModelSettings, image_size: int) -> None:
    sides = BACKBONES[settings.backbone].sides
    if image_size not in sides:
        raise InputError(
            f"data.image_size is {image_size}, but {settings.backbone} takes {sides[0]} to {sides[-1]}. "
            "Set a size in that range, or another model.backbone."
        )
    if not settings.weights:
        raise InputError(
            f"model.weights is not set, and {settings.backbone} needs it. Give a safetensors file or a hub name, or "
            "none to start from random weights; or set model.backbone=resnet50, whose weights are downloaded."
            + (_ALEXNET_REMEDY if settings.backbone == "alexnet" else "")
        )


def initial_variables(settings: ModelSettings, image_size: int, seed: int) -> dict[str, Any]:
    """The backbone's `params` and `batch_stats` as NumPy arrays: pretrained, or drawn from `seed`."""
    if settings.weights == NO_WEIGHTS:
        return jax.device_get(jit_for_one_call(_initialiser(settings, image_size))(jax.random.key(seed)))
    return load_weights(settings.weights, variable_shapes(settings, image_size), settings.backbone)


def jit_for_one_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, optimising the code that draws random weights takes several times as long as running it."""
    on_cpu = jax.default_backend() == "cpu"
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 1} if on_cpu else None)


def variable_shapes(settings: ModelSettings, image_size: int) -> dict[str, Any]:
    return jax.eval_shape(_initialiser(settings, image_size), jax.random.key(0))


def pooled_width(settings: ModelSettings, image_size: int) -> int:
    encode = functools.partial(BACKBONES[settings.backbone].build().apply, train=False)
    image = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
    return jax.eval_shape(encode, variable_shapes(settings, image_size), image).pooled.shape[-1]


def _initialiser(settings: ModelSettings, image_size: int) -> Callable[[jax.Array], Any]:
    backbone = BACKBONES[settings.backbone].build()
    return lambda key: backbone.init(key, jnp.zeros((1, image_size, image_size, 3)), train=False)
