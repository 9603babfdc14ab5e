"""Backbones that users define outside the package."""

import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import VariableDict

from uda_jax.errors import InputError
from uda_jax.models.architectures import BACKBONES, NO_BACKBONE, NO_WEIGHTS, Architecture
from uda_jax.models.backbones import REGISTERED_WEIGHTS
from uda_jax.models.layers import NO_ATTENTION, Attention, Backbone, Encoding
from uda_jax.storage.code_fingerprints import code_fingerprint, imports_fingerprint

if TYPE_CHECKING:
    from flax import nnx


def register(name: str, module: "nn.Module | nnx.Module", variables: VariableDict | None = None) -> None:
    """Makes a Flax module, of Linen or of NNX, available as `config.model.backbone = name`.

    If a later release adds a backbone with the same name, the name still refers to yours.

    Args:
        name: The backbone's name, made of lower-case letters, digits and underscores.
        module: It is called as `module(images, train=...)`, on `[batch, side, side, 3]` with ImageNet's normalisation.
            It returns maps `[batch, height, width, channels]`, which are averaged, or features `[batch, width]`.
            An NNX module is put in its mode for training or evaluation, and need not take `train`.
        variables: A Linen module's `params`, and its `batch_stats` if it has any. Without them, it starts from random
            weights. An NNX module starts from the weights that it holds.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)) or name == NO_BACKBONE:
        raise InputError(f'A backbone cannot be named {name!r}. Use another word in lower case: register("mine", ...).')
    if isinstance(module, nn.Module):
        classes = [each for each in type(module).__mro__ if issubclass(each, nn.Module) and each is not nn.Module]
        fields = repr(module)
    else:
        from uda_jax.models import nnx_backbone  # NNX is slow to import.

        module, variables, classes, fields = nnx_backbone.as_linen(name, module, variables)
    if not (variables is None or (isinstance(variables, Mapping) and "params" in variables)):
        raise InputError(f'The variables of {name} must be a dictionary with "params", as `module.init` returns.')
    BACKBONES[name] = Architecture(
        functools.partial(_Wrapped, network=module),
        REGISTERED_WEIGHTS if variables else NO_WEIGHTS,
        own_code=code_fingerprint(classes, re.sub(r" at 0x\w+", "", fields)),
        own_imports=imports_fingerprint(classes),
        own_variables=variables and {kind: {"network": held} for kind, held in variables.items()},
    )


class _Wrapped(Backbone):
    network: Any = None

    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        maps = self.network(images, train=train)
        if getattr(maps, "ndim", None) not in (2, 4):
            raise TypeError("it must return one array, [batch, height, width, channels] or [batch, width]")
        maps = maps[:, None, None] if maps.ndim == 2 else maps
        maps = attention.in_block("output", maps.shape[-1])(maps)
        return Encoding(jnp.mean(attention.before_pooling(maps), axis=(1, 2), dtype=jnp.float32), maps)
