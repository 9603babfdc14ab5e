"""The domain discriminator and the helpers that the adversarial methods share."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from uda_jax import losses
from uda_jax.losses.reversal import reverse_gradient
from uda_jax.methods.base import Outputs, Record
from uda_jax.models.layers import batch_norm, linear

LAYERS = ("features", "logits")  # Where a method may compare the domains.


def at_layer(record: Record, layer: str) -> Record:
    """Returns the record with one of `LAYERS` as its features."""
    source, target = (outputs_at(layer, each, record.temperature) for each in (record.source, record.target))
    return record._replace(source=source, target=target)


def outputs_at(layer: str, outputs: Outputs, temperature: float) -> Outputs:
    """Like `at_layer`. The logits are taken from before the classifier's temperature."""
    return outputs._replace(features=temperature * outputs.logits) if layer == "logits" else outputs


def held_constant(layer: nn.Module) -> Callable[[jax.Array], Any]:
    """Returns the layer as a function whose gradient reaches its input but not its weights.

    The layer must have been called before, so that its variables exist.
    """
    return functools.partial(layer.apply, jax.lax.stop_gradient(layer.variables))


class Discriminator(nn.Module):
    """A network with two hidden layers that learns to tell source images from target images.

    If its input passes through `reverse_gradient`, the feature extractor learns to make the domains look alike.
    """

    width: int
    between: Literal["batch_norm", "dropout", "nothing"] = "batch_norm"
    outputs: int = 1

    @nn.compact
    def __call__(self, hidden: jax.Array, counted: jax.Array | None = None) -> jax.Array:
        """Returns the logits for "source", `[rows, outputs]`. Batch norm's statistics use only the `counted` rows."""
        for number in (1, 2):
            hidden = linear(self.width, name=f"dense{number}")(hidden)
            if self.between == "batch_norm":
                mask = None if counted is None else counted[:, None]
                hidden = batch_norm(True, name=f"norm{number}")(hidden, mask=mask)
            hidden = nn.Dropout(0.5, deterministic=self.between != "dropout")(nn.relu(hidden))
        return linear(self.outputs, name="output")(hidden)

    def scores(self, source: jax.Array, target: jax.Array, target_mask: jax.Array | None = None) -> list[jax.Array]:
        """Returns the source's logits and the target's. Both go through one pass, so that batch norm sees both."""
        counted = None if target_mask is None else jnp.concatenate([jnp.ones(len(source), bool), target_mask])
        return jnp.split(self(jnp.concatenate([source, target]), counted), [len(source)])

    def loss(self, record: Record, reversal: jax.Array | float, target_mask: jax.Array | None = None) -> jax.Array:
        """Returns DANN's domain loss. The gradient that reaches the features is multiplied by `-reversal`."""
        source, target = reverse_gradient((record.source.features, record.target.features), reversal)
        return losses.domain_cross_entropy(*self.scores(source, target, target_mask), target_mask=target_mask)


# Independent discriminators, each with its own weights: one for each index on the second axis of the input.
Discriminators = nn.vmap(
    Discriminator, variable_axes={"params": 0}, split_rngs={"params": True, "dropout": True}, in_axes=1, out_axes=1
)
