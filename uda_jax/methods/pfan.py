"""PFAN: Chen et al., "Progressive Feature Alignment for Unsupervised Domain Adaptation", CVPR 2019."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from uda_jax import losses, prototypes
from uda_jax.fields import bounded, one_of
from uda_jax.methods.adversarial import Discriminator, ramp
from uda_jax.methods.base import (
    STATE,
    Classifier,
    DomainOutputs,
    Record,
    RoundSummary,
    Stage,
    Term,
    pretraining_then_rounds,
)
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import Bottleneck, linear


@dataclasses.dataclass(frozen=True)
class PfanSettings:
    pretraining: float = bounded(0.15, at_least=0, below=1)  # The fraction of the steps that train on the source alone.
    rounds: int = bounded(20, at_least=1, at_most=10_000)
    temperature: float = bounded(1.8, above=0)  # T.
    threshold_growth: float = bounded(0.8, at_least=0)  # μ.
    # The minimum fraction of each pseudo-label's images that the last round selects.
    floor: float = bounded(0.8, at_least=0, at_most=1)
    domain_weight: float = bounded(1.0, at_least=0)  # The final value of λ.
    alignment_weight: float = bounded(1.0, at_least=0)  # The final value of γ.
    selection: str = one_of("easy_to_hard", ("easy_to_hard", "random", "all"))
    adaptive: bool = True  # Whether prototypes accumulate over a round. If not, they come from the current batch alone.
    literal: bool = False  # Whether to follow the paper exactly. docs/methods.md lists the differences.


class Pfan(Classifier):
    Settings = PfanSettings
    recipe = Recipe(steps=10_000, batch_size=128, rate_decay=10.0, nesterov=False, weight_decay=5e-4)

    @classmethod
    def stages(cls, settings: PfanSettings, recipe: Recipe) -> tuple[Stage, ...]:
        return pretraining_then_rounds(cls, settings, recipe)

    def setup(self) -> None:
        self.bottleneck = Bottleneck(self.sizes.bottleneck, bare=self.settings.literal)
        self.classifier = linear(self.sizes.num_classes)
        self.discriminator = Discriminator(self.sizes.discriminator, "dropout")

    def head(self, features: jax.Array) -> jax.Array:
        return self.classifier(features) / self.settings.temperature  # Eq. 10.

    def begin_round(self, outputs: DomainOutputs) -> None:
        """Selects the easy target images for this round, and recomputes both domains' prototypes (Eq. 1 to 6)."""
        settings, number, num_classes = self.settings, outputs.round + 1, self.sizes.num_classes
        source = prototypes.initialise(outputs.source.features, outputs.source_labels, num_classes)
        threshold = prototypes.threshold(number, growth=settings.threshold_growth)
        floor = 0.0 if settings.literal else settings.floor * number / settings.rounds
        labels, _, selected = prototypes.select(outputs.target.features, source, threshold, floor=floor)
        if settings.selection == "random":  # Selects the same number of images, but at random.
            selected = jax.random.permutation(self.make_rng("selection"), selected)
        selected |= settings.selection == "all"
        target = prototypes.initialise(outputs.target.features, labels, num_classes, mask=selected)
        self._keep(round=number, pseudo_labels=labels, selected=selected, source=source, target=target)

    def describe_round(self) -> RoundSummary:
        state = self.variables[STATE]
        figures = {
            "threshold": prototypes.threshold(state["round"], growth=self.settings.threshold_growth),
            "selected_share": jnp.mean(state["selected"]),
            "classes_covered": jnp.sum(state["target"].present),
        }
        pool = state["selected"] if self.settings.literal else None
        return RoundSummary(figures, jnp.where(state["selected"], state["pseudo_labels"], -1), pool)

    def loss(self, record: Record) -> dict[str, Term]:
        """Returns the terms of Eq. 12. Pseudo-labels are used only for the prototypes, never in a cross-entropy."""
        settings: PfanSettings = self.settings
        if self.is_initializing():
            self._initialise_state(width=record.source.features.shape[-1])
        selected = self.variables[STATE]["selected"][record.target_index]
        pseudo_labels = self.variables[STATE]["pseudo_labels"][record.target_index]
        source = self._update_prototypes("source", record.source.features, record.source_labels, None)
        target = self._update_prototypes("target", record.target.features, pseudo_labels, selected)
        # Eq. 9 is a sum, which grows with classes × width and can become much larger than the cross-entropy. So by
        # default we use a scaled mean.
        alignment = (1 if settings.literal else 100) * losses.prototype_alignment(
            source.centres,
            target.centres,
            mask=source.present & target.present,
            reduction="sum" if settings.literal else "mean",
        )
        weight = ramp(jnp.maximum(record.progress - settings.pretraining, 0) / (1 - settings.pretraining))
        # Eq. 11 adds the two domains' means, and in Eq. 12 the ramp also scales the discriminator's own gradient.
        if settings.literal:
            domain = Term(2 * self.discriminator.loss(record, 1.0, selected), settings.domain_weight * weight)
        else:
            domain = Term(self.discriminator.loss(record, weight), settings.domain_weight)
        return super().loss(record) | {
            "domain": domain,
            "alignment": Term(alignment, settings.alignment_weight * weight),
        }

    def _update_prototypes(
        self, domain: str, features: jax.Array, labels: jax.Array, mask: jax.Array | None
    ) -> prototypes.Prototypes:
        if not self.settings.adaptive:
            return prototypes.initialise(features, labels, self.sizes.num_classes, mask=mask)
        updated = prototypes.update(self.get_variable(STATE, domain), features, labels, mask=mask)
        if not self.is_initializing():
            self._keep(**{domain: updated})
        return updated

    def _initialise_state(self, width: int) -> None:
        """Creates the state before the first round, with no selected images and no prototypes."""
        empty = prototypes.initialise(jnp.zeros((0, width)), jnp.zeros(0, int), self.sizes.num_classes)
        labels = jnp.zeros(self.sizes.num_targets, int)
        self._keep(round=jnp.int32(0), pseudo_labels=labels, selected=labels > 0, source=empty, target=empty)

    def _keep(self, **values: Any) -> None:
        for name, value in values.items():
            self.put_variable(STATE, name, value)
