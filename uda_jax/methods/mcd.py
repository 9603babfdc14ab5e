"""MCD: Saito et al., "Maximum Classifier Discrepancy for Unsupervised Domain Adaptation", CVPR 2018."""

import dataclasses

import jax

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.methods.base import Classifier, Outputs, Phase, Record, Stage, Term, cross_entropy
from uda_jax.methods.heads import HiddenHead
from uda_jax.methods.recipe import Recipe, in_encoder
from uda_jax.models.layers import Bottleneck, Encoding


@dataclasses.dataclass(frozen=True)
class McdSettings:
    weight: float = bounded(10.0, at_least=0)
    balance_weight: float = bounded(0.01, at_least=0)
    encoder_steps: int = bounded(4, at_least=1, at_most=16)
    layers: int = bounded(1, at_least=0, at_most=8)  # The number of hidden layers in each head, above the bottleneck.


class Mcd(Classifier):
    Settings = McdSettings
    recipe = Recipe(steps=10_000, learning_rate=0.001, backbone_rate=1.0, rate_decay=0.0, weight_decay=5e-4)

    @classmethod
    def stages(cls, settings: McdSettings, recipe: Recipe) -> tuple[Stage, ...]:
        encoder = dataclasses.replace(recipe, momentum=0.0).optimisers(in_encoder)
        heads = recipe.optimiser_for("heads", lambda path: not in_encoder(path))
        classify = Phase(cls.loss, (*encoder, heads))
        disagree, agree = Phase(cls.disagree, (heads,), regularised=False), Phase(cls.agree, encoder, regularised=False)
        return (Stage((classify, disagree, *[agree] * settings.encoder_steps)),)

    @classmethod
    def assumes_balance(cls, settings: McdSettings) -> bool:
        return settings.balance_weight > 0

    def setup(self) -> None:
        self.bottleneck = Bottleneck(self.sizes.bottleneck)
        widths = (self.sizes.discriminator,) * self.settings.layers
        self.heads = [HiddenHead(widths, self.sizes.num_classes, normalised=True) for _ in range(2)]

    def predict(self, encoding: Encoding, *, train: bool) -> Outputs:
        features = self.bottleneck(encoding.pooled, train=train)
        first, second = (head(features, train=train) for head in self.heads)
        return Outputs(features, (first + second) / 2, encoding.maps, extras=(first, second))

    def head(self, features: jax.Array) -> jax.Array:
        first, second = (head(features, train=False) for head in self.heads)
        return (first + second) / 2

    def loss(self, record: Record) -> dict[str, Term]:
        first, second = (cross_entropy(logits, record.source_labels) for logits in record.source.extras)
        of_first, of_second = (
            losses.class_imbalance(logits, prior=self.class_prior) for logits in record.target.extras
        )
        imbalance = of_first + of_second
        return {"cross_entropy": Term(first + second), "imbalance": Term(imbalance, self.settings.balance_weight)}

    def disagree(self, record: Record) -> dict[str, Term]:
        """Returns the heads' loss, which keeps them correct on the source and makes them disagree on the target."""
        discrepancy = Term(losses.classifier_discrepancy(*record.target.extras), -self.settings.weight)
        return {f"heads_{name}": term for name, term in (self.loss(record) | {"discrepancy": discrepancy}).items()}

    def agree(self, record: Record) -> dict[str, Term]:
        """Returns the encoder's loss, which makes the two heads agree on the target."""
        return {"discrepancy": Term(losses.classifier_discrepancy(*record.target.extras), self.settings.weight)}
