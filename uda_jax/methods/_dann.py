"""DANN: Ganin and Lempitsky, "Unsupervised Domain Adaptation by Backpropagation", ICML 2015."""

import dataclasses

from uda_jax._fields import bounded
from uda_jax.methods._adversarial import Discriminator, ramp
from uda_jax.methods._interface import Phase, Record, Stage, Term
from uda_jax.methods._recipe import Recipe
from uda_jax.methods._source_only import SourceOnly


@dataclasses.dataclass(frozen=True)
class DannSettings:
    domain_weight: float = bounded(1.0, at_least=0)
    dropout: bool = False  # In the discriminator, in place of batch norm.


class Dann(SourceOnly):
    Settings = DannSettings

    @classmethod
    def stages(cls, settings: DannSettings, recipe: Recipe) -> tuple[Stage, ...]:
        return (Stage((Phase(cls.loss, recipe.optimisers()),)),)

    def setup(self) -> None:
        super().setup()
        self.discriminator = Discriminator(self.sizes.discriminator, self.settings.dropout)

    def loss(self, record: Record) -> dict[str, Term]:
        # The ramp scales the features' gradient alone: the discriminator always learns at full weight.
        domain = self.discriminator(record, reversal=ramp(record.progress))
        return super().loss(record) | {"domain": Term(domain, self.settings.domain_weight)}
