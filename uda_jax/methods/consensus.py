"""Consensus, our own method. It labels the target by a vote on the backbone's features, and trains on those labels.

voting.py and `feature_space/neighbours.py` have the formulas of the vote.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import optax

from uda_jax.feature_space import fitted
from uda_jax.feature_space.arrays import unit
from uda_jax.feature_space.class_names import names_of
from uda_jax.feature_space.features import MOST_LABELS, Features
from uda_jax.feature_space.few_labels import corrected
from uda_jax.feature_space.neighbours import mutual_neighbours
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
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import Encoding

TARGET_WEIGHT = "trust"  # The name of the pseudo-labels' loss weight in the log and in checkpoints.
# That weight is 0 up to a separation of _MIXED, and 1 from _APART on. It starts above a separation of 1 because classes
# that are absent from the target can give a separation of 2 without any domain shift.
_MIXED, _APART = 2.0, 4.0
# A class dominates the target if its share has gone this far from its share of the source towards 1.
_DOMINANT = 0.4


@dataclasses.dataclass(frozen=True)
class ConsensusSettings:
    weight: float = bounded(1.0, at_least=0)
    pretraining: float = bounded(0.15, at_least=0, below=1)
    rounds: int = bounded(10, at_least=1, at_most=10_000)
    neighbours: int = bounded(40, at_least=1, at_most=256)
    balance: float = bounded(0.3, at_least=0, at_most=1)
    gated: bool = True
    class_names: bool = True


class Consensus(Classifier):
    Settings = ConsensusSettings
    recipe = Recipe(steps=3000)
    has_plain_layers = True

    @classmethod
    def stages(cls, settings: ConsensusSettings, recipe: Recipe) -> tuple[Stage, ...]:
        return pretraining_then_rounds(cls, settings, recipe)

    def setup(self) -> None:
        super().setup()
        self.labels = self.variable(STATE, "pseudo_labels", jnp.zeros, self.sizes.num_targets, int)
        self.confidence = self.variable(STATE, "confidence", jnp.zeros, self.sizes.num_targets)
        self.target_weight = self.variable(STATE, TARGET_WEIGHT, jnp.zeros, ())
        if self.uses_names:
            self.variable(STATE, "names_weight", jnp.zeros, ())

    def predict(self, encoding: Encoding, *, train: bool) -> Outputs:
        # While their weight is 0, target images are also left out of batch norm's statistics, so that these layers
        # train exactly as in `source_only`.
        counted = jnp.logical_or(self.target_weight.value > 0, ~jnp.asarray(encoding.is_target))
        features = self.bottleneck(encoding.pooled, train=train, counted=counted)
        # The vote uses the backbone's output, because the bottleneck has been fitted to the source and to the wrong
        # labels of the previous round.
        return Outputs(features, self.head(features), encoding.maps, extras=encoding.pooled)

    def begin_round(self, outputs: DomainOutputs) -> None:
        """Gives each target image the label `argmax_k q_jk` and the confidence `max_k q_jk`. `labelled` gives `q`."""
        kept = dict(self.variables[STATE])

        def relabelled() -> dict[str, jax.Array]:
            guess, state = self.labelled(self._features(outputs))
            state |= {"pseudo_labels": guess.argmax(axis=1), "confidence": guess.max(axis=1)}
            return {name: state[name] for name in kept}

        # A frozen backbone would give the same votes again.
        settled = jnp.any(self.confidence.value > 0) & (not outputs.backbone)
        with jax.default_matmul_precision("highest"):
            for name, value in jax.lax.cond(settled, lambda: kept, relabelled).items():
                self.put_variable(STATE, name, value)

    def _features(self, outputs: DomainOutputs) -> Features:
        """Labelled images of the target's domain correct the vote, so they do not count as the source here."""
        sizes, source, labels = self.sizes, outputs.source.extras, outputs.source_labels
        start = len(labels) - sizes.labelled
        given = slice(start, start + min(sizes.labelled, MOST_LABELS))
        texts = sizes.class_texts.embeddings if sizes.class_texts and self.uses_names else None
        domains = source[:start], labels[:start], outputs.target.extras, source[given], labels[given]
        return Features(*domains, sizes.num_classes, texts, self.class_prior)

    def labelled(self, features: Features) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns the voted probabilities of the target's images, and their new loss weight and `names_weight`.

        With the `separation` of the domains from `mutual_neighbours`:

            target_weight ← clip(log(separation / _MIXED) / log(_APART / _MIXED), target_weight, 1)

        It starts at 0. With `gated=False`, or with labels from the user, it is set to 1. The vote runs without
        those labels, so that they show where it errs.
        """
        settings, classes, known, count = self.settings, features.num_classes, features.known, len(features.labels)
        rows = jnp.concatenate([features.labelled, features.target])
        source, target = voting.common_space(features.source, rows)
        graph = mutual_neighbours(source, target, settings.neighbours)
        shares, balance = jnp.full(classes, 1 / classes), settings.balance
        if features.prior is not None:
            # The logarithm of a dominant share would outvote all evidence for the other classes.
            shares, in_source = jnp.asarray(features.prior), known.mean(axis=0)
            dominated = jnp.any(shares - in_source >= _DOMINANT * (1 - in_source).clip(min=1e-6))
            shares, balance = jnp.where(dominated, jnp.sign(shares), shares), jnp.where(dominated, 0, balance)
        by_names, names_weight = 0.0, jnp.zeros(())
        if features.class_texts is not None:
            by_names, names_weight = names_of(features.source, known, rows, features.class_texts)
        guess = voting.probabilities(source, known, target, graph, shares, balance, names_weight * by_names)
        if count:
            given = jnp.arange(count), jax.nn.one_hot(features.labels, classes)
            guess = corrected([guess], unit(rows), *given, fitted.NUMBERS).probabilities[count:]
        is_gated = settings.gated and not count
        weight = jnp.log(graph.separation / _MIXED) / math.log(_APART / _MIXED) if is_gated else 1.0
        # It never decreases, because successful adaptation itself mixes the domains and lowers the separation.
        return guess, {TARGET_WEIGHT: jnp.clip(weight, self.target_weight.value, 1), "names_weight": names_weight}

    @property
    def uses_names(self) -> bool:
        return self.sizes.class_texts is not None and self.settings.class_names

    def describe_round(self) -> RoundSummary:
        figures = {TARGET_WEIGHT: self.target_weight.value, "confidence": self.confidence.value.mean()}
        names: dict[str, jax.Array] = (
            {"names_weight": self.get_variable(STATE, "names_weight")} if self.uses_names else {}
        )
        return RoundSummary(figures | names, self.labels.value)

    def loss(self, record: Record) -> dict[str, Term]:
        """Adds `weight · target_weight · mean(confidence · cross-entropy)` on the target to the source's loss."""
        index = record.target_index
        each = optax.softmax_cross_entropy_with_integer_labels(record.target.logits, self.labels.value[index])
        on_target = Term(jnp.mean(self.confidence.value[index] * each), self.settings.weight * self.target_weight.value)
        return super().loss(record) | {"pseudo_labels": on_target}
