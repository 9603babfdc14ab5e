"""`data.class_prior`: the user's knowledge of how frequent each class is in the target."""

import collections
import math
import re
from collections.abc import Sequence

from uda_jax.data.classes import matcher
from uda_jax.errors import InputError, first_few, unknown

_OTHERS = "*"
# A class name may contain any of the separators, because an entry ends only after its weight.
_ENTRY = re.compile(r"\s*(.+?)\s*[=:]\s*(\d+\.?\d*|\.\d+)\s*%?\s*(?:[,;]\s*|\s+|$)")


def class_prior(text: str, classes: Sequence[str], source_labels: Sequence[str | None]) -> tuple[float, ...]:
    """Returns each class's share of the target, or an empty tuple if `text` is empty."""
    if not (text := text.strip()):
        return ()
    of_source = {name: float(count) for name, count in collections.Counter(source_labels).items() if name}
    presets = {"even": {_OTHERS: 1.0}, "source": {_OTHERS: 0.0} | of_source}
    given = presets.get(text.lower()) or _weights(text, classes)
    if _OTHERS not in given and (lacking := [name for name in classes if name not in given]):
        raise InputError(f"data.class_prior lacks {first_few(lacking)}. Add them, or add *=WEIGHT to cover them all.")
    weights = [given.get(name, given.get(_OTHERS, 0)) for name in classes]
    if not 0 < (total := sum(weights)) < math.inf:
        raise InputError(
            f"The weights in data.class_prior add up to {total}. Give counts or shares that are not all 0."
        )
    return tuple(weight / total for weight in weights)


def _weights(text: str, classes: Sequence[str]) -> dict[str, float]:
    match, weights, start = matcher([*classes, _OTHERS]), {}, 0
    while start < len(text):
        if not (entry := _ENTRY.match(text, start)):
            raise InputError(
                f"Cannot read {text[start:]!r} in data.class_prior. Give even, source, or weights of 0 or more with a "
                "decimal point, such as cat=2.5,dog=0,*=1."
            )
        if not (name := match(entry[1])):
            raise unknown("class in data.class_prior:", entry[1], classes)
        if name in weights:
            raise InputError(f"data.class_prior names {name} twice. Name it once.")
        weights[name], start = float(entry[2]), entry.end()
    return weights
