"""PFAN: Chen et al., "Progressive Feature Alignment for Unsupervised Domain Adaptation", CVPR 2019."""

import dataclasses
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp

from uda_jax import losses, prototypes
from uda_jax.fields import bounded, one_of
from uda_jax.methods.adversarial import LAYERS, Discriminator, at_layer, outputs_at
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
    decay: float = bounded(0.7, at_least=0, below=1)  # Of the moving average of local prototypes.
    layer: str = one_of("features", LAYERS)
    # Each of these switches restores one part of the paper, as does a floor of 0. docs/methods.md describes them.
    fixed_labels: bool = False
    round_mean: bool = False
    summed_alignment: bool = False
    selected_batches: bool = False
    bare_bottleneck: bool = False
    literal: bool = False  # Whether to follow the paper exactly, as if all the switches were on.


_SWITCHES = "fixed_labels", "round_mean", "summed_alignment", "selected_batches", "bare_bottleneck"


class Pfan(Classifier):
    Settings = PfanSettings
    recipe = Recipe(steps=10_000, batch_size=128, rate_decay=10.0, nesterov=False, weight_decay=5e-4)

    @classmethod
    def stages(cls, settings: PfanSettings, recipe: Recipe) -> tuple[Stage, ...]:
        return pretraining_then_rounds(cls, settings, recipe)

    @property
    def _form(self) -> PfanSettings:
        """The settings, with `literal` spelt out."""
        as_published = dict.fromkeys(_SWITCHES, True) | {"floor": 0.0}
        return dataclasses.replace(self.settings, **as_published) if self.settings.literal else self.settings

    @property
    def _temperature(self) -> float:
        return self._form.temperature

    def setup(self) -> None:
        self.bottleneck = Bottleneck(self.sizes.bottleneck, bare=self._form.bare_bottleneck)
        self.classifier = linear(self.sizes.num_classes)
        self.discriminator = Discriminator(self.sizes.discriminator, "dropout")

    def head(self, features: jax.Array) -> jax.Array:
        return self.classifier(features) / self._temperature  # Eq. 10.

    def begin_round(self, outputs: DomainOutputs) -> None:
        """Selects the easy target images for this round, and recomputes both domains' prototypes (Eq. 1 to 6)."""
        source, target = (
            outputs_at(self._form.layer, each, self._temperature).features for each in (outputs.source, outputs.target)
        )
        before = losses.pfan_state(self.sizes.num_classes, source.shape[-1])._replace(round=outputs.round)
        select = functools.partial(self._select, stream="selection")
        state, labels, selected = losses.pfan_round(before, source, outputs.source_labels, target, select=select)
        self._keep(**state._asdict(), pseudo_labels=labels, selected=selected)

    def describe_round(self) -> RoundSummary:
        state = self.variables[STATE]
        labels = jnp.where(state["selected"], state["pseudo_labels"], -1)
        figures = {
            "threshold": prototypes.threshold(state["round"], growth=self._form.threshold_growth),
            "selected_share": jnp.mean(state["selected"]),
            "classes_covered": jnp.isin(jnp.arange(self.sizes.num_classes), labels).sum(),
        }
        pool = state["selected"] if self._form.selected_batches else None
        return RoundSummary(figures, labels, pool)

    def loss(self, record: Record) -> dict[str, Term]:
        """Returns the terms of Eq. 12. Pseudo-labels are used only for the prototypes, never in a cross-entropy."""
        form, record = self._form, at_layer(record, self._form.layer)
        if self.is_initializing():
            self._initialise_state(width=record.source.features.shape[-1])
        kept = self.variables[STATE]
        of_round = kept["pseudo_labels"][record.target_index], kept["selected"][record.target_index]
        # With fixed labels, the network learns a round's wrong labels by heart, and the next round finds them again.
        select_anew = functools.partial(self._select, stream="dropout")
        _, (state, terms) = losses.pfan_loss(
            losses.PfanState(kept["round"], kept["source"], kept["target"]),
            self.discriminator,
            record.source.logits,
            record.source.features,
            record.source_labels,
            record.target.features,
            record.progress,
            temperature=1.0,  # The head has already divided the logits.
            pretraining=form.pretraining,
            domain_weight=form.domain_weight,
            alignment_weight=form.alignment_weight,
            select=(lambda *arguments, **options: of_round) if form.fixed_labels else select_anew,
            decay=None if form.round_mean else form.decay,
            adaptive=form.adaptive,
            reduction="sum" if form.summed_alignment else "mean",
            domain_mask=of_round[1] if form.selected_batches else None,
        )
        if not self.is_initializing():
            self._keep(source=state.source, target=state.target)
        return terms

    def _select(
        self,
        features: jax.Array,
        source: prototypes.Prototypes,
        number: jax.Array,
        *,
        stream: str,
        mask: jax.Array,
        axis_name: Hashable | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns each row's pseudo-label, and whether it is selected in the round with this number."""
        form = self._form
        labels, selected = prototypes.easy_to_hard(
            *(features, source, number),
            rounds=form.rounds,
            floor=form.floor,
            growth=form.threshold_growth,
            mask=mask,
            axis_name=axis_name,
        )
        if form.selection == "random":  # Selects the same number of images, but at random.
            selected = jax.random.permutation(self.make_rng(stream), selected)
        return labels, selected | (form.selection == "all")

    def _initialise_state(self, width: int) -> None:
        """Creates the state before the first round, with no selected images and no prototypes."""
        state, labels = losses.pfan_state(self.sizes.num_classes, width), jnp.zeros(self.sizes.num_targets, int)
        self._keep(**state._asdict(), pseudo_labels=labels, selected=labels > 0)

    def _keep(self, **values: object) -> None:
        for name, value in values.items():
            self.put_variable(STATE, name, value)
