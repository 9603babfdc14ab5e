"""AlexNet (Krizhevsky, 2014) in torchvision's form, up to its second dense layer, with torchvision's module names."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.models.layers import NO_ATTENTION, Attention, Backbone, Encoding, linear

# The keys are positions in torchvision's `features`. The values are the channels, the kernel size, the stride, the
# padding, and whether pooling follows.
_CONVOLUTIONS = {
    0: (64, 11, 4, 2, True),
    3: (192, 5, 1, 2, True),
    6: (384, 3, 1, 1, False),
    8: (256, 3, 1, 1, False),
    10: (256, 3, 1, 1, True),
}
_POOLED_SIDE = 6


class AlexNet(Backbone):
    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        maps = images
        for position, (channels, size, stride, padding, pools) in _CONVOLUTIONS.items():
            convolution = nn.Conv(
                channels, (size, size), stride, padding, dtype=self.dtype, name=f"features.{position}"
            )
            maps = nn.relu(attention.in_block(f"features.{position}", channels)(convolution(maps)))
            if pools:
                maps = nn.max_pool(maps, window_shape=(3, 3), strides=(2, 2))
        # PyTorch flattens with the channels first.
        windows = _averaging_windows(maps.shape[1]).astype(maps.dtype)
        hidden = jnp.einsum("byxc,iy,jx->bcij", attention.before_pooling(maps), windows, windows).reshape(
            maps.shape[0], -1
        )
        for position in (1, 4):
            dense = linear(4096, dtype=self.dtype, name=f"classifier.{position}")
            hidden = nn.relu(dense(self.dropout(hidden, 0.5) if train else hidden))
        return Encoding(hidden.astype(jnp.float32), maps)


def _averaging_windows(side: int) -> jax.Array:
    """Returns the weights of PyTorch's adaptive average pooling, `[6, side]`. At 224 pixels they are the identity."""
    edges, cells = np.arange(_POOLED_SIDE + 1)[:, None] * side / _POOLED_SIDE, np.arange(side)
    inside = (cells >= np.floor(edges[:-1])) & (cells < np.ceil(edges[1:]))
    return jnp.asarray(inside / inside.sum(axis=1, keepdims=True))
