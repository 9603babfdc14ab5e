"""The base class of the backbones, their output, and the layers that backbones and heads share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.typing import VariableDict
from jax.typing import DTypeLike

# Batch norm has PyTorch's values, which the pretrained weights and the papers' recipes assume.
MOMENTUM, EPSILON = 0.9, 1e-5

Variables = dict[str, Any]  # Flax's collections, as nested dictionaries of arrays.


class Encoding(NamedTuple):
    """A backbone's output."""

    pooled: jax.Array  # [batch, width], in float32.
    maps: jax.Array | None  # [batch, height, width, channels]. None for a frozen backbone's cached features.
    # [batch], true for target images. The network sets it after the backbone has run. Outside training, every image is
    # treated as a target image.
    is_target: jax.Array | None = None


MapsToMaps = Callable[[jax.Array], jax.Array]


class Attention(NamedTuple):
    """Functions with which a method can rescale a backbone's feature maps. They must treat each image separately."""

    # Takes a block's name and its number of channels, and returns a pure function. The block applies that function
    # before it adds its shortcut and applies its activation.
    in_block: Callable[[str, int], MapsToMaps] = lambda name, channels: lambda maps: maps
    # Is applied to the last feature maps. `Encoding.maps` holds the maps from before this function.
    before_pooling: MapsToMaps = lambda maps: maps


NO_ATTENTION = Attention()


class Backbone(nn.Module):
    """Maps normalised images `[batch, side, side, 3]` to an `Encoding`."""

    dtype: DTypeLike = jnp.float32  # The type of the computation. Parameters and batch statistics are always float32.
    axis_name: str | None = None  # Under `pmap`, the axis over which batch norm takes its statistics.
    gradient_checkpointing: bool = False  # Whether to recompute the blocks in the backward pass, to save memory.
    # Whether to use operations that are faster on a single CPU device. On other devices they are slower, or cannot be
    # sharded.
    on_one_cpu: bool = False

    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        raise NotImplementedError

    @nn.nowrap
    def in_domains(
        self, images: jax.Array, is_target: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION
    ) -> Encoding:
        """Encodes a batch that may hold both domains. Most backbones treat them alike."""
        return self(images, train=train, attention=attention)

    @nn.nowrap
    def blocks(self) -> list[tuple[str, ...]]:
        """Returns the layer names of the stem and of each block. It is empty if blocks cannot be frozen separately."""
        return []

    def dropout(self, rows: jax.Array, rate: float) -> jax.Array:
        """Applies dropout. A row's mask depends on its position in the global batch, and not on its device."""
        first = 0 if self.axis_name is None else jax.lax.axis_index(self.axis_name) * len(rows)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(self.make_rng("dropout"), first + jnp.arange(len(rows)))
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, rows.shape[1:]))(keys)
        return jnp.where(kept, rows / (1 - rate), 0)


class NoBackbone(Backbone):
    """Passes its input through unchanged, for inputs that are already features."""

    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        return Encoding(images, None)


def variables_under(name: str, variables: VariableDict) -> Variables:
    """The variables of the submodule `name`, from each collection that has any."""
    return {kind: collection[name] for kind, collection in variables.items() if name in collection}


def batch_norm(train: bool, **options: Any) -> nn.BatchNorm:
    return nn.BatchNorm(use_running_average=not train, momentum=MOMENTUM, epsilon=EPSILON, **options)


class Bottleneck(nn.Module):
    """Dense, batch norm and ReLU between the backbone and the classifier. A width of 0 leaves all three out."""

    width: int
    bare: bool = False  # Whether to use only the dense layer, as the older papers do.

    @nn.compact
    def __call__(self, pooled: jax.Array, *, train: bool, counted: jax.Array | None = None) -> jax.Array:
        """Returns the features. Batch norm takes its statistics from the rows that `counted` marks, or from all."""
        if not self.width:
            return pooled
        features = linear(self.width, name="dense")(pooled)
        mask = None if counted is None else counted[:, None]
        return features if self.bare else nn.relu(batch_norm(train, name="norm")(features, mask=mask))


def unit_length(rows: jax.Array | np.ndarray) -> jax.Array:
    return jnp.divide(rows, jnp.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12))


def linear(width: int, **options: Any) -> nn.Dense:
    """A dense layer whose kernel is initialised as in PyTorch, with a third of Flax's default variance."""
    return nn.Dense(width, kernel_init=nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"), **options)
