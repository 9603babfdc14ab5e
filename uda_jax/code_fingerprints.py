"""Noticing that a user has edited a class of their own."""

import ast
import hashlib
import inspect
from collections.abc import Iterable


def code_fingerprint(classes: Iterable[type], *more: str) -> str:
    """A hash of the classes' files. They are read now, since they may be edited while a run waits for its data."""
    return hashlib.sha256("\n".join([*sorted(set(map(_definitions, classes))), *more]).encode()).hexdigest()[:32]


def _definitions(defined: type) -> str:
    """Its file, without comments and layout, and without a config: settings are compared by their values."""
    try:
        module = ast.parse(inspect.getsource(inspect.getmodule(defined)))  # type: ignore[arg-type]
    except (OSError, TypeError):  # A notebook's classes have no file.
        return ""
    kept = (node for node in module.body if getattr(node, "name", None) not in ("get_config", "get_sweep"))
    return "\n".join(map(ast.unparse, kept))
