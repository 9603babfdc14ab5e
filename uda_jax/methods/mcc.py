"""MCC: Jin et al., "Minimum Class Confusion for Versatile Domain Adaptation", ECCV 2020."""

import dataclasses

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.methods.base import Record, Regulariser, Term
from uda_jax.methods.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class MccSettings:
    weight: float = bounded(1.0, at_least=0)
    temperature: float = bounded(2.5, above=0)


class Mcc(Regulariser):
    Settings = MccSettings
    recipe = Recipe(steps=10_000, learning_rate=0.005, rate_decay=10.0)

    def __call__(self, record: Record) -> dict[str, Term]:
        confusion = losses.minimum_class_confusion(
            record.target.logits, temperature=self.settings.temperature, prior=self.class_prior
        )
        return {"confusion": Term(confusion, self.settings.weight)}
