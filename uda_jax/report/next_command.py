"""The command that repeats a run with more labels. The label page adds the file of labels and a new workdir."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

from uda_jax.configs import custom
from uda_jax.data.own_data import split_names
from uda_jax.methods.own import OWN_METHODS
from uda_jax.methods.recipe import CUSTOM
from uda_jax.models.backbones import FILLED_IN, architecture_of
from uda_jax.models.descriptions import Preprocessing
from uda_jax.settings.defaults import resolve
from uda_jax.settings.keys import Values, flatten, values_of
from uda_jax.settings.sections import Settings
from uda_jax.storage.files import Location

_LABELLED = "data.target_labelled"
_OWN_CONFIG = "YOUR_CONFIG.py"


class Flags(NamedTuple):
    """The `--config` of a command, and its `--config.KEY=VALUE` flags by their keys."""

    config: str
    overrides: Mapping[str, object]


class NextCommand(TypedDict):
    start: str  # It is already quoted for a shell. The others are not.
    labelled: list[str]  # The labels that this run had.
    workdir: str  # The start of the new workdir's name.
    note: str


def next_command(settings: Settings, folder: Location, flags: Flags | None) -> NextCommand:
    """`flags` are those of the command that began the run. Without them, the settings are written out."""
    config, overrides = flags or _flags_for(settings)
    words = [f"--config.{key}={value}" for key, value in overrides.items() if key != _LABELLED]
    start = " \\\n  ".join([shlex.join([*_program(), f"--config={config}"]), *map(shlex.quote, words)])
    if any(map(_names_a_relative_path, [config, *values_of(settings).values()])):
        start = f"cd {shlex.quote(os.getcwd())} &&\n{start}"
    note = f"This run has code of your own. Replace {_OWN_CONFIG} with a config file that defines it."
    return {
        "start": start,
        "labelled": split_names(settings.data.target_labelled),
        "workdir": re.sub(r"-labelled-[0-9a-f]{6}$", "", str(folder)),
        "note": note if config == _OWN_CONFIG else "",
    }


def _program() -> list[str]:
    """It has its whole path, because `launch/local.sh` does not put it on the PATH of the user's shell."""
    script = Path(sys.executable).with_name("uda-jax")
    return [str(script)] if script.is_file() else [sys.executable, "-m", "uda_jax.main"]


def _flags_for(settings: Settings) -> Flags:
    """The flags that turn the config `custom` into these settings."""
    values, base = values_of(settings), flatten(custom.get_config())
    filled_in = {key: values.pop(key) for key in FILLED_IN}
    has_own_method = any(name in OWN_METHODS for name, _ in settings.methods)
    has_own_code = has_own_method or architecture_of(settings.model).own_code or values["train.optimiser"] == CUSTOM
    overrides: Values = {key: value for key, value in values.items() if base.get(key, value) != value}
    if settings.train.start_from:  # These would otherwise be taken from the earlier model.
        overrides |= {f"data.{key}": values[f"data.{key}"] for key in Preprocessing.__annotations__}
    # Some defaults follow from other keys. A key that is set stays right, so this ends after a few turns.
    while True:
        resolved = resolve(base | overrides, filled_in)
        wrong = {key: value for key, value in values.items() if key not in overrides and resolved.get(key) != value}
        if not wrong:
            break
        overrides |= wrong
    if values["train.optimiser"] == CUSTOM:  # Only the config file can hold it.
        del overrides["train.optimiser"]
    return Flags(_OWN_CONFIG if has_own_code else "custom", overrides)


def _names_a_relative_path(value: object) -> bool:
    names = [value, *re.split(r"[,+]", value)] if isinstance(value, str) else []
    return any(not os.path.isabs(name.strip()) and os.path.exists(name.strip()) for name in names)
