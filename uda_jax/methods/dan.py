"""DAN: Long et al., "Learning Transferable Features with Deep Adaptation Networks", ICML 2015."""

import dataclasses

from uda_jax import losses
from uda_jax.fields import bounded, one_of
from uda_jax.methods.base import Record, Regulariser, Term
from uda_jax.methods.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class DanSettings:
    weight: float = bounded(1.0, at_least=0)
    estimator: str = one_of("quadratic", ("quadratic", "linear"))


class Dan(Regulariser):
    Settings = DanSettings
    recipe = Recipe(steps=10_000, learning_rate=0.003, rate_decay=3.0, weight_decay=5e-4)

    def __call__(self, record: Record) -> dict[str, Term]:
        discrepancy = losses.maximum_mean_discrepancy(
            record.source.features, record.target.features, estimator=self.settings.estimator
        )
        return {"discrepancy": Term(discrepancy, self.settings.weight)}
