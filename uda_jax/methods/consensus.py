"""Consensus, our own method. It labels the target by a vote on the backbone's features, and trains on those labels.

voting.py and neighbours.py have the formulas of the vote.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from uda_jax.fields import bounded
from uda_jax.losses.rows import directions
from uda_jax.methods import few_labels, voting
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

# The weight of the pseudo-labels, `trust`, is 0 up to a separation of _MIXED, and 1 from _APART on. It starts above a
# separation of 1 because classes that are absent from the target can give a separation of 2 without any domain shift.
_MIXED, _APART = 2.0, 4.0
# The weight of the class names rises from 0 to 1 between these two levels of their skill on the source.
_USELESS, _USEFUL = 0.5, 0.8
# A class dominates the target if its share has gone this far from its share of the source towards 1.
DOMINANT = 0.4
_MOST_LABELS = 2048  # Only so many of the user's labels correct the vote. All of them train.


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
        self.trust = self.variable(STATE, "trust", jnp.zeros, ())
        if self.uses_names:  # Stored runs without a text tower have no such variable.
            self.variable(STATE, "names_weight", jnp.zeros, ())

    def predict(self, encoding: Encoding, *, train: bool) -> Outputs:
        # While trust is 0, target images are also left out of batch norm's statistics, so that these layers train
        # exactly as in `source_only`.
        counted = jnp.logical_or(self.trust.value > 0, ~jnp.asarray(encoding.is_target))
        features = self.bottleneck(encoding.pooled, train=train, counted=counted)
        # The vote uses the backbone's output, because the bottleneck has been fitted to the source and to the wrong
        # labels of the previous round.
        return Outputs(features, self.head(features), encoding.maps, extras=encoding.pooled)

    def begin_round(self, outputs: DomainOutputs) -> None:
        """Gives each target image the label `argmax_k q_jk` and the confidence `max_k q_jk`. `labelled` gives `q`."""
        kept = dict(self.variables[STATE])

        def relabelled() -> dict[str, Any]:
            guess, state = (self._corrected if self.sizes.labelled else self.labelled)(outputs)
            state |= {"pseudo_labels": guess.argmax(axis=1), "confidence": guess.max(axis=1)}
            return {name: state[name] for name in kept}

        # A frozen backbone would give the same votes again.
        settled = jnp.any(self.confidence.value > 0) & (not outputs.backbone)
        with jax.default_matmul_precision("highest"):
            for name, value in jax.lax.cond(settled, lambda: kept, relabelled).items():
                self.put_variable(STATE, name, value)

    def labelled(self, outputs: DomainOutputs) -> tuple[jax.Array, dict[str, Any]]:
        """Returns the probabilities from which the target is labelled, and the method's new state."""
        return self.voted(outputs, self.settings.balance)

    def _corrected(self, outputs: DomainOutputs) -> tuple[jax.Array, dict[str, Any]]:
        """`labelled`, corrected by the user's labels. It runs without them first, so that they show where it errs."""
        start, count = len(outputs.source_labels) - self.sizes.labelled_rows, min(self.sizes.labelled, _MOST_LABELS)
        given = slice(start, start + count)
        target = jax.tree.map(lambda own, rows: jnp.concatenate([own[given], rows]), outputs.source, outputs.target)
        source, source_labels = jax.tree.map(lambda rows: rows[:start], (outputs.source, outputs.source_labels))
        guess, state = self.labelled(outputs._replace(source=source, source_labels=source_labels, target=target))
        guess = few_labels.corrected(guess, target.extras, outputs.source_labels[given])
        return guess[count:], state | {"trust": jnp.ones(())}

    def voted(self, outputs: DomainOutputs, balance: ArrayLike) -> tuple[jax.Array, dict[str, Any]]:
        """Returns the voted probabilities of the target's images, and the new `trust` and `names_weight`.

        With the `separation` of the domains from `mutual_neighbours`:

            trust ← clip(log(separation / _MIXED) / log(_APART / _MIXED), the previous trust, 1)

        Trust starts at 0. With `gated=False`, it is set to 1.
        """
        settings, classes, prior = self.settings, self.sizes.num_classes, self.class_prior
        source, target = voting.common_space(outputs.source.extras, outputs.target.extras)
        graph = mutual_neighbours(source, target, settings.neighbours)
        known = jax.nn.one_hot(outputs.source_labels, classes)
        shares = jnp.full(classes, 1 / classes) if prior is None else jnp.asarray(prior)
        if prior is not None:
            # The logarithm of a dominant share would outvote all evidence for the other classes.
            dominated = jnp.any(leads(shares, known.mean(axis=0)) >= DOMINANT)
            shares, balance = jnp.where(dominated, jnp.sign(shares), shares), jnp.where(dominated, 0, balance)
        names_weight = jnp.zeros(())
        if self.uses_names:
            names_weight = weight_of_names(directions(outputs.source.extras) @ self._texts.T, known)
        by_names = names_weight * self.names_vote(outputs.target.extras)
        guess = voting.probabilities(source, known, target, graph, shares, balance, by_names)
        trust = jnp.log(graph.separation / _MIXED) / math.log(_APART / _MIXED) if settings.gated else 1.0
        # Trust never decreases, because successful adaptation itself mixes the domains and lowers the separation.
        return guess, {"trust": jnp.clip(trust, self.trust.value, 1), "names_weight": names_weight}

    @property
    def uses_names(self) -> bool:
        return self.sizes.class_texts is not None and self.settings.class_names

    def names_vote(self, features: jax.Array) -> Any:
        """The zero-shot logits of one domain, less half of each class's mean logit. Without class names, it is 0."""
        return _less_half_the_mean(directions(features) @ self._texts.T) if self.uses_names else 0.0

    @property
    def _texts(self) -> np.ndarray:
        assert self.sizes.class_texts
        return self.sizes.class_texts.embeddings

    def describe_round(self) -> RoundSummary:
        figures = {"trust": self.trust.value, "confidence": self.confidence.value.mean()}
        names: dict[str, jax.Array] = (
            {"names_weight": self.get_variable(STATE, "names_weight")} if self.uses_names else {}
        )
        return RoundSummary(figures | names, self.labels.value)

    def loss(self, record: Record) -> dict[str, Term]:
        """Adds the target's term, `weight · trust · mean(confidence · cross-entropy)`, to the source's loss."""
        index = record.target_index
        each = optax.softmax_cross_entropy_with_integer_labels(record.target.logits, self.labels.value[index])
        on_target = Term(jnp.mean(self.confidence.value[index] * each), self.settings.weight * self.trust.value)
        return super().loss(record) | {"pseudo_labels": on_target}


def leads(shares: jax.Array, in_source: jax.Array) -> jax.Array:
    """How far each class's share of the target has gone from its share of the source towards 1."""
    return (shares - in_source) / (1 - in_source).clip(min=1e-6)


def weight_of_names(logits: Any, known: Any) -> jax.Array:
    """The weight of the class names, from 0 to 1, given their `logits` for the source and its one-hot labels."""
    return jnp.clip((voting.skill(_less_half_the_mean(logits), known) - _USELESS) / (_USEFUL - _USELESS), 0, 1)


def _less_half_the_mean(logits: Any) -> Any:
    """A whole domain can lean towards one text. Removing all of the mean would also remove a class that is frequent."""
    return logits - logits.mean(axis=0, keepdims=True) / 2
