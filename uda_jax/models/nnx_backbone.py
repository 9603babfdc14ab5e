"""Makes a Flax NNX module look like a Linen module, which is what the trainer takes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax import nnx

from uda_jax.errors import InputError
from uda_jax.models.layers import Variables

_COLLECTIONS = {"params": nnx.Param, "batch_stats": nnx.BatchStat}


class _FromNnx(nn.Module):
    """Each of the module's parameters and batch statistics is a Linen variable, which is named after its path."""

    make: Callable[[], Any]

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool) -> jax.Array:
        module = self.make()
        (module.train if train else module.eval)()
        held = {}
        for kind, name, own in _variables(module):
            held[kind, name] = self.variable(kind, name, lambda own=own: own[...]), own
            own[...] = held[kind, name][0].value
        if self.has_rng("dropout"):
            for _, key in nnx.to_flat_state(nnx.state(module, nnx.RngKey)):
                key.set_value(self.make_rng("dropout"))
        outputs = module(images, **({"train": train} if "train" in inspect.signature(module).parameters else {}))
        if self.is_mutable_collection("batch_stats"):
            for variable, own in (pair for (kind, _), pair in held.items() if kind == "batch_stats"):
                variable.value = own[...]
        return outputs


def as_linen(name: str, module: object, variables: object) -> tuple[nn.Module, Variables, list[type], str]:
    """Returns the Linen module and its variables, and the classes and the fields that define the user's network."""
    if not isinstance(module, nnx.Module):
        raise InputError(f"The backbone {name} must be an instance of a Linen or NNX Module, but is {module!r}.")
    if variables is not None:
        raise InputError(f"The backbone {name} is an NNX module, which holds its own weights. Give no variables.")
    found: Variables = {"params": {}}
    for kind, path, variable in _variables(module := nnx.clone(module)):
        found.setdefault(kind, {})[path] = variable[...]
    parts = [part for _, part in nnx.iter_modules(module)]
    classes = [kind for part in parts for kind in type(part).__mro__[:-1] if not kind.__module__.startswith("flax.")]
    fields = [
        (type(part).__name__, key, value)
        for part in parts
        for key, value in sorted(vars(part).items())
        if isinstance(value, int | float | str)
    ]
    return _FromNnx(functools.partial(nnx.clone, module)), found, classes, repr(fields)


def _variables(module: nnx.Module) -> list[tuple[str, str, nnx.Variable]]:
    return [
        (kind, ".".join(map(str, path)), variable)
        for kind, its_type in _COLLECTIONS.items()
        for path, variable in nnx.to_flat_state(nnx.state(module, its_type))
    ]
