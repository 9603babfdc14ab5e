"""The backbones by name, and the settings that choose one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from flax.typing import VariableDict

from uda_jax.errors import InputError, first_few, unknown
from uda_jax.fields import bounded
from uda_jax.models import resnet, siglip, vit
from uda_jax.models.alexnet import AlexNet
from uda_jax.models.joined import Joined
from uda_jax.models.layers import Backbone, NoBackbone, Variables
from uda_jax.models.lenet import DigitsLeNet, LeNet
from uda_jax.models.resnet import ResNet
from uda_jax.models.small_cnn import SmallCnn
from uda_jax.models.transformer import LORA
from uda_jax.models.weights import load_weights

NO_BACKBONE, AUTO_BACKBONE = "none", "auto"
NO_WEIGHTS, REGISTERED_WEIGHTS = "none", "registered"
_ALEXNET_REMEDY = (
    " Where torchvision and safetensors are installed, this writes AlexNet's ImageNet weights to a file:\n"
    '  python -c "import safetensors.torch as s, torchvision; '
    "s.save_file(torchvision.models.alexnet(weights='IMAGENET1K_V1').state_dict(), 'alexnet.safetensors')\""
)
_GENTLE_RECIPE = {"backbone_optimiser": "relative_adam", "backbone_rate": 0.01}
_LORA_RECIPE = {"backbone_optimiser": "adam", "backbone_rate": 0.03}
_PAPER_WEIGHTS = {"resnet50": "timm/resnet50.tv_in1k", "resnet101": "timm/resnet101.tv_in1k"}

_Result = TypeVar("_Result")


class Architecture(NamedTuple):
    """Describes a backbone: how to build it, and which weights and image sizes it takes."""

    build: Callable[..., Backbone]
    weights: str  # The default of `model.weights`. Empty if the hub has no official copy.
    sides: range = range(8, 2049)  # The values of `data.image_size` that it takes.
    renames: Mapping[str, Any] = {}  # Substitutions that turn an array's name in a weights file into ours.
    recipe: Mapping[str, object] = {}  # Defaults for `train.` keys. They take priority over the method's defaults.
    own_code: str = ""  # For a user's backbone, a fingerprint of its code.
    own_imports: str = ""  # The same for the user's files that this code imports.
    own_variables: VariableDict | None = None  # For a user's backbone, the variables given to `register`.
    is_transformer: bool = False
    sees_whole_images: bool = False  # Whether it was pretrained without cropping.
    text_tower: Callable[..., siglip.SiglipTexts] | None = None


def _resnet(name: str, depths: tuple[int, ...], *, bottleneck_blocks: bool) -> dict[str, Architecture]:
    build = functools.partial(ResNet, depths=depths, bottleneck_blocks=bottleneck_blocks)
    return {name: Architecture(build, f"timm/{name}.a1_in1k", renames=resnet.RENAMES)}


def _transformer(weights: str, kind: type = vit.VisionTransformer, *, patch: int, **options: Any) -> Architecture:
    build = functools.partial(kind, patch=patch, **options)
    return Architecture(build, weights, range(patch, 1025), vit.RENAMES, is_transformer=True)


def _dinov2(weights: str, **options: Any) -> Architecture:
    # DINOv2's patch embedding has very small weights and large gradients. SGD destroys it, even at a hundredth of the
    # learning rate that suits a ResNet.
    return _transformer(weights, patch=14, trained_grid=37, dinov2=True, **options)._replace(recipe=_GENTLE_RECIPE)


def _siglip(weights: str) -> Architecture:
    images = _transformer(weights, siglip.SiglipImages, patch=16)
    return images._replace(
        renames=siglip.IMAGE_RENAMES, recipe=_GENTLE_RECIPE, sees_whole_images=True, text_tower=siglip.SiglipTexts
    )


BACKBONES = {
    NO_BACKBONE: Architecture(NoBackbone, NO_WEIGHTS),
    "small_cnn": Architecture(SmallCnn, NO_WEIGHTS),
    "lenet": Architecture(LeNet, NO_WEIGHTS, range(16, 65)),
    "lenet_plain": Architecture(functools.partial(LeNet, normalised=False), NO_WEIGHTS, range(16, 65)),
    "lenet_digits": Architecture(DigitsLeNet, NO_WEIGHTS, range(16, 65)),
    "alexnet": Architecture(AlexNet, "", range(63, 2049)),
    **_resnet("resnet18", (2, 2, 2, 2), bottleneck_blocks=False),
    **_resnet("resnet34", (3, 4, 6, 3), bottleneck_blocks=False),
    **_resnet("resnet50", (3, 4, 6, 3), bottleneck_blocks=True),
    **_resnet("resnet101", (3, 4, 23, 3), bottleneck_blocks=True),
    **_resnet("resnet152", (3, 8, 36, 3), bottleneck_blocks=True),
    "vit_b16": _transformer("google/vit-base-patch16-224", patch=16),
    "dinov2_small": _dinov2("facebook/dinov2-small", width=384, heads=6),
    "dinov2_base": _dinov2("facebook/dinov2-base"),
    "siglip_base": _siglip("google/siglip-base-patch16-224"),
}


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    backbone: str = "resnet50"  # A name in `BACKBONES`, several names joined by "+", or "auto".
    weights: str = NO_WEIGHTS  # If the config does not set it, the backbone's default weights are used.
    freeze_backbone: bool = False
    frozen_blocks: int = bounded(0, at_least=0)
    lora_rank: int = bounded(0, at_least=0, at_most=256)
    gradient_checkpointing: bool = False
    # These two widths apply to every method, so that a config compares the methods on the same network.
    bottleneck: int = bounded(256, at_least=0, at_most=2**14)
    discriminator: int = bounded(1024, at_least=1, at_most=2**14)


def parts_of(backbone: str) -> list[str]:
    """The names in a backbone such as `dinov2_small+siglip_base`, after checking them."""
    names = [name.strip() for name in backbone.split("+")]
    for name in names:
        if name not in BACKBONES:
            raise unknown("model.backbone", name, [*BACKBONES, *[AUTO_BACKBONE] * (len(names) == 1)])
        if len(names) > 1 and (names.count(name) > 1 or name == NO_BACKBONE):
            raise InputError(f"model.backbone={backbone} cannot be joined. Name different backbones, each once.")
    return names


def architecture_of(backbone: str) -> Architecture:
    parts = {name: BACKBONES[name] for name in parts_of(backbone)}
    if len(parts) == 1:
        return next(iter(parts.values()))
    return Architecture(
        functools.partial(Joined, parts=tuple((name, part.build) for name, part in parts.items())),
        "+".join(part.weights for part in parts.values()),
        range(max(part.sides.start for part in parts.values()), min(part.sides.stop for part in parts.values())),
        own_code="".join(part.own_code for part in parts.values()),
        is_transformer=all(part.is_transformer for part in parts.values()),
        sees_whole_images=any(part.sees_whole_images for part in parts.values()),
        text_tower=next(filter(None, (part.text_tower for part in parts.values())), None),
    )


def settings_of_parts(settings: ModelSettings) -> list[ModelSettings]:
    """The settings of each backbone that `model.backbone` joins. A single backbone is its own only part."""
    names = parts_of(settings.backbone)
    if len(names) == 1:
        return [settings]
    weights = [NO_WEIGHTS] * len(names) if settings.weights == NO_WEIGHTS else settings.weights.split("+")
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
    return architecture_of(settings.backbone).build(**options, **low_rank)


def backbone_recipe(backbone: str, lora_rank: int) -> Mapping[str, object]:
    return _LORA_RECIPE if lora_rank else architecture_of(backbone).recipe


def spelt_out(weights: str, backbone: str) -> str:
    """Replaces `paper` by the weights that the papers used, or by the default for a backbone that they did not use."""
    if weights.lower() == "paper":
        return _PAPER_WEIGHTS.get(backbone, architecture_of(backbone).weights)
    return NO_WEIGHTS if weights.lower() == NO_WEIGHTS else weights


def check_backbone(settings: ModelSettings, image_size: int) -> None:
    if len(parts := settings_of_parts(settings)) > 1:
        if settings.frozen_blocks or settings.lora_rank or not settings.freeze_backbone:
            raise InputError(
                f"The joined backbones of model.backbone={settings.backbone} cannot be trained. Set "
                "model.freeze_backbone=True and leave model.frozen_blocks and model.lora_rank at 0, or choose one."
            )
        for part in parts:
            check_backbone(part, image_size)
        return
    if settings.lora_rank and not BACKBONES[settings.backbone].is_transformer:
        raise InputError(
            f"model.lora_rank is for transformers, and {settings.backbone} is not one. "
            "Set it to 0, or choose a backbone such as dinov2_small."
        )
    sides = BACKBONES[settings.backbone].sides
    if image_size not in sides:
        raise InputError(
            f"data.image_size is {image_size}, but {settings.backbone} takes {sides[0]} to {sides[-1]}. "
            "Set a size in that range, or another model.backbone."
        )
    if settings.frozen_blocks > (count := len(BACKBONES[settings.backbone].build().blocks()[1:])):
        raise InputError(
            f"model.frozen_blocks is {settings.frozen_blocks}, but {settings.backbone} has {count} that can be frozen. "
            "Lower it, or set model.freeze_backbone=True to freeze everything."
        )
    if BACKBONES[settings.backbone].own_code:
        _check_own_backbone(settings, image_size)
    if not settings.weights:
        raise InputError(
            f"model.weights is not set, and {settings.backbone} needs it. Give a safetensors file or a hub name, or "
            "none to start from random weights; or set model.backbone=resnet50, whose weights are downloaded."
            + (_ALEXNET_REMEDY if settings.backbone == "alexnet" else "")
        )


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
        each = {part.backbone: initial_variables(part, image_size, seed) for part in parts}
        collections = sorted({collection for variables in each.values() for collection in variables})
        return {kind: {name: its[kind] for name, its in each.items() if kind in its} for kind in collections}
    if settings.weights == NO_WEIGHTS:
        return jax.device_get(jit_for_one_call(_initialiser(settings, image_size))(jax.random.key(seed)))
    architecture = BACKBONES[settings.backbone]
    if settings.weights == REGISTERED_WEIGHTS and architecture.own_variables:
        return jax.tree.map(
            lambda array: np.asarray(array, np.float32), flax.core.unfreeze(dict(architecture.own_variables))
        )
    shapes = variable_shapes(settings, image_size)
    return load_weights(settings.weights, shapes, settings.backbone, architecture.renames, _other_weights(settings))


def variables_under(name: str, variables: VariableDict) -> Variables:
    """The variables of the submodule `name`, from each collection that has any."""
    return {kind: collection[name] for kind, collection in variables.items() if name in collection}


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
    default = BACKBONES[settings.backbone].weights
    choices = ["model.weights=FILE.safetensors, for a copy that you have"]
    if "/" in default and default != settings.weights:
        choices.append(f"model.weights={default}, the default for {settings.backbone}")
    if settings.backbone != "resnet50":
        choices.append("model.backbone=resnet50 with model.weights=paper, for the papers' ResNet-50")
    choices.append("model.weights=none, to start from random weights")
    return "Or set one of these:" + "".join(f"\n  {choice}" for choice in choices)


def _check_own_backbone(settings: ModelSettings, image_size: int) -> None:
    def shapes_of(variables: VariableDict) -> set[tuple[str, tuple[int, ...]]]:
        return {(path, np.shape(array)) for path, array in traverse_util.flatten_dict(dict(variables), sep="/").items()}

    name, given = settings.backbone, BACKBONES[settings.backbone].own_variables
    try:
        expected = variable_shapes(settings, image_size)
    except Exception as error:  # The module is the user's code, so it may raise any error.
        raise InputError(
            f"The backbone {name} fails on images of {image_size} pixels ({type(error).__name__}: {error}). "
            "Its __call__ must take (images, *, train), and return maps or features."
        ) from error
    if others := set(expected) - {"params", "batch_stats"}:
        raise InputError(f"The backbone {name} has the collection {min(others)}. Use only params and batch_stats.")
    if settings.weights == REGISTERED_WEIGHTS and given and (unfitting := shapes_of(given) ^ shapes_of(expected)):
        paths = first_few(sorted({path.replace("/network", "", 1) for path, _ in unfitting}), limit=3)
        raise InputError(
            f"The variables of {name} do not fit its module at {paths}. "
            "Register variables with the names and shapes that `module.init` returns."
        )


def _initialiser(settings: ModelSettings, image_size: int) -> Callable[[jax.Array], Variables]:
    backbone = build_backbone(settings)
    return lambda key: dict(backbone.init(key, jnp.zeros((1, image_size, image_size, 3)), train=False))
