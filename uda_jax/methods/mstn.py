"""MSTN: Xie et al., "Learning Semantic Representations for Unsupervised Domain Adaptation", ICML 2018."""

import dataclasses

import jax
import jax.numpy as jnp

from uda_jax import losses, prototypes
from uda_jax.fields import bounded, one_of
from uda_jax.losses.objective import ramp
from uda_jax.methods.adversarial import LAYERS, Discriminator, at_layer
from uda_jax.methods.base import STATE, Classifier, Record, Term
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import Bottleneck, linear


@dataclasses.dataclass(frozen=True)
class MstnSettings:
    # Equals the authors' 0.1, since they sum over the two domains and we average.
    domain_weight: float = bounded(0.2, at_least=0)
    alignment_weight: float = bounded(1.0, at_least=0)
    decay: float = bounded(0.7, at_least=0, below=1)  # θ.
    # Whether the centre of a class that is absent from the batch decays towards zero, as in the authors' code.
    decay_absent: bool = False
    layer: str = one_of("features", LAYERS)


class Mstn(Classifier):
    Settings = MstnSettings
    recipe = Recipe(steps=10_000, batch_size=128, rate_decay=10.0, nesterov=False, weight_decay=5e-4)

    def setup(self) -> None:
        self.bottleneck = Bottleneck(self.sizes.bottleneck, bare=True)
        self.classifier = linear(self.sizes.num_classes)
        self.discriminator = Discriminator(self.sizes.discriminator, "dropout")

    def loss(self, record: Record) -> dict[str, Term]:
        record = at_layer(record, self.settings.layer)
        source = self._moving_centres("source", record.source.features, record.source_labels)
        target = self._moving_centres("target", record.target.features, jnp.argmax(record.target.logits, axis=-1))
        alignment, weight = losses.prototype_alignment(source, target, reduction="mean"), ramp(record.progress)
        return super().loss(record) | {
            "domain": Term(self.discriminator.loss(record, reversal=weight), self.settings.domain_weight),
            "alignment": Term(alignment, self.settings.alignment_weight * weight),
        }

    def _moving_centres(self, name: str, features: jax.Array, labels: jax.Array) -> jax.Array:
        """Updates and returns the class centres: `c ← θ c + (1 − θ) · the class's batch mean`, starting at 0."""
        local = prototypes.initialise(features, labels, self.sizes.num_classes)
        if self.is_initializing():
            self.put_variable(STATE, name, jnp.zeros_like(local.centres))
            return local.centres
        decay = jnp.where(local.present[:, None] | self.settings.decay_absent, self.settings.decay, 1)
        centres = decay * self.get_variable(STATE, name) + (1 - decay) * local.centres
        self.put_variable(STATE, name, centres)
        return centres
