"""DDC: Tzeng et al., "Deep Domain Confusion: Maximizing for Domain Invariance", arXiv 1412.3474."""

import dataclasses

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.methods.base import Record, Regulariser, Term


@dataclasses.dataclass(frozen=True)
class DdcSettings:
    weight: float = bounded(0.25, at_least=0)


class Ddc(Regulariser):
    Settings = DdcSettings

    def __call__(self, record: Record) -> dict[str, Term]:
        discrepancy = losses.mean_discrepancy(record.source.features, record.target.features)
        return {"discrepancy": Term(discrepancy, self.settings.weight)}
