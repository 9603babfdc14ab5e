"""Reading a config file, and the `--config.<key>=<value>` flags that override it."""

import os
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from uda_jax import configs
from uda_jax.errors import InputError, unknown
from uda_jax.settings.keys import Values, kind_of

_MODULE = "<config>"
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {bool: "True or False", int: "a whole number", float: "a number, such as 0.01"}


def load_config(name: str, overrides: dict[str, str]) -> ConfigDict:
    """The config in the file `name`, or the shipped one of that name, with `overrides` applied."""
    return load_config_and_sweep(name, overrides)[0]


def load_config_and_sweep(name: str, overrides: dict[str, str]) -> tuple[ConfigDict, Any]:
    """Also returns what the file's `get_sweep()` does, if it has one."""
    path = _locate(name)
    folder = str(path.resolve().parent)
    sys.path.append(folder)  # So that it can import a method from a file beside it. Last, so that it hides no package.
    # It is listed while its functions run too, so that the code of a class that they register can be found.
    sys.modules[_MODULE] = module = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        config: object = getattr(module, "get_config", dict)()
        sweep: object = getattr(module, "get_sweep", dict)()
    except Exception as error:  # The file is the user's own program.
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == str(path) or os.path.dirname(frame.filename) == folder]
        place = f"{own[-1].filename}, line {own[-1].lineno}" if own else path
        raise InputError(f"The config file failed ({place}): {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
        del sys.modules[_MODULE]
    if not isinstance(config, ConfigDict):
        raise InputError(f"{path} must define get_config(), which returns a changed uda_jax.configs.base_config().")

    with config.unlocked(), config.ignore_type():
        for key, text in overrides.items():
            value = parsed(key, text)
            section, _, field = key.rpartition(".")
            if section and section not in config:
                config[section] = ConfigDict()
            (config[section] if section else config)[field] = value
    return config, sweep


def _locate(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if path.is_file():
        return path
    shipped = {file.stem: file for file in sorted(Path(configs.__path__[0]).rglob("[!_]*.py"))}
    if path.stem in shipped and path.parent.as_posix() in (".", "configs", "sweeps", "configs/sweeps"):
        return shipped[path.stem]
    raise InputError(f"--config: there is no file {path}. {unknown('shipped config', path.stem, shipped)}")


def parsed(key: str, text: str) -> Any:
    kind = kind_of(key)
    try:
        return _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise InputError(f"--config.{key} is {text!r}. Set it to {_EXPECTED[kind]}.") from None


def parsed_overrides(overrides: dict[str, str]) -> Values:
    return {key: parsed(key, text) for key, text in overrides.items()}
