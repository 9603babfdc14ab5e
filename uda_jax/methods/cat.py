"""CAT: Deng et al., "Cluster Alignment with a Teacher for Unsupervised Domain Adaptation", ICCV 2019."""

import dataclasses

import jax
import jax.numpy as jnp

from uda_jax import losses, prototypes
from uda_jax.fields import bounded
from uda_jax.losses.objective import ramp
from uda_jax.losses.reversal import reverse_gradient
from uda_jax.methods.adversarial import Discriminator
from uda_jax.methods.base import STATE, Classifier, Record, Term
from uda_jax.methods.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class CatSettings:
    weight: float = bounded(1.0, at_least=0)
    margin: float = bounded(30.0, at_least=0)
    # Equals the authors' 0.1, since they sum over the two domains and we average.
    domain_weight: float = bounded(0.2, at_least=0)
    threshold: float = bounded(0.9, at_least=0, at_most=1)
    decay: float = bounded(0.6, at_least=0, below=1)  # The decay of the teacher's running average.


class Cat(Classifier):
    """The variant with a domain discriminator, rRevGrad+CAT. All of its terms are computed from the logits."""

    Settings = CatSettings
    recipe = Recipe(nesterov=False)

    def setup(self) -> None:
        super().setup()
        self.discriminator = Discriminator(self.sizes.discriminator, "nothing")
        self.memory = self.variable(STATE, "teacher", jnp.zeros, (self.sizes.num_targets, self.sizes.num_classes))

    def loss(self, record: Record) -> dict[str, Term]:
        settings, source, target = self.settings, record.source.logits, record.target.logits
        teacher = self._teacher(record)
        labelled = (source, record.source_labels), (target, teacher.argmax(axis=-1))
        of_source, of_target = (
            losses.discriminative_clustering(*each, margin=settings.margin, num_classes=self.sizes.num_classes)
            for each in labelled
        )
        first, second = (prototypes.initialise(*each, self.sizes.num_classes) for each in labelled)
        shared = first.present & second.present
        alignment = losses.prototype_alignment(first.centres, second.centres, mask=shared, reduction="mean")
        scores = self.discriminator.scores(*reverse_gradient((source, target), ramp(record.progress)))
        domain = losses.domain_cross_entropy(*scores, target_mask=teacher.max(axis=-1) > settings.threshold)
        # The authors keep the weight at 0 for the first 5000 of 40,000 steps, and raise it over the next 10,000.
        rise = 4 * record.progress - 0.5
        weight = settings.weight * (rise >= 0) * jnp.exp(-10 * (1 - jnp.minimum(rise, 1)))
        return super().loss(record) | {
            "clustering": Term(of_source + of_target, weight),
            "alignment": Term(alignment, weight),
            "domain": Term(domain, settings.domain_weight),
        }

    def _teacher(self, record: Record) -> jax.Array:
        """Updates and returns the running average of each target image's predictions, including this step's."""
        index, decay = record.target_index, self.settings.decay
        # If an image is in the batch twice, both rows use its first prediction, so that they write the same value.
        first = jnp.argmax(index[:, None] == index[None], axis=1)
        latest = jax.nn.softmax(jax.lax.stop_gradient(record.target.logits))[first]
        sums = decay * self.memory.value[index] + (1 - decay) * latest
        if not self.is_initializing():
            self.memory.value = self.memory.value.at[index].set(sums)
        return sums / sums.sum(axis=-1, keepdims=True)
