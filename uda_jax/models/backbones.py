"""The settings that choose a backbone, and the network and the variables that follow from them."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import flax
import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.errors import InputError, unknown
from uda_jax.fields import bounded
from uda_jax.models import onnx_backbone
from uda_jax.models.architectures import BACKBONES, NO_BACKBONE, NO_WEIGHTS, Architecture, from_description
from uda_jax.models.descriptions import Description
from uda_jax.models.joined import Joined, part_name
from uda_jax.models.layers import Backbone, Variables, variables_under
from uda_jax.models.transformer import LORA
from uda_jax.models.weights import load_weights

AUTO_BACKBONE, REGISTERED_WEIGHTS = "auto", "registered"
# `model.backbone=auto` means the first, unless the backbone is to train or `model.weights` is set.
BEST_BACKBONE, FAST_BACKBONE = "siglip2_base+dinov2_centre", "dinov2_small"
FILLED_IN = ("model.architecture", "model.revisions")  # A run sets these keys itself, when it begins.
_LORA_RECIPE = {"backbone_optimiser": "adam", "backbone_rate": 0.03}
_PAPER_WEIGHTS = {"resnet50": "timm/resnet50.tv_in1k", "resnet101": "timm/resnet101.tv_in1k"}

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    backbone: str = "resnet50"  # A name in `BACKBONES`, a repository or an ONNX file, or several joined by "+".
    weights: str = NO_WEIGHTS  # If the config does not set it, the backbone's default weights are used.
    freeze_backbone: bool = False
    frozen_blocks: int = bounded(0, at_least=0)
    lora_rank: int = bounded(0, at_least=0, at_most=256)
    gradient_checkpointing: bool = False
    # These two widths apply to every method, so that a config compares the methods on the same network.
    bottleneck: int = bounded(256, at_least=0, at_most=2**14)
    discriminator: int = bounded(1024, at_least=1, at_most=2**14)
    architecture: str = ""  # JSON with a `Description` for each part that was read from a repository or a file.
    revisions: str = ""  # `NAME=COMMIT` for each of the weights that came from the hub, separated by commas.

    @property
    def descriptions(self) -> dict[str, Description]:
        return json.loads(self.architecture or "{}")

    @property
    def commits(self) -> dict[str, str]:
        return dict(pair.rpartition("=")[::2] for pair in self.revisions.split(","))


def is_repository(name: str) -> bool:
    """Whether one of `parts_of` is a name on the hub or a path, and not a short name."""
    return "/" in name


def parts_of(backbone: str) -> list[str]:
    """The names in a backbone such as `dinov2_small+siglip_base`, after checking them. Every path gets a slash."""
    names = []
    for name in (name.strip() for name in backbone.split("+")):
        if name not in BACKBONES and not is_repository(name):
            if not (name.lower().endswith(onnx_backbone.SUFFIX) or os.path.isdir(name)):
                error = unknown("model.backbone", name, [*BACKBONES, *[AUTO_BACKBONE] * ("+" not in backbone)])
                raise InputError(f"{error} It may also be a Hugging Face name as ORG/NAME, a folder, or FILE.onnx.")
            name = f"./{name}"
        names.append(name)
    if len(names) > 1 and (len(set(names)) < len(names) or NO_BACKBONE in names):
        raise InputError(f"model.backbone={backbone} cannot be joined. Name different backbones, each once.")
    return names


def architecture_of(settings: ModelSettings) -> Architecture:
    parts = {name: _architecture_of_part(name, settings.descriptions.get(name)) for name in parts_of(settings.backbone)}
    if len(parts) == 1:
        return next(iter(parts.values()))
    builds = tuple((part_name(name, number), part.build) for number, (name, part) in enumerate(parts.items()))
    return Architecture(
        functools.partial(Joined, parts=builds),
        "+".join(part.weights for part in parts.values()),
        range(max(part.sides.start for part in parts.values()), min(part.sides.stop for part in parts.values())),
        # All parts see the same pixels. The last of those that crop the least decides.
        preprocessing=max(
            (part.preprocessing for part in reversed(parts.values())), key=lambda its: its["crop_fraction"]
        ),
        own_code="".join(part.own_code for part in parts.values()),
        is_dense=all(part.is_dense for part in parts.values()),
        is_onnx=any(part.is_onnx for part in parts.values()),
        text_tower=next(filter(None, (part.text_tower for part in parts.values())), None),
    )


def description_of(settings: ModelSettings) -> list[object]:
    """What identifies the network of each part, wherever its files lie."""
    described = settings.descriptions
    return [described[name]["network"] if name in described else name for name in parts_of(settings.backbone)]


def _architecture_of_part(name: str, description: Description | None) -> Architecture:
    if not description:
        return BACKBONES[name]
    return from_description(description, name if is_repository(name) else BACKBONES[name].weights)


def settings_of_parts(settings: ModelSettings) -> list[ModelSettings]:
    """The settings of each backbone that `model.backbone` joins. A single backbone is its own only part."""
    names = parts_of(settings.backbone)
    if len(names) == 1:
        return [settings]
    weights = [settings.weights] * len(names) if settings.weights in ("", NO_WEIGHTS) else settings.weights.split("+")
    if len(weights) != len(names):
        raise InputError(
            f"model.weights is {settings.weights}, but model.backbone joins {len(names)} backbones. "
            "Give weights for each of them, in the same order and joined by +, or leave model.weights unset."
        )
    return [
        dataclasses.replace(settings, backbone=name, weights=spelt_out(its.strip(), name))
        for name, its in zip(names, weights, strict=True)
    ]


def build_backbone(settings: ModelSettings, **options: Any) -> Backbone:
    """`options` are the fields of `Backbone`."""
    low_rank = {"lora_rank": settings.lora_rank} if settings.lora_rank else {}
    return architecture_of(settings).build(**options, **low_rank)


def backbone_recipe(settings: ModelSettings) -> Mapping[str, object]:
    return _LORA_RECIPE if settings.lora_rank else architecture_of(settings).recipe


def spelt_out(weights: str, backbone: str) -> str:
    """Replaces `paper` by the weights that the papers used, or by the default for a backbone that they did not use."""
    if weights.lower() == "paper":
        defaults = (name if is_repository(name) else BACKBONES[name].weights for name in parts_of(backbone))
        return _PAPER_WEIGHTS.get(backbone, "+".join(defaults))
    return NO_WEIGHTS if weights.lower() == NO_WEIGHTS else weights


def pinned_weights(settings: ModelSettings) -> str:
    """The weights of a single backbone, at the commit that the run began with."""
    commit = settings.commits.get(settings.weights)
    return f"{settings.weights.partition('@')[0]}@{commit}" if commit else settings.weights


def trainable(settings: ModelSettings) -> Callable[[Sequence[str]], bool]:
    """Returns a function that says whether training may change the backbone's parameter with the given path."""
    blocks = build_backbone(settings).blocks()[: settings.frozen_blocks + 1]
    frozen = {name for block in blocks for name in block} if settings.frozen_blocks else set()
    return lambda path: path[0] not in frozen and (not settings.lora_rank or any(part.endswith(LORA) for part in path))


def initial_variables(settings: ModelSettings, image_size: int, seed: int) -> Variables:
    """Returns the backbone's `params` and `batch_stats` as NumPy arrays, either pretrained or drawn from `seed`.

    The low-rank layers of `model.lora_rank` are not among them. They are initialised with the method's layers.
    """
    if settings.backbone == NO_BACKBONE:
        return {}
    settings = dataclasses.replace(settings, lora_rank=0)
    if len(parts := settings_of_parts(settings)) > 1:
        each = {part_name(part.backbone, n): initial_variables(part, image_size, seed) for n, part in enumerate(parts)}
        collections = sorted({collection for variables in each.values() for collection in variables})
        return {kind: {name: its[kind] for name, its in each.items() if kind in its} for kind in collections}
    if settings.weights == NO_WEIGHTS:
        return jax.device_get(jit_for_one_call(_initialiser(settings, image_size))(jax.random.key(seed)))
    architecture = architecture_of(settings)
    if settings.weights == REGISTERED_WEIGHTS and architecture.own_variables:
        return jax.tree.map(
            lambda array: np.asarray(array, np.float32), flax.core.unfreeze(dict(architecture.own_variables))
        )
    if architecture.is_onnx:
        return onnx_backbone.load_graph(settings.weights)
    shapes = variable_shapes(settings, image_size)
    try:
        return load_weights(pinned_weights(settings), shapes, settings.backbone, architecture.renames)
    except InputError as error:
        raise InputError(f"model.weights: {error} {_other_weights(settings)}") from error


def variables_of_parts(settings: ModelSettings, variables: Variables) -> list[Variables]:
    """The variables of each of several joined backbones."""
    return [variables_under(part_name(name, n), variables) for n, name in enumerate(parts_of(settings.backbone))]


def jit_for_one_call(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Compiles a function that runs only once, with less optimisation on a CPU.

    There, fully optimising the code that draws random weights takes several times as long as running it.
    """
    on_cpu = jax.default_backend() == "cpu"
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 1} if on_cpu else None)


def variable_shapes(settings: ModelSettings, image_size: int) -> Variables:
    return jax.eval_shape(_initialiser(settings, image_size), jax.random.key(0))


def pooled_width(settings: ModelSettings, image_size: int) -> int:
    encode = functools.partial(build_backbone(settings).apply, train=False)
    image = jax.ShapeDtypeStruct((1, image_size, image_size, 3), jnp.float32)
    return jax.eval_shape(encode, variable_shapes(settings, image_size), image).pooled.shape[-1]


def _other_weights(settings: ModelSettings) -> str:
    """Returns the end of an error message, which suggests other weights. Each suggestion fits the backbone it names."""
    default = architecture_of(settings).weights
    choices = ["model.weights=FILE.safetensors, for a copy that you have"]
    if "/" in default and default != settings.weights:
        choices.append(f"model.weights={default}, the default for {settings.backbone}")
    if settings.backbone != "resnet50":
        choices.append("model.backbone=resnet50 with model.weights=paper, for the papers' ResNet-50")
    choices.append("model.weights=none, to start from random weights")
    return "Or set one of these:" + "".join(f"\n  {choice}" for choice in choices)


def _initialiser(settings: ModelSettings, image_size: int) -> Callable[[jax.Array], Variables]:
    backbone = build_backbone(settings)
    return lambda key: dict(backbone.init(key, jnp.zeros((1, image_size, image_size, 3)), train=False))
