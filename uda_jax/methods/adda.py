"""ADDA: Tzeng et al., "Adversarial Discriminative Domain Adaptation", CVPR 2017."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.methods.adversarial import Discriminator, held_constant
from uda_jax.methods.base import STATE, Classifier, DomainOutputs, Phase, Record, Stage, Term
from uda_jax.methods.recipe import Optimiser, Recipe, in_backbone
from uda_jax.models.layers import Variables


@dataclasses.dataclass(frozen=True)
class AddaSettings:
    pretraining: float = bounded(0.5, above=0, below=1)  # The fraction of the steps that train on the source alone.
    # The two learning rates of the second stage, which uses Adam and does not decay them.
    discriminator_rate: float = bounded(2e-4, at_least=0)
    encoder_rate: float = bounded(2e-4, at_least=0)


class Adda(Classifier):
    """The network's encoder is adapted to the target. The source's encoder is a frozen copy, kept in the state."""

    Settings = AddaSettings
    # It does not provide "head", because the head is frozen during adaptation.
    provides = frozenset({"features", "logits"})

    @classmethod
    def stages(cls, settings: AddaSettings, recipe: Recipe) -> tuple[Stage, ...]:
        def adam(name: str, selects: Callable[[str], bool], rate: float) -> Optimiser:
            return Optimiser(name, selects, optax.scale_by_adam(b1=0.5), lambda progress: jnp.float32(rate))

        def discriminates(path: str) -> bool:
            return path.split("/")[1] == "discriminator"

        def adapts(path: str) -> bool:
            # Batch norm cancels this bias, so its gradient is only rounding error, which Adam would amplify.
            cancelled = path.endswith("/bottleneck/dense/bias")
            return not (in_backbone(path) or discriminates(path) or path.split("/")[1] == "classifier" or cancelled)

        on_source = recipe.optimisers(lambda path: not discriminates(path))
        players = (
            adam("discriminator", discriminates, settings.discriminator_rate),
            adam("target_backbone", in_backbone, settings.encoder_rate * recipe.backbone_rate),
            adam("target_layers", adapts, settings.encoder_rate),
        )
        return (
            Stage((Phase(cls.loss, on_source, uses_target=False, regularised=False),), share=settings.pretraining),
            Stage(
                (Phase(cls.adversarial_loss, players, uses_source=False),),
                share=1 - settings.pretraining,
                begin_round=cls.begin_round,
            ),
        )

    def setup(self) -> None:
        super().setup()
        self.discriminator = Discriminator(self.sizes.discriminator, "nothing")

    def begin_round(self, outputs: DomainOutputs) -> None:
        self._copy_encoder(outputs.backbone)

    def adversarial_loss(self, record: Record) -> dict[str, Term]:
        """Returns the discriminator's term, `domain`, and the target encoder's term, `confusion`.

        Both networks are updated in the same step, as in the authors' code. The gradient of each term reaches only its
        own network.
        """
        if self.is_initializing():
            self._copy_encoder(record.backbone)
        copy = self.variables[STATE]["source_encoder"]
        pooled = record.encode_source(copy["backbone"]).pooled
        source: Any = self.bottleneck.apply(copy["bottleneck"], pooled, train=False)
        target = record.target.features
        domain = losses.domain_cross_entropy(*self.discriminator.scores(*jax.lax.stop_gradient((source, target))))
        as_source = held_constant(self.discriminator)(target)
        return {"domain": Term(domain), "confusion": Term(jnp.mean(jax.nn.softplus(-as_source)))}

    def _copy_encoder(self, backbone: Variables | None) -> None:
        bottleneck = {name: held["bottleneck"] for name, held in self.variables.items() if "bottleneck" in held}
        copy = jax.tree.map(jnp.copy, {"backbone": backbone, "bottleneck": bottleneck})
        self.put_variable(STATE, "source_encoder", copy)
