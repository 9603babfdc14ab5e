"""Methods that users define outside the package."""

import dataclasses
import re
import typing
from collections.abc import Callable, Iterable
from typing import TypeVar

import flax.linen as nn

from uda_jax.errors import InputError
from uda_jax.methods.base import Classifier, Method, Regulariser
from uda_jax.storage.code_fingerprints import code_fingerprint, imports_fingerprint

OWN_METHODS: dict[str, type[Method]] = {}

_Class = TypeVar("_Class", bound=type[Method])
# A method's name becomes a section of the config and an attribute of the `Network`, so it cannot be one of these.
_RESERVED = {"data", "model", "train", "seed", "method", "parallel", "backbone", "methods", "sizes", "gather"}
_RESERVED |= {*dir(nn.Module), "name", "parent", "source_only"}
_fingerprints: dict[str, dict[str, str]] = {}


def register(name: str) -> Callable[[_Class], _Class]:
    """A decorator that makes a `Regulariser` or a `Classifier` available as `config.method = name`.

    From then on, `base_config()` has the fields of its `Settings` under `name`. Your name stays yours even if a
    later release ships a method of that name.

    Args:
        name: In lower case letters, digits and underscores.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)) or name in _RESERVED:
        raise InputError(f'A method cannot be named {name!r}. Use another word in lower case: @register("mine").')

    def decorate(method: _Class) -> _Class:
        if not (isinstance(method, type) and issubclass(method, Classifier | Regulariser)):
            raise InputError(f"The method {name} must be a subclass of Regulariser or Classifier.")
        _check_settings(name, method.Settings)
        OWN_METHODS[name], classes = method, list(filter(_is_the_users, method.__mro__))
        _fingerprints[name] = {
            f"definitions_of_{name}": code_fingerprint(classes),
            f"imports_of_{name}": imports_fingerprint(classes),
        }
        return method

    return decorate


def own_fingerprints(names: Iterable[str]) -> dict[str, str]:
    """Hashes of the code of each of these methods that a user has registered."""
    return {key: text for name in names for key, text in _fingerprints.get(name, {}).items()}


def _check_settings(name: str, settings: type) -> None:
    if not (dataclasses.is_dataclass(settings) and settings.__dataclass_params__.frozen):  # type: ignore[attr-defined]
        raise InputError(f"The Settings of {name} must be a class under @dataclasses.dataclass(frozen=True).")
    kinds = typing.get_type_hints(settings)
    for field in dataclasses.fields(settings):
        kind = kinds[field.name]
        if kind not in (bool, int, float, str) or type(field.default) is not kind:
            raise InputError(
                f"{name}.{field.name} must be a bool, int, float or str, with a default of that very type, "
                "as in `weight: float = 1.0`."
            )


def _is_the_users(ancestor: type) -> bool:
    return issubclass(ancestor, Method) and not ancestor.__module__.startswith("uda_jax.")
