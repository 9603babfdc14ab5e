"""The methods by name, including those that users register, and the rules for combining them."""

import dataclasses
import re
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import flax.linen as nn

from uda_jax.code_fingerprints import code_fingerprint
from uda_jax.errors import InputError, unknown
from uda_jax.methods.adda import Adda
from uda_jax.methods.att import Att
from uda_jax.methods.base import Classifier, Method, Regulariser
from uda_jax.methods.bnm import Bnm
from uda_jax.methods.bsp import Bsp
from uda_jax.methods.cat import Cat
from uda_jax.methods.cdan import Cdan
from uda_jax.methods.consensus import Consensus
from uda_jax.methods.coral import Coral
from uda_jax.methods.dan import Dan
from uda_jax.methods.dann import Dann
from uda_jax.methods.dcan import Dcan
from uda_jax.methods.ddc import Ddc
from uda_jax.methods.fixmatch import FixMatch
from uda_jax.methods.gvb import Gvb
from uda_jax.methods.jan import Jan
from uda_jax.methods.mada import Mada
from uda_jax.methods.mcc import Mcc
from uda_jax.methods.mcd import Mcd
from uda_jax.methods.mdd import Mdd
from uda_jax.methods.mstn import Mstn
from uda_jax.methods.pfan import Pfan
from uda_jax.methods.recipe import Recipe
from uda_jax.methods.rtn import Rtn
from uda_jax.methods.scda import Scda
from uda_jax.methods.source_only import SourceOnly
from uda_jax.methods.symnets import Symnets
from uda_jax.methods.tada import Tada

METHODS: dict[str, type[Method]] = {
    "source_only": SourceOnly,
    "scda": Scda,
    "pfan": Pfan,
    "consensus": Consensus,
    "adda": Adda,
    "att": Att,
    "bnm": Bnm,
    "bsp": Bsp,
    "cat": Cat,
    "cdan": Cdan,
    "coral": Coral,
    "dan": Dan,
    "dann": Dann,
    "dcan": Dcan,
    "ddc": Ddc,
    "fixmatch": FixMatch,
    "gvb": Gvb,
    "jan": Jan,
    "mada": Mada,
    "mcc": Mcc,
    "mcd": Mcd,
    "mdd": Mdd,
    "mstn": Mstn,
    "rtn": Rtn,
    "symnets": Symnets,
    "tada": Tada,
}
# These are in the papers' tables, but are not implemented.
LEFT_OUT = {
    "etd": "its authors' code lacks the strength of the entropic regulariser, and their settings for Office-31",
    "mimtfl": "we found neither its code nor its formulas",
}

# The plain classifier. A regulariser that is named alone runs on it, and "before adaptation" refers to it.
BASELINE = "source_only"

_Class = TypeVar("_Class", bound=type[Method])
# A method's name becomes a section of the config and an attribute of the `Network`, so it cannot be one of these.
_RESERVED = {"data", "model", "train", "seed", "method", "parallel", "backbone", "methods", "sizes", "gather", BASELINE}
_RESERVED |= {*dir(nn.Module), "name", "parent"}
_fingerprints: dict[str, str] = {}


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
        METHODS[name], _fingerprints[name] = method, code_fingerprint(filter(_is_the_users, method.__mro__))
        return method

    return decorate


def own_fingerprints(names: Iterable[str]) -> dict[str, str]:
    """A hash of the code of each of these methods that a user has registered."""
    return {f"definitions_of_{name}": _fingerprints[name] for name in names if name in _fingerprints}


def compose(method: str, *, frozen_backbone: bool) -> tuple[str, ...]:
    """The names in a method such as `mdd+scda`: its one classifier, then its regularisers in alphabetical order."""
    names = [name.strip().lower() for name in method.split("+")]
    for name in names:
        if name in LEFT_OUT and name not in METHODS:
            raise InputError(f"{name} is not implemented: {LEFT_OUT[name]}. Choose another method.")
        if name not in METHODS:
            raise unknown("method", name, METHODS)
        if names.count(name) > 1:
            raise InputError(f"method={method} names {name} twice. Name it once.")
    classifiers = [name for name in names if issubclass(METHODS[name], Classifier)] or [BASELINE]
    if len(classifiers) > 1:
        raise InputError(
            f"method={method}: {' and '.join(classifiers)} each bring their own classifier. Keep one of them."
        )
    parts = (classifiers[0], *sorted(set(names) - set(classifiers)))

    for name in parts:
        needs = METHODS[name].needs
        if "maps" in needs and frozen_backbone:
            raise InputError(
                f"{name} needs the backbone's feature maps, and cannot work on features alone. "
                "Set model.freeze_backbone=False."
            )
        if lacking := needs - {"maps"} - classifier_class(parts[0]).provides:
            raise InputError(
                f"method={method}: {name} needs {', '.join(sorted(lacking))}, which {parts[0]} does not provide. "
                f"Run {name} alone, or with another method."
            )
    return parts


def recipe_of(parts: Sequence[str]) -> Recipe:
    """The classifier's recipe. On the plain classifier, a regulariser's is used if no other regulariser has one."""
    own = {METHODS[name].recipe for name in parts[1:]} - {Recipe()}
    return own.pop() if parts[0] == BASELINE and len(own) == 1 else METHODS[parts[0]].recipe


def classifier_class(name: str) -> type[Classifier]:
    method = METHODS[name]
    assert issubclass(method, Classifier)
    return method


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
