"""A head with hidden layers, for the methods that have several heads."""

import flax.linen as nn
import jax

from uda_jax.models.layers import batch_norm, linear


class HiddenHead(nn.Module):
    """Maps features to logits. Each hidden layer is dense, batch norm if `normalised`, ReLU and dropout."""

    widths: tuple[int, ...]
    num_classes: int
    dropout: float = 0.5
    normalised: bool = False

    @nn.compact
    def __call__(self, hidden: jax.Array, *, train: bool) -> jax.Array:
        for number, width in enumerate(self.widths, start=1):
            hidden = linear(width, name=f"dense{number}")(hidden)
            if self.normalised:
                hidden = batch_norm(train, name=f"norm{number}")(hidden)
            hidden = nn.Dropout(self.dropout, deterministic=not train)(nn.relu(hidden))
        return linear(self.num_classes, name="output")(hidden)
