"""The plain classifier, trained on the source alone.

It is the baseline. Regularisers also run on it when `method` names no other classifier.
"""

from uda_jax.methods.base import Classifier, NoSettings, Phase, Stage
from uda_jax.methods.recipe import Recipe


class SourceOnly(Classifier):
    has_plain_layers = True

    @classmethod
    def stages(cls, settings: NoSettings, recipe: Recipe) -> tuple[Stage, ...]:
        # Target images stay out of the batch: through batch norm's statistics they would already adapt the network.
        return (Stage((Phase(cls.loss, recipe.optimisers(), uses_target=False),)),)
