"""MDD: Zhang et al., "Bridging Theory and Algorithm for Domain Adaptation", ICML 2019."""

import dataclasses

import flax.linen as nn
import jax

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.losses.objective import ramp
from uda_jax.losses.reversal import reverse_gradient
from uda_jax.methods.base import Classifier, Outputs, Record, Term
from uda_jax.methods.heads import HiddenHead
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import Bottleneck, Encoding


@dataclasses.dataclass(frozen=True)
class MddSettings:
    weight: float = bounded(1.0, at_least=0)
    margin: float = bounded(4.0, above=0)
    # The final scale of the reversed gradient. The features maximise a cross-entropy that has no upper bound, so a
    # scale of 1 can make training diverge.
    reversal: float = bounded(0.1, at_least=0)
    dropout: float = bounded(0.5, at_least=0, below=1)


class Mdd(Classifier):
    Settings = MddSettings
    recipe = Recipe(learning_rate=0.004, rate_decay=4.0, weight_decay=5e-4)

    def setup(self) -> None:
        self.bottleneck = Bottleneck(self.sizes.bottleneck)
        self.dropout = nn.Dropout(self.settings.dropout)
        self.main, self.auxiliary = (
            HiddenHead((self.sizes.discriminator,), self.sizes.num_classes, self.settings.dropout) for _ in range(2)
        )

    def predict(self, encoding: Encoding, *, train: bool) -> Outputs:
        features = self.bottleneck(encoding.pooled, train=train)
        thinned = self.dropout(features, deterministic=not train)
        return Outputs(features, self.main(thinned, train=train), encoding.maps, extras=thinned)

    def head(self, features: jax.Array) -> jax.Array:
        return self.main(features, train=False)

    def loss(self, record: Record) -> dict[str, Term]:
        scale = self.settings.reversal * ramp(record.progress)
        source, target = (
            self.auxiliary(reverse_gradient(each.extras, scale), train=True) for each in (record.source, record.target)
        )
        disparity = losses.margin_disparity_discrepancy(
            record.source.logits, source, record.target.logits, target, margin=self.settings.margin
        )
        return super().loss(record) | {"disparity": Term(disparity, self.settings.weight)}
