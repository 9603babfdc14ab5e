"""TADA: Wang et al., "Transferable Attention for Domain Adaptation", AAAI 2019, whose code is not public."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.losses.objective import ramp
from uda_jax.losses.reversal import reverse_gradient
from uda_jax.methods.adversarial import Discriminator, Discriminators
from uda_jax.methods.base import Classifier, Record, Term
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import Attention, Backbone, Encoding


@dataclasses.dataclass(frozen=True)
class TadaSettings:
    domain_weight: float = bounded(1.0, at_least=0)
    entropy_weight: float = bounded(0.1, at_least=0)
    width: int = bounded(128, at_least=1, at_most=2**14)  # The width of each region's discriminator.


class Tada(Classifier):
    Settings = TadaSettings
    needs = frozenset({"maps"})
    recipe = Recipe(rate_decay=10.0)

    def setup(self) -> None:
        super().setup()
        self.local = Discriminators(self.settings.width, "nothing")
        self.discriminator = Discriminator(self.sizes.discriminator, "dropout")

    def encode(self, backbone: Backbone, images: jax.Array, is_target: jax.Array, *, train: bool) -> Encoding:
        def attend(maps: jax.Array) -> jax.Array:
            weights = 1 + (1 - _domain_entropy(self._local_scores(maps)))
            return maps * weights.reshape(*maps.shape[:3], 1).astype(maps.dtype)

        return backbone.in_domains(images, is_target, train=train, attention=Attention(before_pooling=attend))

    def loss(self, record: Record) -> dict[str, Term]:
        settings, scale, both = self.settings, ramp(record.progress), (record.source, record.target)
        local = (self._local_scores(reverse_gradient(jnp.asarray(each.maps), scale)) for each in both)
        scores = self.discriminator.scores(*(reverse_gradient(each.features, scale) for each in both))
        weights = 1 + _domain_entropy(jnp.concatenate(scores)[:, 0])
        entropy = losses.entropy(jnp.concatenate([each.logits for each in both]), weights=weights)
        return super().loss(record) | {
            "local_domain": Term(losses.domain_cross_entropy(*local), settings.domain_weight),
            "domain": Term(losses.domain_cross_entropy(*scores), settings.domain_weight),
            "entropy": Term(entropy, settings.entropy_weight),
        }

    def _local_scores(self, maps: jax.Array) -> jax.Array:
        return self.local(jax.lax.collapse(maps, 1, 3).astype(jnp.float32))


def _domain_entropy(scores: jax.Array) -> jax.Array:
    """Returns the entropy of a discriminator's predictions, in bits, without a gradient."""
    scores = jax.lax.stop_gradient(scores)
    return (jax.nn.softplus(scores) - scores * jax.nn.sigmoid(scores)) / math.log(2)
