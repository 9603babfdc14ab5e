"""CDAN: Long et al., "Conditional Adversarial Domain Adaptation", NeurIPS 2018."""

import dataclasses

import jax

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.losses.objective import ramp
from uda_jax.losses.reversal import reverse_gradient
from uda_jax.methods.adversarial import Discriminator
from uda_jax.methods.base import STATE, Classifier, Outputs, Record, Term

_RANDOM_WIDTH = 1024


@dataclasses.dataclass(frozen=True)
class CdanSettings:
    domain_weight: float = bounded(1.0, at_least=0)
    entropy: bool = True  # Whether to give more weight to certain predictions, as CDAN+E does.
    largest_map: int = bounded(4096, at_least=0)  # If classes × width exceeds this, the randomised map is used.


class Cdan(Classifier):
    Settings = CdanSettings

    def setup(self) -> None:
        super().setup()
        self.discriminator = Discriminator(self.sizes.discriminator, "dropout")

    def loss(self, record: Record) -> dict[str, Term]:
        scale, both = ramp(record.progress), (record.source, record.target)
        scores = self.discriminator.scores(*(reverse_gradient(self._conditioned(each), scale) for each in both))
        source, target = (
            1 + reverse_gradient(losses.certainty(each.logits), scale) if self.settings.entropy else None
            for each in both
        )
        domain = losses.domain_cross_entropy(*scores, source_weights=source, target_weights=target)
        return super().loss(record) | {"domain": Term(domain, self.settings.domain_weight)}

    def _conditioned(self, outputs: Outputs) -> jax.Array:
        """Returns the discriminator's input: the multilinear map of the features and the predictions."""
        probabilities = jax.lax.stop_gradient(jax.nn.softmax(outputs.logits))
        widths = {"feature_projection": outputs.features.shape[1], "class_projection": self.sizes.num_classes}
        if outputs.features.shape[1] * self.sizes.num_classes <= self.settings.largest_map:
            return losses.multilinear_map(outputs.features, probabilities)
        for name, width in widths.items():
            if not self.has_variable(STATE, name):  # Drawn once, and never trained.
                self.put_variable(STATE, name, jax.random.normal(self.make_rng("params"), (width, _RANDOM_WIDTH)))
        of_features, of_classes = (self.variables[STATE][name] for name in widths)
        return losses.multilinear_map(outputs.features, probabilities, projections=(of_features, of_classes))
