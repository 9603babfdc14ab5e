"""Several frozen backbones side by side, as in `model.backbone=dinov2_small+siglip_base`."""

import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.models.layers import NO_ATTENTION, Attention, Backbone, Encoding, unit_length


class Joined(Backbone):
    """The variables of each part are under its `part_name`. The maps are those of the first part."""

    parts: tuple[tuple[str, Callable[..., Backbone]], ...] = ()

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        first, *others = (build(dtype=self.dtype, on_one_cpu=self.on_one_cpu, name=name) for name, build in self.parts)
        encodings = [first(images, train=train, attention=attention), *(part(images, train=train) for part in others)]
        return Encoding(joined_features([each.pooled for each in encodings]), encodings[0].maps)


def part_name(backbone: str, number: int) -> str:
    """A short name is kept. A slash in any other name would read as a level of the variables' paths."""
    return f"part{number}" if "/" in backbone else backbone


def joined_features(parts: Sequence[jax.Array | np.ndarray]) -> jax.Array:
    """Scales the parts to the same length, so that they count equally. The entries then have a mean square of 1."""
    length = math.sqrt(sum(part.shape[1] for part in parts) / len(parts))
    return jnp.concatenate([length * unit_length(part) for part in parts], axis=1)
