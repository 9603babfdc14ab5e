"""Consensus, our own method: the network learns the labels that three votes on the backbone's features agree on."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import optax

from uda_jax.fields import bounded
from uda_jax.methods import voting
from uda_jax.methods.base import (
    STATE,
    Classifier,
    DomainOutputs,
    Outputs,
    Record,
    RoundSummary,
    Stage,
    Term,
    pretraining_then_rounds,
)
from uda_jax.methods.neighbours import mutual_neighbours
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import Encoding

# The separations at which the target's labels begin to count, and count fully. Absent classes alone can give the first.
_MIXED, _APART = 2.0, 4.0


@dataclasses.dataclass(frozen=True)
class ConsensusSettings:
    weight: float = bounded(1.0, at_least=0)
    pretraining: float = bounded(0.15, at_least=0, below=1)
    rounds: int = bounded(10, at_least=1, at_most=10_000)
    neighbours: int = bounded(40, at_least=1, at_most=256)
    balance: float = bounded(0.3, at_least=0, at_most=1)
    gated: bool = True


class Consensus(Classifier):
    Settings = ConsensusSettings
    recipe = Recipe(steps=3000)

    @classmethod
    def stages(cls, settings: ConsensusSettings, recipe: Recipe) -> tuple[Stage, ...]:
        return pretraining_then_rounds(cls, settings, recipe)

    def setup(self) -> None:
        super().setup()
        self.labels = self.variable(STATE, "pseudo_labels", jnp.zeros, self.sizes.num_targets, int)
        self.confidence = self.variable(STATE, "confidence", jnp.zeros, self.sizes.num_targets)
        self.trust = self.variable(STATE, "trust", jnp.zeros, ())

    def predict(self, encoding: Encoding, *, train: bool) -> Outputs:
        # Without trust the target stays out of batch norm too, so these layers train as `source_only`'s do.
        counted = jnp.logical_or(self.trust.value > 0, ~jnp.asarray(encoding.is_target))
        features = self.bottleneck(encoding.pooled, train=train, counted=counted)
        # The votes are taken below the bottleneck, which has learnt the source and the last round's mistakes.
        return Outputs(features, self.head(features), encoding.maps, extras=encoding.pooled)

    def begin_round(self, outputs: DomainOutputs) -> None:
        kept = self.labels.value, self.confidence.value, self.trust.value
        settings, classes, prior = self.settings, self.sizes.num_classes, self.class_prior

        def voted() -> tuple[jax.Array, ...]:
            source, target = voting.common_space(outputs.source.extras, outputs.target.extras)
            graph = mutual_neighbours(source, target, settings.neighbours)
            known = jax.nn.one_hot(outputs.source_labels, classes)
            shares = jnp.full(classes, 1 / classes) if prior is None else jnp.asarray(prior)
            guess = voting.probabilities(source, known, target, graph, shares, settings.balance)
            trust = jnp.log(graph.separation / _MIXED) / math.log(_APART / _MIXED) if settings.gated else 1.0
            # It never falls, since a backbone that adapts mixes the domains.
            return guess.argmax(axis=1), guess.max(axis=1), jnp.clip(trust, self.trust.value, 1)

        # A frozen backbone would give the same votes again.
        settled = jnp.any(self.confidence.value > 0) & (not outputs.backbone)
        with jax.default_matmul_precision("highest"):
            self.labels.value, self.confidence.value, self.trust.value = jax.lax.cond(settled, lambda: kept, voted)

    def describe_round(self) -> RoundSummary:
        return RoundSummary({"trust": self.trust.value, "confidence": self.confidence.value.mean()}, self.labels.value)

    def loss(self, record: Record) -> dict[str, Term]:
        index = record.target_index
        each = optax.softmax_cross_entropy_with_integer_labels(record.target.logits, self.labels.value[index])
        on_target = Term(jnp.mean(self.confidence.value[index] * each), self.settings.weight * self.trust.value)
        return super().loss(record) | {"pseudo_labels": on_target}
