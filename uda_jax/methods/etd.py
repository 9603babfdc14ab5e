"""ETD: Li et al., "Enhanced Transport Distance for Unsupervised Domain Adaptation", CVPR 2020."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.losses.kernels import squared_distances
from uda_jax.methods.base import Classifier, Outputs, Phase, Record, Stage, Term
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import Encoding, linear

_LARGEST_EXPONENT = 2.0  # Beyond it the exponential goes on as a straight line, so that it cannot overflow.


@dataclasses.dataclass(frozen=True)
class EtdSettings:
    transport_weight: float = bounded(0.1, at_least=0)
    entropy_weight: float = bounded(0.5, at_least=0)
    smoothing: float = bounded(1.0, above=0)  # ε, the strength of the transport's entropic regulariser.
    pretraining: float = bounded(0.2, at_least=0, below=1)  # The fraction of the steps before adaptation begins.
    potential_steps: int = bounded(1, at_least=1, at_most=16)
    # The attention's learning rate, as a fraction of the main one. If it learns fast, it sets every cost to 0.
    attention_rate: float = bounded(0.01, at_least=0)


class _Potential(nn.Module):
    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        return linear(1, name="output")(nn.leaky_relu(linear(512, name="dense")(features), 0.2))[:, 0]


class Etd(Classifier):
    """Two potentials learn the dual form of the transport distance between the domains, and the network lowers it."""

    Settings = EtdSettings
    recipe = Recipe(weight_decay=0.01)

    @classmethod
    def stages(cls, settings: EtdSettings, recipe: Recipe) -> tuple[Stage, ...]:
        potentials = recipe.optimiser_for("potentials", lambda path: path.startswith("etd/potentials"))
        attention = recipe.optimiser_for(
            "attention", lambda path: path.startswith("etd/attention"), settings.attention_rate
        )
        network = recipe.optimisers(lambda path: not (potentials.selects(path) or attention.selects(path)))
        measure = (Phase(cls.potentials_loss, (potentials,), regularised=False),) * settings.potential_steps
        return (
            Stage((*measure, Phase(Classifier.loss, network, regularised=False)), share=settings.pretraining),
            Stage((*measure, Phase(cls.loss, (*network, attention))), share=1 - settings.pretraining),
        )

    def setup(self) -> None:
        super().setup()
        self.potentials = [_Potential() for _ in range(2)]
        self.attention = [linear(self.sizes.num_classes) for _ in range(2)]

    def predict(self, encoding: Encoding, *, train: bool) -> Outputs:
        """Batch norm takes each domain's own statistics, because the authors run the domains in separate passes.

        With shared statistics, the entropy term can move the whole target onto a few classes.
        """
        if not train:
            return super().predict(encoding, train=train)
        is_target = jnp.asarray(encoding.is_target)
        as_source = self.bottleneck(encoding.pooled, train=train, counted=~is_target)
        as_target = self.bottleneck(encoding.pooled, train=train, counted=is_target)
        features = jnp.where(is_target[:, None], as_target, as_source)
        return Outputs(features, self.head(features), encoding.maps)

    def potentials_loss(self, record: Record) -> dict[str, Term]:
        return {"potentials": Term(self._distance(record), -1.0)}

    def loss(self, record: Record) -> dict[str, Term]:
        return super().loss(record) | {
            "transport": Term(self._distance(record), self.settings.transport_weight),
            "entropy": Term(losses.entropy(record.target.logits), self.settings.entropy_weight),
        }

    def _distance(self, record: Record) -> jax.Array:
        """Returns `mean u + mean v − ε · mean exp((u + v − cost) / ε)`, where the last mean is over all pairs."""
        source, target, smoothing = record.source, record.target, self.settings.smoothing
        u, v = self.potentials[0](source.features), self.potentials[1](target.features)
        attention = nn.sigmoid(self.attention[0](source.logits) @ self.attention[1](target.logits).T)
        rows = jax.lax.stop_gradient(jnp.concatenate([source.features, target.features]))
        lengths = jnp.sqrt(squared_distances(rows, jnp.ones(len(rows), bool))[: len(u), len(u) :])
        exponents = (u[:, None] + v[None] - attention * lengths) / smoothing
        capped = jnp.minimum(exponents, _LARGEST_EXPONENT)
        return u.mean() + v.mean() - smoothing * jnp.mean(jnp.exp(capped) * (1 + exponents - capped))
