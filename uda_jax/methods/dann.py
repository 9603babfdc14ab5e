"""DANN: Ganin and Lempitsky, "Unsupervised Domain Adaptation by Backpropagation", ICML 2015."""

import dataclasses

from uda_jax.fields import bounded, one_of
from uda_jax.losses.objective import ramp
from uda_jax.methods.adversarial import LAYERS, Discriminator, at_layer
from uda_jax.methods.base import Classifier, Record, Term


@dataclasses.dataclass(frozen=True)
class DannSettings:
    domain_weight: float = bounded(1.0, at_least=0)
    dropout: bool = False  # Whether the discriminator uses dropout instead of batch norm.
    layer: str = one_of("features", LAYERS)


class Dann(Classifier):
    Settings = DannSettings

    def setup(self) -> None:
        super().setup()
        self.discriminator = Discriminator(
            self.sizes.discriminator, "dropout" if self.settings.dropout else "batch_norm"
        )

    def loss(self, record: Record) -> dict[str, Term]:
        # The ramp scales only the gradient of the features. The discriminator always learns at full weight.
        domain = self.discriminator.loss(at_layer(record, self.settings.layer), reversal=ramp(record.progress))
        return super().loss(record) | {"domain": Term(domain, self.settings.domain_weight)}
