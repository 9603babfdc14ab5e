"""Reading a config file, and the `--config.<key>=<value>` flags that override it."""

import os
import pkgutil
import runpy
import sys
import traceback
from pathlib import Path

from ml_collections import ConfigDict

from uda_jax import configs
from uda_jax._errors import InputError, unknown
from uda_jax.training._config import kind_of

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {bool: "True or False", int: "a whole number", float: "a number, such as 0.01"}


def load_config(name: str, overrides: dict[str, str]) -> ConfigDict:
    """The config in the file `name`, or the shipped one of that name, with `overrides` applied."""
    path = _locate(name)
    folder = str(path.resolve().parent)
    sys.path.append(folder)  # So that it can import a method from a file beside it. Last, so that it hides no package.
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except Exception as error:  # The file is the user's own program.
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == str(path) or os.path.dirname(frame.filename) == folder]
        place = f"{own[-1].filename}, line {own[-1].lineno}" if own else path
        raise InputError(f"The config file failed ({place}): {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    if not isinstance(config, ConfigDict):
        raise InputError(f"{path} must define get_config(), which returns a changed uda_jax.configs.base_config().")

    with config.unlocked(), config.ignore_type():
        for key, text in overrides.items():
            value = _parse(key, text)
            section, _, field = key.rpartition(".")
            if section and section not in config:
                config[section] = ConfigDict()
            (config[section] if section else config)[field] = value
    return config


def _locate(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return path
    shipped = [module.name for module in pkgutil.iter_modules(configs.__path__)]
    if path.stem in shipped and path.parent.as_posix() in (".", "configs"):
        return Path(configs.__path__[0], f"{path.stem}.py")
    raise InputError(f"--config: there is no file {path}. {unknown('shipped config', path.stem, shipped)}")


def _parse(key: str, text: str) -> object:
    kind = kind_of(key)
    try:
        return _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise InputError(f"--config.{key} is {text!r}. Set it to {_EXPECTED[kind]}.") from None
