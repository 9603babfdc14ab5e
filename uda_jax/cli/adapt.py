"""`uda-jax adapt` adapts a finished model to new images, without its source."""

import argparse
import os

from uda_jax.cli.start import register_own_code, start_on_all_hosts
from uda_jax.cli.train import train_and_show
from uda_jax.data.feature_files import TABLES, is_feature_file
from uda_jax.data.settings import FEATURES
from uda_jax.errors import InputError
from uda_jax.methods.registry import METHODS, classifier_class, compose, section_of
from uda_jax.settings.config_files import parsed_overrides
from uda_jax.settings.keys import Values
from uda_jax.storage.buckets import failures_as_os_errors
from uda_jax.storage.files import located
from uda_jax.tasks.warm_start import read_start

_KEPT = (
    *("data.crop", "data.intensity_range", "data.bands", "data.path_column", "data.label_column"),
    *("model.backbone", "model.weights", "model.lora_rank", "model.bottleneck"),
)
_FIXED = {"data.target": "--input", "train.start_from": "--workdir"}
_STEPS = 3000


def run(arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    def read_config() -> Values:
        register_own_code(arguments)
        with failures_as_os_errors():
            return adaptation_config(
                arguments.workdir[0], arguments.input, arguments.output, parsed_overrides(overrides)
            )

    train_and_show(start_on_all_hosts(arguments, read_config), arguments.output)


def adaptation_config(origin: str, target: str, output: str, changes: Values) -> Values:
    """The network and the preprocessing are those of the model in `origin`. `changes` are the user's own settings."""
    for key in changes.keys() & _FIXED.keys():
        raise InputError(f"adapt takes {key} from {_FIXED[key]}. Leave out --config.{key}.")
    if len({os.path.realpath(located(*each)) for each in (("--workdir", origin), ("--output", output))}) == 1:
        raise InputError("--output is the folder of the model that is to be adapted. Choose a new folder.")
    model, _ = read_start(origin)
    takes_features = model.config["data.dataset"] == FEATURES
    # A table can hold either.
    if takes_features != is_feature_file(target) and not target.lower().endswith(TABLES):
        takes, remedy = ("features", "an .npz file") if takes_features else ("images", "a folder, an archive or a list")
        raise InputError(f"The model in {origin} takes {takes}, but --input is {target}. Give {remedy}.")

    config = {key: model.config[key] for key in _KEPT if key in model.config}
    config |= {"method": "auto", "train.steps": _STEPS, "model.freeze_backbone": True}
    config["data.dataset"] = FEATURES if takes_features else "custom"
    config |= {"data.target": target, "train.start_from": origin}
    config["data.unknown_classes"] = len(model.predicted_classes) > len(model.classes)
    # A first stage on the synthetic source is needed only if the model's layers cannot be taken over as they are.
    name = compose((config | changes)["method"], frozen_backbone=False)[0]
    is_plain = all(
        method in METHODS and classifier_class(method).has_plain_layers for method in (model.classifier, name)
    )
    if is_plain and not model.is_closed_form and hasattr(METHODS[name].Settings, "pretraining"):
        config[f"{section_of(name)}.pretraining"] = 0.0
    return config | changes
