"""GVB-GD: Cui et al., "Gradually Vanishing Bridge for Adversarial Domain Adaptation", CVPR 2020."""

import dataclasses

import jax
import jax.numpy as jnp

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.losses.objective import ramp
from uda_jax.losses.reversal import reverse_gradient
from uda_jax.methods.adversarial import Discriminator
from uda_jax.methods.base import Classifier, Record, Term
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import linear


@dataclasses.dataclass(frozen=True)
class GvbSettings:
    domain_weight: float = bounded(1.0, at_least=0)
    head_bridge_weight: float = bounded(1.0, at_least=0)
    discriminator_bridge_weight: float = bounded(1.0, at_least=0)


class Gvb(Classifier):
    """The head and the discriminator each subtract a second output, the bridge. A penalty shrinks both towards 0."""

    Settings = GvbSettings
    recipe = Recipe(steps=8000, rate_decay=8.0)

    def setup(self) -> None:
        super().setup()
        self.bridge = linear(self.sizes.num_classes)
        self.discriminator = Discriminator(self.sizes.discriminator, "dropout", outputs=2)

    def head(self, features: jax.Array) -> jax.Array:
        return self.classifier(features) - self.bridge(features)

    def loss(self, record: Record) -> dict[str, Term]:
        settings, both = self.settings, (record.source, record.target)
        logits = [reverse_gradient(each.logits, ramp(record.progress)) for each in both]
        outputs = self.discriminator.scores(*map(jax.nn.softmax, logits))
        source_weights, target_weights = map(losses.certainty, logits)
        domain = losses.domain_cross_entropy(
            *(each[:, 0] - each[:, 1] for each in outputs), source_weights=source_weights, target_weights=target_weights
        )
        of_head = jnp.abs(self.bridge(jnp.concatenate([each.features for each in both]))).mean()
        of_discriminator = jnp.abs(jnp.concatenate(outputs)[:, 1]).mean()
        return super().loss(record) | {
            "domain": Term(domain, settings.domain_weight),
            "head_bridge": Term(of_head, settings.head_bridge_weight),
            "discriminator_bridge": Term(of_discriminator, settings.discriminator_bridge_weight),
        }
