"""Fingerprints of source code, which detect that a user has edited their own method or backbone."""

import ast
import hashlib
import inspect
from collections.abc import Iterable


def code_fingerprint(classes: Iterable[type], *more: str) -> str:
    """Returns a hash of the files that define `classes`, and of the strings in `more`.

    The files are read immediately, because the user may edit them while a run waits for its data.
    """
    return hashlib.sha256("\n".join([*sorted(set(map(_definitions, classes))), *more]).encode()).hexdigest()[:32]


def _definitions(defined: type) -> str:
    """Returns the code of the file that defines the class, without comments or formatting.

    `get_config` and `get_sweep` are left out, because settings are compared separately, by their values.
    """
    try:
        module = ast.parse(inspect.getsource(inspect.getmodule(defined)))  # type: ignore[arg-type]
    except (OSError, TypeError):  # A notebook's classes have no file.
        return ""
    kept = (node for node in module.body if getattr(node, "name", None) not in ("get_config", "get_sweep"))
    return "\n".join(map(ast.unparse, kept))
