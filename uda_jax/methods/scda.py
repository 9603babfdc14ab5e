"""SCDA: Li et al., "Semantic Concentration for Domain Adaptation", ICCV 2021."""

import dataclasses

from uda_jax import losses
from uda_jax.fields import bounded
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
        _, terms = losses.scda_loss(
            # PDD has its own temperature, so that of the classifier is taken out of the heads.
            lambda features: record.temperature * record.head(features),
            record.source.features,
            record.source_labels,
            record.target.features,
            record.progress,
            target_head=lambda features: record.temperature * record.target_head(features),
            logits=(record.source.logits, record.target.logits),
            temperature=settings.temperature,
            threshold=settings.threshold,
            pdd_weight=settings.pdd_weight,
            mi_weight=settings.mi_weight,
            reversal_ramp=settings.reversal_ramp,
            prior=self.class_prior,
        )
        # The classifier adds the cross-entropy.
        wanted = {"pdd_intra": settings.intra, "pdd_inter": settings.inter, "mutual_information": True}
        return {name: term for name, term in terms.items() if wanted.get(name)}
