"""What a method is: a host, which owns the classifier and the plan of training, or a regulariser, which adds terms.

Both are Flax modules, bound under the method's name, so their parameters, state and random keys are keyed by it. They
always see the global batch, and know nothing of devices.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from uda_jax.methods.recipe import Optimiser, Recipe
from uda_jax.models.layers import Backbone, Bottleneck, Encoding, linear

# The Flax collection for what a method carries from step to step without training it, such as prototypes.
STATE = "state"


class Sizes(NamedTuple):
    """What a method's layers and state depend on."""

    num_classes: int
    num_targets: int
    bottleneck: int
    discriminator: int
    class_prior: tuple[float, ...] = ()


class Batch(NamedTuple):
    """One step's examples. There is no field for target labels."""

    source: jax.Array  # This device's share of the images, or of a frozen backbone's features.
    target: jax.Array
    positions: jax.Array  # Where that share lies in the global batch.
    source_labels: jax.Array  # These two cover the global batch.
    target_index: jax.Array  # Each target image's position in its domain.


class Outputs(NamedTuple):
    """What the network makes of one domain's images."""

    features: jax.Array
    logits: jax.Array
    maps: jax.Array | None = None
    extras: Any = None  # The host's own: any pytree with a row for each image, such as the logits of its other heads.


class Record(NamedTuple):
    """The forward pass from which the host and every regulariser compute their terms.

    Attributes:
        source: The source batch's `features` `[rows, width]`, `logits` `[rows, classes]`, and the backbone's last
            `maps` `[rows, height, width, channels]`, which a frozen backbone lacks.
        target: The same for the target batch.
        source_labels: `[rows]`.
        target_index: `[rows]`, each target image's position in its domain.
        head: Maps source features to logits, with no dropout.
        target_head: The same for target features. Most hosts have one head for both.
        progress: The share of the run's steps that are done.
    """

    source: Outputs
    target: Outputs  # Either has no rows in a phase that does not use its domain.
    source_labels: jax.Array
    target_index: jax.Array
    head: Callable[[jax.Array], jax.Array]
    target_head: Callable[[jax.Array], jax.Array]
    progress: jax.Array
    backbone: dict[str, Any]  # Its variables, or nothing if it is frozen.
    encode_source: Callable[[dict[str, Any]], Encoding]  # The source batch through other such variables, as in scoring.


class Term(NamedTuple):
    """A part of the loss, which is the sum of `weight * value`. The logs show `value`."""

    value: jax.Array
    weight: ArrayLike = 1.0


class DomainOutputs(NamedTuple):
    """The outputs for every image of both domains, without augmentation, at the start of a round.

    The rows are split over the devices, and have no maps.
    """

    round: jax.Array  # From 0.
    source: Outputs
    source_labels: jax.Array
    target: Outputs
    backbone: dict[str, Any] | None = None  # Its variables, as in `Record`.


class RoundSummary(NamedTuple):
    """A round as the host's variables describe it, so that a resumed run knows it too."""

    figures: dict[str, jax.Array]  # For the log.
    pseudo_labels: jax.Array | None = None  # For scoring: one for each target image, or -1 for one that has none.
    target_pool: jax.Array | None = None  # Marks the target images that batches come from. With none marked, all do.


@dataclasses.dataclass(frozen=True)
class Phase:
    """One forward pass and one update. Parameters that none of `optimisers` selects stay exactly as they are."""

    loss: Callable[[Any, Record], dict[str, Term]]  # Called with the bound host.
    optimisers: tuple[Optimiser, ...]
    uses_source: bool = True
    uses_target: bool = True
    regularised: bool = True  # Whether the regularisers' terms join this loss.


@dataclasses.dataclass(frozen=True)
class Stage:
    """A share of the run's steps, each of which runs all of `phases` in turn on one batch."""

    phases: tuple[Phase, ...]
    share: float = 1.0
    rounds: int = 1
    # Both are called with the bound host. `begin_round` is pure and fixed-shape like a step, and may set any variable.
    begin_round: Callable[[Any, DomainOutputs], None] | None = None
    describe_round: Callable[[Any], RoundSummary] | None = None


@dataclasses.dataclass(frozen=True)
class NoSettings:
    pass


class Method(nn.Module):
    """What hosts and regularisers have in common."""

    settings: Any  # An instance of `Settings`.
    sizes: Sizes

    Settings: ClassVar[type] = NoSettings  # A frozen dataclass, which becomes this method's section of the config.
    needs: ClassVar[frozenset[str]] = frozenset()  # Among "maps", and what hosts provide.
    recipe: ClassVar[Recipe] = Recipe()  # A regulariser's counts only on the plain classifier.

    @property
    def class_prior(self) -> np.ndarray | None:
        """The shares of the target's classes, if `data.class_prior` gives them."""
        return np.array(self.sizes.class_prior, np.float32) if self.sizes.class_prior else None

    @classmethod
    def assumes_balance(cls, settings: Any) -> bool:
        """Whether a term spreads the predictions evenly without a prior, so that an uneven target gets a warning."""
        return False


class Classifier(Method):
    """A method that owns the layers above the backbone, the recipe and the stages of training.

    By itself it is a bottleneck and a linear head, trained on the source's cross-entropy, with both domains in one
    forward pass. Extend `setup` for more layers and `loss` for more terms, and replace `head` for another classifier.
    """

    provides: ClassVar[frozenset[str]] = frozenset({"features", "logits", "head"})

    @classmethod
    def stages(cls, settings: Any, recipe: Recipe) -> tuple[Stage, ...]:
        """The plan of training. By default, every step updates all parameters with `loss`."""
        return (Stage((Phase(cls.loss, recipe.optimisers()),)),)

    def setup(self) -> None:
        self.bottleneck = Bottleneck(self.sizes.bottleneck)
        self.classifier = linear(self.sizes.num_classes)

    def encode(self, backbone: Backbone, images: jax.Array, is_target: jax.Array, *, train: bool) -> Encoding:
        """Runs the backbone. Unlike the other functions, this one may see only one device's part of the batch."""
        return backbone(images, train=train)

    def predict(self, encoding: Encoding, *, train: bool) -> Outputs:
        """Maps the backbone's output to features and logits."""
        features = self.bottleneck(encoding.pooled, train=train)
        return Outputs(features, self.head(features), encoding.maps)

    def head(self, features: jax.Array) -> jax.Array:
        """Maps features to logits."""
        return self.classifier(features)

    def target_head(self, features: jax.Array) -> jax.Array:
        """Maps the target's features to logits. Most classifiers use one head for both domains."""
        return self.head(features)

    def loss(self, record: Record) -> dict[str, Term]:
        """The terms of a step's loss, by name. By default there is one, the source's cross-entropy."""
        return {"cross_entropy": Term(cross_entropy(record.source.logits, record.source_labels))}


class Regulariser(Method):
    """Adds terms to a host's loss. It is a Flax module, so it may have layers, which train with the host's."""

    def __call__(self, record: Record) -> dict[str, Term]:
        raise NotImplementedError


def pretraining_then_rounds(method: Any, settings: Any, recipe: Recipe) -> tuple[Stage, ...]:
    """The source alone for `settings.pretraining` of the steps, and then `settings.rounds` of the method's own loss."""
    on_source = Phase(Classifier.loss, recipe.optimisers(), uses_target=False, regularised=False)
    return (
        Stage((on_source,), share=settings.pretraining),
        Stage(
            (Phase(method.loss, recipe.optimisers()),),
            share=1 - settings.pretraining,
            rounds=settings.rounds,
            begin_round=method.begin_round,
            describe_round=method.describe_round,
        ),
    )


def cross_entropy(logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    each = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return each.mean() if mask is None else (each * mask).sum() / mask.sum().clip(min=1)
