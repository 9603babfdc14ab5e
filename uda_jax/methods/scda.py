"""SCDA: Li et al., "Semantic Concentration for Domain Adaptation", ICCV 2021."""

import dataclasses

import jax.numpy as jnp

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.losses.reversal import reverse_gradient
from uda_jax.methods.base import Record, Regulariser, Term


@dataclasses.dataclass(frozen=True)
class ScdaSettings:
    temperature: float = bounded(10.0, above=0)
    threshold: float = bounded(0.8, at_least=0, at_most=1)
    pdd_weight: float = bounded(1.0, at_least=0)  # α₀.
    mi_weight: float = bounded(0.1, at_least=0)  # β.
    intra: bool = True
    inter: bool = True
    # The reversal's scale is tanh(reversal_ramp · progress), which at 20,000 steps is the authors' tanh(step / 2000).
    # 0 gives the paper's plain reversal.
    reversal_ramp: float = bounded(10.0, at_least=0)


class Scda(Regulariser):
    Settings = ScdaSettings
    needs = frozenset({"features", "logits", "head"})

    @classmethod
    def assumes_balance(cls, settings: ScdaSettings) -> bool:
        return settings.mi_weight > 0

    def __call__(self, record: Record) -> dict[str, Term]:
        """Returns the terms of Eq. 4 other than the cross-entropy: `−α · PDD − β · MI`, with `α = α₀ · progress`."""
        settings: ScdaSettings = self.settings
        terms = {}
        if settings.pdd_weight:
            # The head maximises PDD. The gradient is reversed below the head, so the features minimise it.
            scale = jnp.tanh(settings.reversal_ramp * record.progress) if settings.reversal_ramp else 1.0
            # PDD has its own temperature, so that of the classifier is taken out of the logits.
            intra, inter = losses.prediction_distribution_discrepancy(
                record.temperature * record.head(reverse_gradient(record.source.features, scale)),
                record.source_labels,
                record.temperature * record.target_head(reverse_gradient(record.target.features, scale)),
                temperature=settings.temperature,
                threshold=settings.threshold,
            )
            weight = -settings.pdd_weight * record.progress
            if settings.intra:
                terms["pdd_intra"] = Term(intra, weight)
            if settings.inter:
                terms["pdd_inter"] = Term(inter, weight)
        if settings.mi_weight:
            information = losses.mutual_information(record.target.logits, prior=self.class_prior)
            terms["mutual_information"] = Term(information, -settings.mi_weight)
        return terms
