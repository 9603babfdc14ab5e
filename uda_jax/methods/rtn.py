"""RTN: Long et al., "Unsupervised Domain Adaptation with Residual Transfer Networks", NeurIPS 2016."""

import dataclasses

import flax.linen as nn

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.losses.objective import ramp
from uda_jax.methods.base import Classifier, Record, Term, cross_entropy


@dataclasses.dataclass(frozen=True)
class RtnSettings:
    discrepancy_weight: float = bounded(1.0, at_least=0)
    entropy_weight: float = bounded(0.1, at_least=0)


class Rtn(Classifier):
    Settings = RtnSettings

    def setup(self) -> None:
        super().setup()
        self.residual_in, self.residual_out = (
            nn.Dense(self.sizes.num_classes, kernel_init=nn.initializers.normal(0.01)) for _ in range(2)
        )

    def loss(self, record: Record) -> dict[str, Term]:
        """Returns RTN's terms. The head classifies the target, and the source's logits add a residual to its output."""
        source, target, settings = record.source, record.target, self.settings
        source_logits = source.logits + self.residual_out(nn.relu(self.residual_in(source.logits)))
        fused = (losses.multilinear_map(each.features, each.logits) for each in (source, target))
        return {
            "cross_entropy": Term(cross_entropy(source_logits, record.source_labels)),
            "discrepancy": Term(losses.maximum_mean_discrepancy(*fused), settings.discrepancy_weight),
            "entropy": Term(losses.entropy(target.logits), settings.entropy_weight * ramp(record.progress)),
        }
