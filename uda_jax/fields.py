"""Dataclass fields that state which values a setting may take."""

import dataclasses
import math
import operator
from collections.abc import Collection
from typing import Any

from uda_jax.errors import InputError, unknown

_COMPARISONS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


def bounded(default: Any, **bounds: float) -> Any:
    """A finite number within `bounds`, whose names are `at_least`, `above`, `at_most` and `below`."""
    return dataclasses.field(default=default, metadata={"bounds": bounds})


def one_of(default: str | None, choices: Collection[str]) -> Any:
    """A name among `choices`."""
    return dataclasses.field(default=default, metadata={"choices": choices})


def check(key: str, value: Any, field: dataclasses.Field) -> None:
    """Raises an `InputError` that names the config key if `field` does not allow `value`."""
    if (choices := field.metadata.get("choices")) and value not in choices:
        raise unknown(key, value, choices)
    if bounds := field.metadata.get("bounds"):
        within = all(_COMPARISONS[name](value, bound) for name, bound in bounds.items())
        if not (within and abs(value) < math.inf):
            expected = " and ".join(f"{name.replace('_', ' ')} {bound}" for name, bound in bounds.items())
            raise InputError(f"{key} is {value}. Set it to a finite number that is {expected}.")
