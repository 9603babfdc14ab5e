"""The methods by name, and which of them compose."""

from uda_jax._errors import InputError, unknown
from uda_jax.methods._dann import Dann
from uda_jax.methods._interface import Host, Method
from uda_jax.methods._mstn import Mstn
from uda_jax.methods._pfan import Pfan
from uda_jax.methods._scda import Scda
from uda_jax.methods._source_only import SourceOnly

METHODS: dict[str, type[Method]] = {"source_only": SourceOnly, "scda": Scda, "pfan": Pfan, "dann": Dann, "mstn": Mstn}

# The host of a lone regulariser, and what "before adaptation" means.
BASELINE = "source_only"


def compose(method: str, *, frozen_backbone: bool) -> tuple[str, ...]:
    """The names in a method such as `mdd+scda`: its one host, then its regularisers in alphabetical order."""
    names = [name.strip().lower() for name in method.split("+")]
    for name in names:
        if name not in METHODS:
            raise unknown("method", name, METHODS)
        if names.count(name) > 1:
            raise InputError(f"method={method} names {name} twice. Name it once.")
    hosts = [name for name in names if issubclass(METHODS[name], Host)] or [BASELINE]
    if len(hosts) > 1:
        raise InputError(f"method={method}: {' and '.join(hosts)} each bring their own classifier. Keep one of them.")
    parts = (hosts[0], *sorted(set(names) - set(hosts)))

    for name in parts:
        needs = METHODS[name].needs
        if "maps" in needs and frozen_backbone:
            raise InputError(f"{name} needs the backbone's feature maps. Set model.freeze_backbone=False.")
        if lacking := needs - {"maps"} - host_class(parts[0]).provides:
            raise InputError(
                f"method={method}: {name} needs {', '.join(sorted(lacking))}, which {parts[0]} does not provide. "
                f"Run {name} alone, or with another method."
            )
    return parts


def host_class(name: str) -> type[Host]:
    host = METHODS[name]
    assert issubclass(host, Host)
    return host
