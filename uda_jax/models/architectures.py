"""The backbones that have a short name, and how any backbone is built from its description."""

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from flax.typing import VariableDict

from uda_jax.models import layouts
from uda_jax.models.alexnet import AlexNet
from uda_jax.models.convnext import ConvNext
from uda_jax.models.descriptions import Description, Fields, Preprocessing, preprocessing
from uda_jax.models.layers import Backbone, NoBackbone
from uda_jax.models.lenet import DigitsLeNet, LeNet
from uda_jax.models.onnx_backbone import OnnxBackbone
from uda_jax.models.resnet import RESNETS, ResNet
from uda_jax.models.small_cnn import SmallCnn
from uda_jax.models.text_tower import TextTower
from uda_jax.models.transformer import BlockForm
from uda_jax.models.vit import VisionTransformer

NO_BACKBONE = NO_WEIGHTS = "none"
_AS_IN_THE_PAPERS = preprocessing(224, 256, "squash", "bilinear")
_WHOLE = preprocessing(224, 224, "squash", "bilinear")
# DINOv2's patch embedding has very small weights and large gradients. SGD destroys it, even at a hundredth of the
# learning rate that suits a ResNet.
_GENTLE_RECIPE = {"backbone_optimiser": "relative_adam", "backbone_rate": 0.01}


class Architecture(NamedTuple):
    """Describes a backbone: how to build it, and which weights and images it takes."""

    build: Callable[..., Backbone]
    weights: str  # The default of `model.weights`. Empty if the hub has no official copy.
    sides: range = range(8, 2049)  # The values of `data.image_size` that it takes.
    renames: layouts.Renames = MappingProxyType({})
    preprocessing: Preprocessing = _AS_IN_THE_PAPERS
    recipe: Mapping[str, object] = {}  # Defaults for `train.` keys. They take priority over the method's defaults.
    own_code: str = ""  # For a user's backbone, a fingerprint of its code.
    own_imports: str = ""  # The same for the user's files that this code imports.
    own_variables: VariableDict | None = None  # For a user's backbone, the variables given to `register`.
    is_dense: bool = False  # Whether it is a `DenseBackbone`, and so takes low-rank layers and gains from bfloat16.
    is_onnx: bool = False
    text_tower: Callable[..., TextTower] | None = None

    @property
    def runs_by_core(self) -> bool:
        """Whether a CPU is fastest if each of its cores gets a few images of its own."""
        return self.is_dense or self.is_onnx


def from_description(description: Description, weights: str) -> Architecture:
    fields, steps = _as_arguments(description["network"]), description["preprocessing"]
    if description["family"] == "resnet":
        return Architecture(functools.partial(ResNet, **fields), weights, renames=layouts.RESNET, preprocessing=steps)
    if description["family"] == "onnx":
        side = steps["image_size"]
        graph = functools.partial(OnnxBackbone, **fields)
        return Architecture(graph, weights, range(side, side + 1), preprocessing=steps, is_onnx=True)
    dense = functools.partial(Architecture, weights=weights, preprocessing=steps, recipe=_GENTLE_RECIPE, is_dense=True)
    if description["family"] == "convnext":
        sides = range(fields["patch"] * 2 ** (len(fields["depths"]) - 1), 2049)
        return dense(functools.partial(ConvNext, **fields), sides=sides, renames=layouts.CONVNEXT)
    texts = functools.partial(TextTower, **_as_arguments(description["texts"])) if "texts" in description else None
    build = functools.partial(VisionTransformer, **fields)
    return dense(build, sides=range(fields["patch"], 1025), renames=layouts.IMAGE_TOWER, text_tower=texts)


def _as_arguments(fields: Fields) -> dict[str, Any]:
    """A Flax module must be hashable, but JSON has only lists and dictionaries."""
    return {
        name: BlockForm(**_as_arguments(value))
        if name == "form"
        else tuple(value)
        if isinstance(value, list)
        else value
        for name, value in fields.items()
    }


def _resnet(name: str) -> Architecture:
    description = Description(family="resnet", network=RESNETS[name], preprocessing=_AS_IN_THE_PAPERS)
    return from_description(description, f"timm/{name}.a1_in1k")


def _transformer(weights: str, network: Fields, steps: Preprocessing, texts: Fields | None = None) -> Architecture:
    description = Description(family="transformer", network={"patch": 16} | network, preprocessing=steps)
    if texts:
        description["texts"] = texts
    return from_description(description, weights)


def _dinov2(weights: str, width: int, steps: Preprocessing, **changes: float) -> Architecture:
    network = {"width": width, "patch": 14, "trained_grid": 37, "form": {"heads": width // 64, "layer_scale": True}}
    return _transformer(weights, network | changes, steps)


def _siglip(weights: str, interpolation: str, texts: Fields) -> Architecture:
    form = {"form": {"activation": "gelu_tanh"}}
    network = form | _AROUND_ZERO | {"class_token": False, "placed_prefix": 0, "pooling": "attention"}
    return _transformer(weights, network, preprocessing(224, 224, "squash", interpolation), form | texts)


_AROUND_ZERO: Fields = {"mean": [0.5] * 3, "std": [0.5] * 3}
BACKBONES = {
    NO_BACKBONE: Architecture(NoBackbone, NO_WEIGHTS),
    "small_cnn": Architecture(SmallCnn, NO_WEIGHTS),
    "lenet": Architecture(LeNet, NO_WEIGHTS, range(16, 65)),
    "lenet_plain": Architecture(functools.partial(LeNet, normalised=False), NO_WEIGHTS, range(16, 65)),
    "lenet_digits": Architecture(DigitsLeNet, NO_WEIGHTS, range(16, 65)),
    "alexnet": Architecture(AlexNet, "", range(63, 2049)),
    **{name: _resnet(name) for name in RESNETS},
    "vit_b16": _transformer(
        "google/vit-base-patch16-224",
        _AROUND_ZERO | {"form": {"epsilon": 1e-12}},
        _WHOLE,
    )._replace(recipe={}),
    # These two depart from their repository, whose preprocessing has measured worse. The second is for joining to a
    # backbone that sees whole images, so it crops them itself.
    "dinov2_small": _dinov2("facebook/dinov2-small", 384, _AS_IN_THE_PAPERS),
    "dinov2_centre": _dinov2("facebook/dinov2-small", 384, _WHOLE, kept_share=0.875)._replace(sides=range(16, 1025)),
    "dinov2_base": _dinov2("facebook/dinov2-base", 768, preprocessing(224, 256, "shorter_side", "bicubic")),
    "siglip_base": _siglip("google/siglip-base-patch16-224", "bicubic", {}),
    "siglip2_base": _siglip("google/siglip2-base-patch16-224", "bilinear", {"vocabulary": 256_000, "padding": "<pad>"}),
}
