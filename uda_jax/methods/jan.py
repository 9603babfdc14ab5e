"""JAN: Long et al., "Deep Transfer Learning with Joint Adaptation Networks", ICML 2017."""

import dataclasses

from uda_jax import losses
from uda_jax.fields import bounded, one_of
from uda_jax.losses.objective import ramp
from uda_jax.methods.base import Record, Regulariser, Term
from uda_jax.methods.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class JanSettings:
    weight: float = bounded(1.0, at_least=0)
    estimator: str = one_of("quadratic", ("quadratic", "linear"))
    ramp: bool = False


class Jan(Regulariser):
    Settings = JanSettings
    recipe = Recipe(steps=10_000, learning_rate=0.003, rate_decay=3.0, weight_decay=5e-4)

    def __call__(self, record: Record) -> dict[str, Term]:
        source, target, settings = record.source, record.target, self.settings
        discrepancy = losses.joint_maximum_mean_discrepancy(
            source.features, source.logits, target.features, target.logits, estimator=settings.estimator
        )
        return {"discrepancy": Term(discrepancy, settings.weight * (ramp(record.progress) if settings.ramp else 1))}
