"""What backbones and heads are built from, and what a backbone returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp


class Encoding(NamedTuple):
    """A backbone's output."""

    pooled: jax.Array  # [batch, width], in float32.
    maps: jax.Array | None  # [batch, height, width, channels]. A frozen backbone's cache holds none.
    is_target: jax.Array | None = None  # [batch]. Filled in above the backbone. Outside training, all rows are.


MapsToMaps = Callable[[jax.Array], jax.Array]


class Attention(NamedTuple):
    """The places at which a method may rescale a backbone's maps. Each image must be treated by itself."""

    # From a block's name and channels to a pure function, which acts before the block's shortcut and activation.
    in_block: Callable[[str, int], MapsToMaps] = lambda name, channels: lambda maps: maps
    before_pooling: MapsToMaps = lambda maps: maps  # `Encoding.maps` is what this is given.


NO_ATTENTION = Attention()


class Backbone(nn.Module):
    """Maps normalised images `[batch, side, side, 3]` to an `Encoding`."""

    dtype: Any = jnp.float32  # Of the arithmetic. Parameters and statistics are float32 regardless.
    axis_name: str | None = None  # Under `pmap`, the axis over which batch norm takes its statistics.
    gradient_checkpointing: bool = False  # Whether its blocks, if it has any, run again in the backward pass.
    on_one_cpu: bool = False  # Whether it may use forms that are faster there, and slower or unsplittable elsewhere.

    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        raise NotImplementedError

    @nn.nowrap
    def blocks(self) -> list[tuple[str, ...]]:
        """The names of the stem's layers, then of each block's, if it can be frozen in part."""
        return []

    def dropout(self, rows: jax.Array, rate: float) -> jax.Array:
        """Dropout whose mask follows from each row's place in the global batch, whichever device holds it."""
        first = 0 if self.axis_name is None else jax.lax.axis_index(self.axis_name) * len(rows)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(self.make_rng("dropout"), first + jnp.arange(len(rows)))
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, rows.shape[1:]))(keys)
        return jnp.where(kept, rows / (1 - rate), 0)


class NoBackbone(Backbone):
    """For inputs that are features already."""

    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        return Encoding(images, None)


def batch_norm(train: bool, **options: Any) -> nn.BatchNorm:
    """Batch norm with PyTorch's momentum and epsilon, which the pretrained weights and the papers' recipes assume."""
    return nn.BatchNorm(use_running_average=not train, momentum=0.9, epsilon=1e-5, **options)


class Bottleneck(nn.Module):
    """Dense, batch norm and ReLU between the backbone and the classifier. A width of 0 leaves all three out."""

    width: int
    bare: bool = False  # The dense layer alone, as the older papers have it.

    @nn.compact
    def __call__(self, pooled: jax.Array, *, train: bool, counted: jax.Array | None = None) -> jax.Array:
        """`counted` marks the rows from which batch norm takes its statistics. By default, all."""
        if not self.width:
            return pooled
        features = linear(self.width, name="dense")(pooled)
        mask = None if counted is None else counted[:, None]
        return features if self.bare else nn.relu(batch_norm(train, name="norm")(features, mask=mask))


def linear(width: int, **options: Any) -> nn.Dense:
    """A dense layer whose kernel starts as PyTorch's does, at a third of Flax's variance."""
    return nn.Dense(width, kernel_init=nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"), **options)
