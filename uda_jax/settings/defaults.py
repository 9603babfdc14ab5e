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
from uda_jax.models.architectures import NO_BACKBONE, NO_WEIGHTS
from uda_jax.models.backbones import (
    AUTO_BACKBONE,
    BEST_BACKBONE,
    FAST_BACKBONE,
    FILLED_IN,
    ModelSettings,
    architecture_of,
    backbone_recipe,
    spelt_out,
)
from uda_jax.models.describing import with_descriptions
from uda_jax.models.precision import default_precision
from uda_jax.settings.keys import Config, Values, custom_optimiser, default_values, flatten, kind_of, to_settings
from uda_jax.settings.sections import Settings, TrainSettings

# If the config leaves these open, a sweep's run keeps its own.
SETTLED_AT_START = (
    *("train.precision", "model.freeze_backbone", "model.backbone", "model.architecture"),
    *("data.crop", "data.resize", "data.crop_fraction", "data.interpolation"),
)
_HOLDOUT = 0.1

_log = logging.getLogger(__name__)


def base_config() -> ConfigDict:
    """Returns a config with every key, for a config file to start from.

    A key whose default follows from the recipe, the backbone, the validator or the hardware holds a typed placeholder.
    """
    following = _following_defaults((BASELINE,), ModelSettings(), holdout=0.0)
    following |= dict.fromkeys(FILLED_IN)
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
    if given.get("model.backbone") == AUTO_BACKBONE:
        given = given | {"model.backbone": stored.get("model.backbone") or _recommended_backbone(given)}
    values = default_values() | stored | given
    given = given | _implied_by_data(values)
    values |= given
    weights = spelt_out((stored | given).get("model.weights", ""), values["model.backbone"])
    model = ModelSettings(values["model.backbone"], weights, lora_rank=values["model.lora_rank"])
    model = with_descriptions(model, values["model.architecture"], may_read_weights=not stored)
    given = given | {"model.architecture": model.architecture}
    parts = compose(values["method"], frozen_backbone=values["model.freeze_backbone"])
    validators = running(values["train.validator"], values["train.other_validators"])
    holding_out = [name for name in validators if VALIDATORS[name].needs_holdout]
    following = _following_defaults(parts, model, _HOLDOUT if holding_out else 0.0)
    if (following | stored | given)["train.optimiser"] == "adamw":
        following["train.learning_rate"] /= 10  # The recipes' rates are for SGD.
    is_pretrained = (weights or following["model.weights"]) != NO_WEIGHTS
    following["model.freeze_backbone"] = is_pretrained and not _asks_for_training(values, parts)
    frozen = (following | stored | given)["model.freeze_backbone"]
    frozen_and_dense = frozen and architecture_of(model).is_dense
    following["train.precision"] = "bfloat16" if for_tpu else default_precision(frozen_and_dense=frozen_and_dense)
    following["data.crop"] = DataSettings.crop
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


def _recommended_backbone(given: Values) -> str:
    """What `model.backbone=auto` means. The best backbone is a joined one, which cannot train."""
    values: Values = default_values() | {"model.freeze_backbone": True} | given
    parts = compose(values["method"], frozen_backbone=False)
    stays_frozen = values["model.freeze_backbone"] and not _asks_for_training(values, parts)
    return BEST_BACKBONE if stays_frozen and "model.weights" not in given else FAST_BACKBONE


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


def _asks_for_training(values: Values, parts: Sequence[str]) -> bool:
    """Whether the config trains a part of the backbone, or has a method that needs its feature maps."""
    partly_trained = values["model.frozen_blocks"] or values["model.lora_rank"]
    return bool(partly_trained) or any("maps" in METHODS[name].needs for name in parts)


def _following_defaults(parts: Sequence[str], model: ModelSettings, holdout: float) -> Values:
    """The defaults that depend on the method, the backbone, the hardware or the validators."""
    recipe, architecture = vars(recipe_of(parts)) | dict(backbone_recipe(model)), architecture_of(model)
    return {
        **{f"train.{name}": value for name, value in recipe.items()},
        **{f"data.{name}": value for name, value in architecture.preprocessing.items()},
        "model.weights": architecture.weights,
        "train.precision": TrainSettings.precision,
        "train.holdout": holdout,
    }
