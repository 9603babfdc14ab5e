"""Reads the description of a backbone that is named by a repository, a folder or an ONNX file."""

import dataclasses
import json
import os

from uda_jax.errors import InputError, under_key
from uda_jax.models import from_timm, from_transformers, onnx_backbone
from uda_jax.models.architectures import BACKBONES, NO_WEIGHTS, Architecture, from_description
from uda_jax.models.backbones import ModelSettings, is_repository, settings_of_parts
from uda_jax.models.descriptions import Description, UnsupportedError
from uda_jax.models.repositories import is_local, read_json

_LIBRARY_KEYS = {"architecture", "model_type"}  # One of them is in the config.json of timm and of transformers.
_FAMILIES = "ViT, DINOv2, DINOv3, CLIP, SigLIP, ConvNeXt and ResNet, in the layouts of transformers and of timm"
_THROUGH_ONNX = "Export this network to ONNX, and set model.backbone=FILE.onnx."


def with_descriptions(model: ModelSettings, known: str, *, may_read_weights: bool) -> ModelSettings:
    """Fills in `architecture`. What an earlier value of it, `known`, does not describe is read from its repository.

    A run that has begun must keep its network, so it does not ask `may_read_weights`.
    """
    try:
        descriptions = dict(json.loads(known or "{}"))
    except (ValueError, TypeError) as error:
        raise InputError("model.architecture is filled in by a run. Leave it unset, and set model.backbone.") from error
    found = {}
    for part in settings_of_parts(model):
        if part.backbone in descriptions:
            found[part.backbone] = descriptions[part.backbone]
        elif is_repository(part.backbone):
            with under_key("model.backbone"):
                found[part.backbone] = describe(part.backbone)
        elif may_read_weights:
            with under_key("model.weights"):
                found |= _of_other_weights(part)
    return dataclasses.replace(model, architecture=json.dumps(found) if found else "")


def describe(source: str) -> Description:
    if is_local(source) and not os.path.exists(os.path.expanduser(source)):
        raise InputError(f"There is no file or folder {source}. Check the path.")
    if source.lower().endswith(onnx_backbone.SUFFIX):
        return onnx_backbone.describe(source)
    if os.path.isfile(os.path.expanduser(source)):
        raise InputError(
            f"{source} is a file. Give its folder if that has a config.json, or else give it as model.weights."
        )
    config = read_json(source, "config.json")
    if not _LIBRARY_KEYS & set(config):
        raise InputError(
            f"{source} has no config.json of transformers or timm, which would say what network it is. If it has the "
            f"network of another backbone, name that, and give this as model.weights. Or else: {_THROUGH_ONNX}"
        )
    try:
        return (from_timm if "architecture" in config else from_transformers).describe(source, config)
    except UnsupportedError as error:
        raise InputError(
            f"{source} has {error}, which uda-jax cannot build. It builds {_FAMILIES}. {_THROUGH_ONNX}"
        ) from error
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(
            f"The files of {source} are not as their library saves them ({type(error).__name__}: {error}). "
            f"Download them again. Or else: {_THROUGH_ONNX}"
        ) from error


def _of_other_weights(part: ModelSettings) -> dict[str, Description]:
    """Weights with a config of their own may need another normalisation than the transformer's short name has."""
    row, weights = BACKBONES[part.backbone], part.weights
    is_folder_or_name = os.path.isdir(os.path.expanduser(weights)) or not is_local(weights)
    is_usual = weights.partition("@")[0] in ("", NO_WEIGHTS, row.weights)
    if is_usual or not (row.is_dense and is_folder_or_name and _LIBRARY_KEYS & set(read_json(weights, "config.json"))):
        return {}
    if _sizes(from_description(description := describe(weights), weights)) != _sizes(row):
        raise InputError(f"{weights} is no {part.backbone}. Set model.backbone={weights} instead.")
    return {part.backbone: description}


def _sizes(architecture: Architecture) -> list[object]:
    return [getattr(architecture.build(), name, None) for name in ("width", "depth", "patch", "pooling")]
