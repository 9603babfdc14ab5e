"""SymNets: Zhang et al., "Domain-Symmetric Networks for Adversarial Domain Adaptation", CVPR 2019."""

import dataclasses

import jax

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.losses.objective import ramp
from uda_jax.methods.adversarial import held_constant
from uda_jax.methods.base import Classifier, Record, Term
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import Bottleneck, linear


@dataclasses.dataclass(frozen=True)
class SymnetsSettings:
    # Both weights rise from 0 to these values during training.
    confusion_weight: float = bounded(1.0, at_least=0)
    entropy_weight: float = bounded(1.0, at_least=0)


class Symnets(Classifier):
    Settings = SymnetsSettings
    recipe = Recipe(rate_decay=10.0, nesterov=False, weight_decay=1e-4)

    def setup(self) -> None:
        self.bottleneck = Bottleneck(self.sizes.bottleneck)
        self.both_heads = linear(2 * self.sizes.num_classes)  # The source head's logits, then the target head's.

    def head(self, features: jax.Array) -> jax.Array:
        return self.both_heads(features)[:, self.sizes.num_classes :]

    def loss(self, record: Record) -> dict[str, Term]:
        """Returns five terms. The first two train only the heads, and the other three train only the features."""
        features = record.source.features, record.target.features
        labels, weight = record.source_labels, ramp(record.progress)
        source, target = map(self.both_heads, jax.lax.stop_gradient(features))
        task, domain = losses.symmetric_classification(source, labels, target)
        source, target = map(held_constant(self.both_heads), features)
        category, confusion, entropy = losses.symmetric_confusion(source, labels, target)
        return {
            "cross_entropy": Term(task),
            "domain": Term(domain),
            "category_confusion": Term(category),
            "domain_confusion": Term(confusion, self.settings.confusion_weight * weight),
            "entropy": Term(entropy, self.settings.entropy_weight * weight),
        }
