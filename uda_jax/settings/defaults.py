"""Fills in what a config leaves open. Some defaults follow from the method, the backbone or the hardware."""

import logging
from collections.abc import Sequence

from flax import traverse_util
from ml_collections import ConfigDict, config_dict

from uda_jax.data.feature_files import is_feature_file
from uda_jax.data.own_data import split_names
from uda_jax.data.settings import FEATURES, DataSettings
from uda_jax.errors import InputError
from uda_jax.evaluation.validation import VALIDATORS, running
from uda_jax.methods.registry import BASELINE, METHODS, compose, recipe_of
from uda_jax.models.backbones import (
    AUTO_BACKBONE,
    NO_BACKBONE,
    NO_WEIGHTS,
    ModelSettings,
    architecture_of,
    backbone_recipe,
    spelt_out,
)
from uda_jax.models.precision import default_precision
from uda_jax.settings.keys import Config, Values, custom_optimiser, default_values, flatten, kind_of, to_settings
from uda_jax.settings.sections import Settings, TrainSettings

# If the config leaves these open, a run keeps its own.
SETTLED_AT_START = ("train.precision", "model.freeze_backbone", "data.crop", "model.backbone")
BACKBONES_TO_RANK = ("dinov2_small", "siglip_base", "dinov2_base")  # For `model.backbone=auto`, the fastest first.
_HOLDOUT = 0.1

_log = logging.getLogger(__name__)


def base_config() -> ConfigDict:
    """Returns a config with every key, for a config file to start from.

    A key whose default follows from the recipe, the backbone, the validator or the hardware holds a typed placeholder.
    """
    following = _following_defaults((BASELINE,), ModelSettings.backbone, lora_rank=0, holdout=0.0)
    values = default_values() | {name: config_dict.placeholder(kind_of(name)) for name in following}
    values["train.optimiser"] = config_dict.placeholder(object)  # It takes a name or an optax transformation.
    return ConfigDict(traverse_util.unflatten_dict(values, sep="."))


def settings_of(config: Config, *, for_tpu: bool = False) -> Settings:
    """The settings of a new run."""
    return to_settings(resolve(flatten(config), {}, for_tpu=for_tpu), custom_optimiser(config))


def resolve(given: Values, stored: Values, *, for_tpu: bool = False) -> Values:
    """Fills in what `given` leaves open: from `stored`, the config of a run to resume, or else with defaults.

    It starts JAX to find out what the hardware is, unless `for_tpu` asks for the defaults of a TPU.
    """
    if given.get("model.backbone") == AUTO_BACKBONE:  # A new run replaces it before this, once it has ranked them.
        given = given | {"model.backbone": stored.get("model.backbone", BACKBONES_TO_RANK[0])}
    values = default_values() | stored | given
    given = given | _implied_by_data(values)
    values |= given
    parts = compose(values["method"], frozen_backbone=values["model.freeze_backbone"])
    validators = running(values["train.validator"], values["train.other_validators"])
    holding_out = [name for name in validators if VALIDATORS[name].needs_holdout]
    backbone, holdout = values["model.backbone"], _HOLDOUT if holding_out else 0.0
    following = _following_defaults(parts, backbone, values["model.lora_rank"], holdout)
    if (following | stored | given)["train.optimiser"] == "adamw":
        following["train.learning_rate"] /= 10  # The recipes' rates are for SGD.
    following["model.freeze_backbone"] = _may_freeze(values | following | stored | given, parts)
    frozen = (following | stored | given)["model.freeze_backbone"]
    frozen_transformer = frozen and architecture_of(backbone).is_transformer
    following["train.precision"] = "bfloat16" if for_tpu else default_precision(frozen_transformer=frozen_transformer)
    following["data.crop"] = "none" if frozen and architecture_of(backbone).sees_whole_images else DataSettings.crop
    values |= following | stored | given
    if holding_out and not values["train.holdout"]:
        raise InputError(
            f"The validator {holding_out[0]} scores source images that training never sees, but train.holdout is 0. "
            f"Set it to {_HOLDOUT} in a new run, or choose another validator."
        )
    values["model.weights"] = spelt_out(values["model.weights"], values["model.backbone"])
    values["method"] = "+".join(parts[1:] if parts[0] == BASELINE and len(parts) > 1 else parts)
    kept = [f"{name}={values[name]}" for name in following if name not in given and values[name] != following[name]]
    if kept:
        _log.warning("Keeping the workdir's %s, in place of the default.", ", ".join(kept))
    return {name: values[name] for name in default_values(parts)}


def _implied_by_data(values: Values) -> Values:
    """The values that follow from the data. A run on features that were computed elsewhere has no backbone."""
    keys = DataSettings(path_column=values["data.path_column"], label_column=values["data.label_column"])
    in_files = values["data.dataset"] == "custom" and any(
        is_feature_file(name, keys) for key in ("data.source", "data.target") for name in split_names(values[key])[:1]
    )
    if in_files or values["data.dataset"] == FEATURES:
        model = {
            "backbone": NO_BACKBONE,
            "weights": NO_WEIGHTS,
            "freeze_backbone": True,
            "frozen_blocks": 0,
            "lora_rank": 0,
        }
        return {"data.dataset": FEATURES} | {f"model.{name}": value for name, value in model.items()}
    if values["model.backbone"] == NO_BACKBONE:
        raise InputError("model.backbone=none is for files of features. For images, choose a backbone.")
    return {}


def _may_freeze(values: Values, parts: Sequence[str]) -> bool:
    """Whether the backbone is pretrained, and nothing in the config asks for it to train."""
    pretrained = spelt_out(values["model.weights"], values["model.backbone"]) != NO_WEIGHTS
    partly_trained = values["model.frozen_blocks"] or values["model.lora_rank"]
    return pretrained and not (partly_trained or any("maps" in METHODS[name].needs for name in parts))


def _following_defaults(parts: Sequence[str], backbone: str, lora_rank: int, holdout: float) -> Values:
    """The defaults that depend on the method, the backbone, the hardware or the validators."""
    recipe = vars(recipe_of(parts)) | dict(backbone_recipe(backbone, lora_rank))
    return {f"train.{name}": value for name, value in recipe.items()} | {
        "model.weights": architecture_of(backbone).weights,
        "train.precision": TrainSettings.precision,
        "train.holdout": holdout,
    }
