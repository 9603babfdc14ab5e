"""MADA: Pei et al., "Multi-Adversarial Domain Adaptation", AAAI 2018."""

import dataclasses

import jax
import jax.numpy as jnp

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.losses.objective import ramp
from uda_jax.losses.reversal import reverse_gradient
from uda_jax.methods.adversarial import Discriminators
from uda_jax.methods.base import Classifier, Record, Term
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import Bottleneck, linear


@dataclasses.dataclass(frozen=True)
class MadaSettings:
    domain_weight: float = bounded(0.3, at_least=0)  # The weight of each class's discriminator.
    reversal: float = bounded(0.06, at_least=0)
    width: int = bounded(128, at_least=1, at_most=2**14)
    detach: bool = False  # Whether to stop the reversed gradient from reaching the probabilities.


class Mada(Classifier):
    Settings = MadaSettings
    recipe = Recipe(rate_decay=6.0)

    def setup(self) -> None:
        self.bottleneck = Bottleneck(self.sizes.bottleneck, bare=True)
        self.classifier = linear(self.sizes.num_classes)
        self.discriminators = Discriminators(self.settings.width, "dropout")

    def loss(self, record: Record) -> dict[str, Term]:
        settings, both = self.settings, (record.source, record.target)
        features, logits = (jnp.concatenate([getattr(each, name) for each in both]) for name in ("features", "logits"))
        probabilities = jax.nn.softmax(jax.lax.stop_gradient(logits) if settings.detach else logits)
        by_class = probabilities[:, :, None] * features[:, None]
        scores = self.discriminators(reverse_gradient(by_class, settings.reversal * ramp(record.progress)))
        mean = losses.domain_cross_entropy(*jnp.split(scores, 2))
        return super().loss(record) | {"domain": Term(mean, settings.domain_weight * self.sizes.num_classes)}
