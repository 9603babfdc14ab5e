"""BSP: Chen et al., "Transferability vs. Discriminability: Batch Spectral Penalization", ICML 2019."""

import dataclasses

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.methods.base import Record, Regulariser, Term


@dataclasses.dataclass(frozen=True)
class BspSettings:
    weight: float = bounded(2e-4, at_least=0)


class Bsp(Regulariser):
    Settings = BspSettings

    def __call__(self, record: Record) -> dict[str, Term]:
        penalty = losses.batch_spectral_penalty(record.source.features, record.target.features)
        return {"penalty": Term(penalty, self.settings.weight)}
