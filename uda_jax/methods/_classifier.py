"""The network and the loss that most hosts start from."""

from typing import Any

import jax
import optax

from uda_jax.methods._interface import Host, Outputs, Phase, Record, Stage, Term
from uda_jax.methods._recipe import Recipe
from uda_jax.models._layers import Bottleneck, Encoding, linear


class Classifier(Host):
    """A host with a bottleneck and a linear head, which sees both domains in one pass.

    Extend `setup` for more layers and `loss` for more terms, and replace `head` for another classifier.
    """

    def setup(self) -> None:
        self.bottleneck = Bottleneck(self.sizes.bottleneck)
        self.classifier = linear(self.sizes.num_classes)

    def predict(self, encoding: Encoding, *, train: bool) -> Outputs:
        features = self.bottleneck(encoding.pooled, train=train)
        return Outputs(features, self.head(features), encoding.maps)

    def head(self, features: jax.Array) -> jax.Array:
        """From features to logits."""
        return self.classifier(features)

    def loss(self, record: Record) -> dict[str, Term]:
        """The terms of a step's loss, by name. Here, the source's cross-entropy."""
        return {"cross_entropy": Term(cross_entropy(record.source.logits, record.source_labels))}


def pretraining_then_rounds(host: Any, settings: Any, recipe: Recipe) -> tuple[Stage, ...]:
    """The source alone for `settings.pretraining` of the steps, and then `settings.rounds` of the host's own loss."""
    on_source = Phase(Classifier.loss, recipe.optimisers(), uses_target=False, regularised=False)
    return (
        Stage((on_source,), share=settings.pretraining),
        Stage(
            (Phase(host.loss, recipe.optimisers()),),
            share=1 - settings.pretraining,
            rounds=settings.rounds,
            begin_round=host.begin_round,
            describe_round=host.describe_round,
        ),
    )


def cross_entropy(logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return each.mean() if mask is None else (each * mask).sum() / mask.sum().clip(min=1)
