"""The methods by name, including those that users register, and the rules for combining them."""

import collections
from collections.abc import Sequence

from uda_jax.errors import InputError, unknown
from uda_jax.methods.adda import Adda
from uda_jax.methods.att import Att
from uda_jax.methods.auto import Auto
from uda_jax.methods.base import Classifier, Method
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
from uda_jax.methods.etd import Etd
from uda_jax.methods.fixmatch import FixMatch
from uda_jax.methods.gvb import Gvb
from uda_jax.methods.jan import Jan
from uda_jax.methods.mada import Mada
from uda_jax.methods.mcc import Mcc
from uda_jax.methods.mcd import Mcd
from uda_jax.methods.mdd import Mdd
from uda_jax.methods.mstn import Mstn
from uda_jax.methods.own import OWN_METHODS
from uda_jax.methods.pfan import Pfan
from uda_jax.methods.recipe import Recipe
from uda_jax.methods.rtn import Rtn
from uda_jax.methods.scda import Scda
from uda_jax.methods.shot import Shot
from uda_jax.methods.source_only import SourceOnly
from uda_jax.methods.symnets import Symnets
from uda_jax.methods.tada import Tada
from uda_jax.methods.zero_shot import ZeroShot

_SHIPPED: dict[str, type[Method]] = {
    "source_only": SourceOnly,
    "scda": Scda,
    "pfan": Pfan,
    "auto": Auto,
    "consensus": Consensus,
    "zero_shot": ZeroShot,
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
    "etd": Etd,
    "fixmatch": FixMatch,
    "gvb": Gvb,
    "jan": Jan,
    "mada": Mada,
    "mcc": Mcc,
    "mcd": Mcd,
    "mdd": Mdd,
    "mstn": Mstn,
    "rtn": Rtn,
    "shot": Shot,
    "symnets": Symnets,
    "tada": Tada,
}
METHODS = collections.ChainMap(OWN_METHODS, _SHIPPED)  # A user's method hides a shipped one of the same name.
# These are in the papers' tables, but are not implemented.
LEFT_OUT = {"mimtfl": "we found neither its code nor its formulas"}

# The plain classifier. A regulariser that is named alone runs on it, and "before adaptation" refers to it.
BASELINE = "source_only"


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
        if lacking := needs - {"maps", "texts"} - classifier_class(parts[0]).provides:
            raise InputError(
                f"method={method}: {name} needs {', '.join(sorted(lacking))}, which {parts[0]} does not provide. "
                f"Run {name} alone, or with another method."
            )
    return parts


def recipe_of(parts: Sequence[str]) -> Recipe:
    """The classifier's recipe. On the plain classifier, a regulariser's is used if no other regulariser has one."""
    own = {METHODS[name].recipe for name in parts[1:]} - {Recipe()}
    return own.pop() if parts[0] == BASELINE and len(own) == 1 else METHODS[parts[0]].recipe


def section_of(name: str) -> str:
    """The section of the config that holds a method's settings."""
    return name if name in OWN_METHODS else METHODS[name].section or name


def classifier_class(name: str) -> type[Classifier]:
    method = METHODS[name]
    assert issubclass(method, Classifier)
    return method


def has_closed_form(method: str, *, frozen_backbone: bool) -> bool:
    """Whether a run trains nothing, so that its steps have no effect."""
    return frozen_backbone and getattr(METHODS.get(method), "has_closed_form", False)
