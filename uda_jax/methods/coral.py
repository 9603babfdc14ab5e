"""Deep CORAL: Sun and Saenko, "Deep CORAL: Correlation Alignment for Deep Domain Adaptation", ECCV Workshops 2016."""

import dataclasses

from uda_jax import losses
from uda_jax.fields import bounded, one_of
from uda_jax.methods.adversarial import LAYERS
from uda_jax.methods.base import Record, Regulariser, Term


@dataclasses.dataclass(frozen=True)
class CoralSettings:
    weight: float = bounded(10.0, at_least=0)
    layer: str = one_of("features", LAYERS)


class Coral(Regulariser):
    Settings = CoralSettings

    def __call__(self, record: Record) -> dict[str, Term]:
        source, target = (getattr(each, self.settings.layer) for each in (record.source, record.target))
        return {"alignment": Term(losses.correlation_alignment(source, target), self.settings.weight)}
