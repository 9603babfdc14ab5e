"""DCAN: Li et al., "Domain Conditioned Adaptation Network", AAAI 2020."""

import dataclasses
import functools
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from uda_jax import losses
from uda_jax.fields import bounded
from uda_jax.methods.adversarial import held_constant
from uda_jax.methods.base import Classifier, Outputs, Phase, Record, Stage, Term
from uda_jax.methods.recipe import Recipe
from uda_jax.models.layers import Attention, Backbone, Encoding, MapsToMaps

_ONE_KERNEL: dict[str, Any] = {"scales": (0.5,), "bandwidth": 1.68}  # The kernel for probabilities and logits.


@dataclasses.dataclass(frozen=True)
class DcanSettings:
    alignment_weight: float = bounded(1.5, at_least=0)  # α.
    entropy_weight: float = bounded(0.1, at_least=0)  # β.
    # A source image joins each random subset with the probability subset / classes.
    subset: float = bounded(0.8, at_least=0)
    # The correction blocks' learning rate, as a fraction of the main one.
    correction_rate: float = bounded(0.001, at_least=0)
    # Whether the `distortion` term trains only the correction blocks. If it also trains the rest of the network, it
    # pulls the classes together.
    detach: bool = True
    freeze_norm: bool = False  # Whether to freeze the backbone's batch norm, as the authors do.


class _Gates(nn.Module):
    """Channel attention with a first layer for each domain. The gates start at 1, so at first they change nothing."""

    @nn.compact
    def __call__(self, is_target: jax.Array, block: str, channels: int) -> MapsToMaps:
        def same_for_both(key: jax.Array) -> jax.Array:
            return jnp.stack([nn.initializers.lecun_normal()(key, (channels, width))] * 2)

        width = max(channels // 16, 4)
        reduce = self.param(f"{block}.reduce", same_for_both)
        reduce_bias = self.param(f"{block}.reduce_bias", nn.initializers.zeros, (2, 1, width))
        expand = self.param(f"{block}.expand", nn.initializers.zeros, (width, channels))
        expand_bias = self.param(f"{block}.expand_bias", nn.initializers.zeros, (1, channels))

        def gate(maps: jax.Array) -> jax.Array:
            means = jnp.mean(maps, axis=(1, 2), dtype=jnp.float32)
            as_source, as_target = nn.relu(jnp.einsum("bc,dcw->dbw", means, reduce) + reduce_bias)
            weights = 2 * nn.sigmoid(jnp.where(is_target[:, None], as_target, as_source) @ expand + expand_bias)
            return maps * weights[:, None, None].astype(maps.dtype)

        return gate


class _Correction(nn.Module):
    width: int

    @nn.compact
    def __call__(self, rows: jax.Array) -> jax.Array:
        dense = functools.partial(
            nn.Dense, kernel_init=nn.initializers.normal(0.005), bias_init=nn.initializers.constant(0.1)
        )
        return rows + dense(rows.shape[-1], name="dense2")(nn.relu(dense(self.width, name="dense1")(rows)))


class Dcan(Classifier):
    Settings = DcanSettings
    needs = frozenset({"maps"})
    recipe = Recipe(learning_rate=0.001, rate_decay=1.0)

    @classmethod
    def stages(cls, settings: DcanSettings, recipe: Recipe) -> tuple[Stage, ...]:
        def corrects(path: str) -> bool:
            return path.split("/")[1] in ("correct_features", "correct_logits")

        def is_frozen(path: str) -> bool:
            return settings.freeze_norm and bool(re.match(r"backbone/(.*/)?(bn\d|downsample\.1)/", path))

        others = recipe.optimisers(lambda path: not (corrects(path) or is_frozen(path)))
        return (
            Stage(
                (Phase(cls.loss, (*others, recipe.optimiser_for("corrections", corrects, settings.correction_rate))),)
            ),
        )

    def setup(self) -> None:
        super().setup()
        self.gates = _Gates()
        self.correct_features, self.correct_logits = _Correction(128), _Correction(self.sizes.num_classes)

    def encode(self, backbone: Backbone, images: jax.Array, is_target: jax.Array, *, train: bool) -> Encoding:
        attention = Attention(in_block=functools.partial(self.gates, is_target))
        train = train and not self.settings.freeze_norm
        return backbone.in_domains(images, is_target, train=train, attention=attention)

    def predict(self, encoding: Encoding, *, train: bool) -> Outputs:
        """Returns features and logits. Only those of target images go through the correction blocks."""
        plain, is_target = super().predict(encoding, train=train), jnp.asarray(encoding.is_target)[:, None]
        features = self.correct_features(plain.features)
        logits = self.target_head(features)
        chosen = jnp.where(is_target, features, plain.features), jnp.where(is_target, logits, plain.logits)
        return Outputs(*chosen, encoding.maps)

    def target_head(self, features: jax.Array) -> jax.Array:
        return self.correct_logits(self.head(features))

    def loss(self, record: Record) -> dict[str, Term]:
        source, target, settings = record.source, record.target, self.settings
        mmd = functools.partial(losses.maximum_mean_discrepancy, estimator="linear")
        alignment = mmd(source.features, target.features)
        alignment += mmd(nn.softmax(source.logits), nn.softmax(target.logits), **_ONE_KERNEL)
        return super().loss(record) | {
            "alignment": Term(alignment, settings.alignment_weight),
            "distortion": Term(self._distortion(record), settings.alignment_weight),
            "entropy": Term(losses.entropy(target.logits), settings.entropy_weight),
        }

    def _distortion(self, record: Record) -> jax.Array:
        """Returns DCAN's regulariser, summed over the features and the logits.

        It is the distance from each source class to a random subset of the source images after correction.
        """
        features, labels, classes = record.source.features, record.source_labels, self.sizes.num_classes
        head = held_constant(self.classifier) if self.settings.detach else self.head
        features = jax.lax.stop_gradient(features) if self.settings.detach else features
        corrected = self.correct_features(features)
        subsets = jax.random.bernoulli(self.make_rng("dropout"), self.settings.subset / classes, (classes, len(labels)))
        logits = head(features), self.correct_logits(head(corrected))
        in_features = losses.correction_discrepancy(features, corrected, labels, subsets)
        return in_features + losses.correction_discrepancy(*logits, labels, subsets, **_ONE_KERNEL)
