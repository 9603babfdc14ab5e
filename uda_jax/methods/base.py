"""The interface of a method. There are two kinds.

A `Classifier` owns the layers above the backbone and the plan of training. A `Regulariser` adds terms to the loss of
any classifier. Both are Flax modules. Each is bound under the method's name, so that name is also the key of its
parameters, its state and its random numbers. A method always sees the whole batch, and knows nothing of devices.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from uda_jax.losses.objective import Term
from uda_jax.methods.recipe import Optimiser, Recipe
from uda_jax.models.layers import Backbone, Bottleneck, Encoding, Variables, linear

# The Flax collection for values that a method carries from step to step without training them, such as prototypes.
STATE = "state"


@dataclasses.dataclass(frozen=True, eq=False)
class ClassTexts:
    """The embeddings of the class names, `[classes, width]`. Their products with features of length 1 are logits.

    The array is wrapped because Flax and `jit` hash a module's fields.
    """

    embeddings: np.ndarray

    def __hash__(self) -> int:
        return hash(self.embeddings.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClassTexts) and np.array_equal(self.embeddings, other.embeddings)


class Sizes(NamedTuple):
    """The numbers that a method's layers and state depend on."""

    num_classes: int
    num_targets: int
    bottleneck: int
    discriminator: int
    class_prior: tuple[float, ...] = ()
    class_texts: ClassTexts | None = None  # Private. Only a frozen backbone with a text tower gives them.
    labelled: int = 0  # Private. So many rows at the end of the source are images of the target's domain.
    prior_is_given: bool = True  # Private. It is False if `class_prior` only guesses which classes are absent.


class Batch(NamedTuple):
    """The examples of one step. It has no field for target labels.

    Under `pmap`, the inputs and `positions` hold one device's part of the batch. The other fields hold all of it.
    """

    source: jax.Array | None  # Images, or the features of a frozen backbone. None in a run without source data.
    target: jax.Array
    positions: jax.Array  # The position of each row in the whole batch.
    source_labels: jax.Array
    target_index: jax.Array  # The position of each target image in its domain.
    views: dict[str, jax.Array] | None = None  # The step adds these, under the names `<method>/<view>`.


class View(NamedTuple):
    """A further copy of one domain's batch, with an augmentation of its own.

    Attributes:
        augment: A pure function `(key, example) -> example`. It gets one image `[side, side, 3]` with values from 0 to
            1, after the config's crop and flip have been drawn again. With a frozen backbone it gets one row of
            features `[width]` instead.
        domain: The domain whose batch is copied.
    """

    augment: Callable[[jax.Array, jax.Array], jax.Array]
    domain: Literal["source", "target"] = "target"


class Outputs(NamedTuple):
    """The network's outputs for some images.

    Attributes:
        features: `[rows, width]`, the input of the head.
        logits: `[rows, classes]`.
        maps: The backbone's last maps, `[rows, height, width, channels]`. A frozen backbone has none.
        extras: Whatever else the classifier's `predict` returns, such as the logits of other heads. It may be any
            pytree with a row for each image.
    """

    features: jax.Array
    logits: jax.Array
    maps: jax.Array | None = None
    extras: Any = None


class Record(NamedTuple):
    """The forward pass from which the classifier and every regulariser compute their terms.

    Attributes:
        source: The `Outputs` for the source batch. They have no rows in a phase that does not use the source.
        target: The same for the target batch.
        source_labels: `[rows]`.
        target_index: `[rows]`, the position of each target image in its domain.
        head: Maps source features to logits, with no dropout.
        target_head: The same for target features. Most classifiers have one head for both domains.
        progress: The share of the run's steps that are done.
        views: The `Outputs` for each of the views that the method asked for, by name.
        variables: `variables()` returns the `params` and `batch_stats` that predictions use, without gradient.
        predict: `predict(variables, "target")` runs the network with other such variables, as in evaluation, and
            returns its `Outputs`. The second argument may also be "source" or the name of a view.
    """

    source: Outputs
    target: Outputs
    source_labels: jax.Array
    target_index: jax.Array
    head: Callable[[jax.Array], jax.Array]
    target_head: Callable[[jax.Array], jax.Array]
    progress: jax.Array
    backbone: Variables  # Private. The backbone's variables, which are empty if it is frozen.
    encode_source: Callable[[Variables], Encoding]  # Private. Runs the source batch through other such variables.
    views: Mapping[str, Outputs] = {}
    variables: Callable[[], Variables] = dict
    predict: Any = None
    temperature: float = 1.0  # Private. The heads have divided their logits by it.


class DomainOutputs(NamedTuple):
    """The network's outputs for every image of both domains, without augmentation, at the start of a round.

    Attributes:
        round: The number of the round within its stage, from 0.
        source: The `Outputs` for the whole source, without maps. None in a run without source data.
        source_labels: A label for each row of `source`.
        target: The `Outputs` for the whole target, in the order that `Record.target_index` refers to.
    """

    round: jax.Array
    source: Any
    source_labels: jax.Array
    target: Outputs
    backbone: Variables | None = None  # Private, as in `Record`.


class RoundSummary(NamedTuple):
    """What the trainer needs to know of a round. It is read from the method's state, so it survives a resume."""

    figures: dict[str, jax.Array]  # Values for the log.
    pseudo_labels: jax.Array | None = None  # One for each target image, or -1. Only their accuracy is logged.
    target_pool: jax.Array | None = None  # Marks the target images that batches are drawn from. No marks means all.


@dataclasses.dataclass(frozen=True)
class Phase:
    """One forward pass and one update of the parameters.

    Attributes:
        loss: A function of the classifier and a `Record` that returns the terms, such as `cls.loss`.
        optimisers: From `recipe.optimisers(...)`. Parameters that none of them selects stay as they are.
        uses_source: Whether the source batch goes through the network.
        uses_target: Whether the target batch does.
        regularised: Whether the regularisers add their terms to this loss.
    """

    loss: Callable[[Any, Record], dict[str, Term]]
    optimisers: tuple[Optimiser, ...]
    uses_source: bool = True
    uses_target: bool = True
    regularised: bool = True

    def trains(self, path: str) -> bool:
        """Whether one of the optimisers updates the parameter at `path`."""
        return any(optimiser.selects(path) for optimiser in self.optimisers)


@dataclasses.dataclass(frozen=True)
class Stage:
    """A part of the run in which every step does the same.

    Attributes:
        phases: A step runs all of these in turn, on one batch.
        share: The stage's length, relative to the shares of the other stages.
        rounds: The number of equal rounds into which it is cut.
        begin_round: A function of the classifier and a `DomainOutputs`, which is called at the start of each round. It
            may set the classifier's variables. Like a step, it must be pure and have fixed shapes.
    """

    phases: tuple[Phase, ...]
    share: float = 1.0
    rounds: int = 1
    begin_round: Callable[[Any, DomainOutputs], None] | None = None
    describe_round: Callable[[Any], RoundSummary] | None = None  # Private.


@dataclasses.dataclass(frozen=True)
class NoSettings:
    pass


class Method(nn.Module):
    """What classifiers and regularisers have in common."""

    settings: Any  # An instance of `Settings`.
    sizes: Sizes

    Settings: ClassVar[type] = NoSettings  # A frozen dataclass, which becomes this method's section of the config.
    section: ClassVar[str] = ""  # Private. The section of another shipped method, if this one reads those settings.
    needs: ClassVar[frozenset[str]] = frozenset()  # It may hold "maps", and anything in a classifier's `provides`.
    recipe: ClassVar[Recipe] = Recipe()  # A regulariser's recipe is used only if it runs on the plain classifier.

    @property
    def class_prior(self) -> np.ndarray | None:
        """The shares of the target's classes, if `data.class_prior` gives them."""
        return np.array(self.sizes.class_prior, np.float32) if self.sizes.class_prior else None

    @classmethod
    def views(cls, settings: Any) -> Mapping[str, View]:
        """The further views of each batch that this method needs. Their outputs arrive in `Record.views`."""
        return {}

    @classmethod
    def assumes_balance(cls, settings: Any) -> bool:
        """Whether a term spreads predictions evenly over the classes. An uneven target then gets a warning."""
        return False


class Classifier(Method):
    """A method that owns the layers above the backbone, the recipe and the stages of training.

    By itself it is a bottleneck and a linear head, trained on the source's cross-entropy, with both domains in one
    forward pass. Extend `setup` for more layers and `loss` for more terms, and replace `head` for another classifier.
    """

    provides: ClassVar[frozenset[str]] = frozenset({"features", "logits", "head"})
    has_closed_form: ClassVar[bool] = False  # Private. Whether it trains nothing when alone on a frozen backbone.
    has_plain_layers: ClassVar[bool] = False  # Private. Whether it predicts with the layers of `source_only`.

    @classmethod
    def stages(cls, settings: Any, recipe: Recipe) -> tuple[Stage, ...]:
        """The plan of training. By default, every step updates all parameters with `loss`."""
        return (Stage((Phase(cls.loss, recipe.optimisers()),)),)

    @property
    def _temperature(self) -> float:
        """The number by which `head` divides its logits."""
        return 1.0

    def setup(self) -> None:
        self.bottleneck = Bottleneck(self.sizes.bottleneck)
        self.classifier = linear(self.sizes.num_classes)

    def encode(self, backbone: Backbone, images: jax.Array, is_target: jax.Array, *, train: bool) -> Encoding:
        """Runs the backbone. Unlike the other functions, this one may see only one device's part of the batch."""
        return backbone.in_domains(images, is_target, train=train)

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
    """A method that adds terms to a classifier's loss. It may have layers, which train with the classifier's."""

    uses_source: ClassVar[bool] = True  # If it never reads `record.source`, set this to False.

    def __call__(self, record: Record) -> dict[str, Term]:
        raise NotImplementedError


def pretraining_then_rounds(method: Any, settings: Any, recipe: Recipe) -> tuple[Stage, ...]:
    """Two stages: training on the source alone, and then `settings.rounds` rounds of the method's own loss."""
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


def cross_entropy(logits: jax.Array, labels: jax.Array, *, smoothing: float = 0.0) -> jax.Array:
    """The mean over the rows whose label is a class. Any other label, such as -1, marks a row to ignore."""
    known = jax.nn.one_hot(labels.astype(int), logits.shape[-1])
    each, mask = (
        optax.losses.safe_softmax_cross_entropy(logits, optax.smooth_labels(known, smoothing)),
        known.sum(axis=-1),
    )
    return (each * mask).sum() / mask.sum().clip(min=1)
