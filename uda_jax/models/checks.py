"""Refuses the settings that a backbone cannot take."""

import numpy as np
from flax import traverse_util
from flax.typing import VariableDict

from uda_jax.errors import InputError, first_few
from uda_jax.models.backbones import (
    REGISTERED_WEIGHTS,
    ModelSettings,
    architecture_of,
    settings_of_parts,
    variable_shapes,
)

_ALEXNET_REMEDY = (
    " Where torchvision and safetensors are installed, this writes AlexNet's ImageNet weights to a file:\n"
    '  python -c "import safetensors.torch as s, torchvision; '
    "s.save_file(torchvision.models.alexnet(weights='IMAGENET1K_V1').state_dict(), 'alexnet.safetensors')\""
)


def check_backbone(settings: ModelSettings, image_size: int, *, inherits: bool = False) -> None:
    """With `inherits`, the weights are not read from `model.weights`, so that may be unset."""
    if len(parts := settings_of_parts(settings)) > 1:
        if settings.frozen_blocks or settings.lora_rank or not settings.freeze_backbone:
            raise InputError(
                f"The joined backbones of model.backbone={settings.backbone} cannot be trained. Set "
                "model.freeze_backbone=True and leave model.frozen_blocks and model.lora_rank at 0, or choose one."
            )
        for part in parts:
            check_backbone(part, image_size, inherits=inherits)
        return
    architecture = architecture_of(settings)
    if architecture.is_onnx and not (settings.freeze_backbone and (inherits or settings.weights == settings.backbone)):
        raise InputError(
            f"The ONNX backbone {settings.backbone} holds its own weights, and cannot be trained. "
            "Set model.freeze_backbone=True, and leave model.weights unset."
        )
    if settings.lora_rank and not architecture.is_dense:
        raise InputError(
            f"model.lora_rank is for transformers and ConvNeXt, and {settings.backbone} is neither. "
            "Set it to 0, or choose a backbone such as dinov2_small."
        )
    sides = architecture.sides
    if image_size not in sides:
        raise InputError(
            f"data.image_size is {image_size}, but {settings.backbone} takes {sides[0]} to {sides[-1]}. "
            "Set a size in that range, or another model.backbone."
        )
    if settings.frozen_blocks > (count := len(architecture.build().blocks()[1:])):
        raise InputError(
            f"model.frozen_blocks is {settings.frozen_blocks}, but {settings.backbone} has {count} that can be frozen. "
            "Lower it, or set model.freeze_backbone=True to freeze everything."
        )
    if architecture.own_code:
        _check_own_backbone(settings, image_size)
    if not (settings.weights or inherits):
        raise InputError(
            f"model.weights is not set, and {settings.backbone} needs it. Give a safetensors file or a hub name, or "
            "none to start from random weights; or set model.backbone=resnet50, whose weights are downloaded."
            + (_ALEXNET_REMEDY if settings.backbone == "alexnet" else "")
        )


def _check_own_backbone(settings: ModelSettings, image_size: int) -> None:
    def shapes_of(variables: VariableDict) -> set[tuple[str, tuple[int, ...]]]:
        return {(path, np.shape(array)) for path, array in traverse_util.flatten_dict(dict(variables), sep="/").items()}

    name, given = settings.backbone, architecture_of(settings).own_variables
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
