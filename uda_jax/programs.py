"""Saves time on compiling, above all by letting the runs of one process share their programs.

JAX recognises a program by the identity of its function, and every run makes new functions. Inside `reusing_programs`,
a run gets the functions of an earlier run that had the same settings and shapes.
"""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax

_MOST_KEPT = 128  # A run has about eight programs.
_FEW_ROWS = 8192

_Program = TypeVar("_Program")
_is_reusing = contextvars.ContextVar("is_reusing", default=False)
_kept: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


@contextlib.contextmanager
def reusing_programs() -> Iterator[None]:
    token = _is_reusing.set(True)
    try:
        yield
    finally:
        _is_reusing.reset(token)


def reused(key: Hashable, make: Callable[[], _Program]) -> _Program:
    """Returns `make()`, or an earlier result for the same `key`, which must hold all that the result depends on."""
    if not _is_reusing.get():
        return make()
    with _lock:
        program = _kept.pop(key, None)
    program = make() if program is None else program
    with _lock:
        _kept[key] = program
        if len(_kept) > _MOST_KEPT:
            _kept.popitem(last=False)
    return program


def quick_to_compile(rows: int) -> dict[str, Any] | None:
    """Compiler options for a program that does some linear algebra on so many rows of features, a few times.

    On a CPU, optimising such a program takes five times as long as running it on a few thousand rows.
    """
    if jax.default_backend() != "cpu" or rows > _FEW_ROWS:
        return None
    # Later releases of XLA no longer have the second option.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_backend_optimization_level": 0, **older}


def form_of(tree: Any) -> Hashable:
    """The structure of a pytree, with its static fields, and the shape and type of each array."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
