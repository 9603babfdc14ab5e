"""The network and the loss that most hosts start from."""

import jax
import optax

from uda_jax.methods._interface import Host, Outputs, Record, Term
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


def cross_entropy(logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return each.mean() if mask is None else (each * mask).sum() / mask.sum().clip(min=1)
