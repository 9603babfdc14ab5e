"""What the hosts with a domain discriminator share."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from uda_jax.losses._reversal import reverse_gradient
from uda_jax.methods._interface import Record
from uda_jax.models._layers import batch_norm, linear


def ramp(progress: jax.Array) -> jax.Array:
    """`2 / (1 + e^(−10 p)) − 1`, which rises from 0 to 1 (Ganin and Lempitsky, ICML 2015)."""
    return jnp.tanh(5 * progress)


class Discriminator(nn.Module):
    """Two hidden layers that learn to tell the domains apart. Behind a reversal, the features learn to prevent that."""

    width: int
    dropout: bool = False  # In place of batch norm, as the older papers have it.

    @nn.compact
    def __call__(self, record: Record, reversal: jax.Array | float, target_mask: jax.Array | None = None) -> jax.Array:
        """The mean of the two domains' cross-entropies, which is log 2 at chance, and 0 with no target row."""
        source, target = record.source.features, record.target.features
        in_target = jnp.ones(len(target), bool) if target_mask is None else target_mask
        hidden = reverse_gradient(jnp.concatenate([source, target]), reversal)
        counted = jnp.concatenate([jnp.ones(len(source), bool), in_target])[:, None]
        for number in (1, 2):
            hidden = linear(self.width, name=f"dense{number}")(hidden)
            if self.dropout:
                hidden = nn.Dropout(0.5, deterministic=False)(nn.relu(hidden))
            else:
                hidden = nn.relu(batch_norm(True, name=f"norm{number}")(hidden, mask=counted))
        is_source = linear(1, name="output")(hidden)[:, 0]
        on_source, on_target = nn.softplus(-is_source[: len(source)]), nn.softplus(is_source[len(source) :])
        mean_on_target = jnp.sum(on_target * in_target) / jnp.maximum(jnp.sum(in_target), 1)
        return jnp.any(in_target) * (jnp.mean(on_source) + mean_on_target) / 2
