"""BNM: Cui et al., "Towards Discriminability and Diversity: Batch Nuclear-norm Maximization", CVPR 2020."""

import dataclasses

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.methods.base import Record, Regulariser, Term
from uda_jax.methods.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class BnmSettings:
    weight: float = bounded(1.0, at_least=0)


class Bnm(Regulariser):
    Settings = BnmSettings
    recipe = Recipe(steps=6000, rate_decay=6.0)

    @classmethod
    def assumes_balance(cls, settings: BnmSettings) -> bool:
        return settings.weight > 0

    def __call__(self, record: Record) -> dict[str, Term]:
        logits = record.target.logits
        # The authors use the mean of the singular values, so the sum is divided by min(rows, classes) instead of rows.
        mean = losses.batch_nuclear_norm(logits, prior=self.class_prior) * len(logits) / min(logits.shape)
        return {"nuclear_norm": Term(mean, -self.settings.weight)}
