"""The plain classifier, trained on the source alone. It is the baseline, and the host of a lone regulariser."""

import dataclasses
from typing import Any, ClassVar

import jax
import optax

from uda_jax.methods._interface import Host, Outputs, Phase, Record, Stage, Term
from uda_jax.methods._recipe import Recipe
from uda_jax.models._layers import Bottleneck, Encoding, linear


@dataclasses.dataclass(frozen=True)
class SourceOnlySettings:
    """It has none of its own."""


class SourceOnly(Host):
    Settings: ClassVar[type] = SourceOnlySettings

    @classmethod
    def stages(cls, settings: Any, recipe: Recipe) -> tuple[Stage, ...]:
        # Target images stay out of the batch: through batch norm's statistics they would already adapt the network.
        return (Stage((Phase(cls.loss, recipe.optimisers(), uses_target=False),)),)

    def setup(self) -> None:
        self.bottleneck = Bottleneck(self.sizes.bottleneck)
        self.classifier = linear(self.sizes.num_classes)

    def predict(self, encoding: Encoding, *, train: bool) -> Outputs:
        features = self.bottleneck(encoding.pooled, train=train)
        return Outputs(features, self.head(features), encoding.maps)

    def head(self, features: jax.Array) -> jax.Array:
        return self.classifier(features)

    def loss(self, record: Record) -> dict[str, Term]:
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(record.source.logits, record.source_labels)
        return {"cross_entropy": Term(cross_entropy.mean())}
