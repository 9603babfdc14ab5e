"""A network that is small enough to train from scratch on a laptop."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from uda_jax.models.layers import NO_ATTENTION, Attention, Backbone, Encoding, batch_norm


class SmallCnn(Backbone):
    """Two convolutions, each with batch norm and pooling, then flattening. Meant for images of 16 to 32 pixels."""

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        maps = images
        for number, channels in enumerate((16, 32), start=1):
            maps = nn.Conv(channels, (3, 3), use_bias=False, dtype=self.dtype, name=f"conv{number}")(maps)
            maps = batch_norm(train, dtype=self.dtype, axis_name=self.axis_name, name=f"bn{number}")(maps)
            maps = attention.in_block(f"conv{number}", channels)(maps)
            maps = nn.max_pool(nn.relu(maps), window_shape=(2, 2), strides=(2, 2))
        return Encoding(attention.before_pooling(maps).reshape(maps.shape[0], -1).astype(jnp.float32), maps)
