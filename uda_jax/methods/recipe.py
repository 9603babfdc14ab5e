"""How a host trains: its settings under `train.`, and the optimisers that they describe."""

import dataclasses
from collections.abc import Callable

import jax
import optax

from uda_jax.fields import bounded, one_of


@dataclasses.dataclass(frozen=True)
class Optimiser:
    """Updates a group of parameters. Phases that use one name share its state, such as momentum."""

    name: str
    selects: Callable[[str], bool]  # From a parameter's path, such as "source_only/classifier/kernel".
    direction: optax.GradientTransformation  # Gradients to an update, before the rate and its minus sign.
    rate: Callable[[jax.Array], jax.Array]  # From the share of the run that is done.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A method's defaults for the config's `train.` keys of the same names. These are the SCDA authors'."""

    steps: int = bounded(20_000, at_least=1, below=2**31)
    batch_size: int = bounded(32, at_least=2, at_most=2**16)  # Batch norm needs two rows.
    learning_rate: float = bounded(0.01, at_least=0)
    backbone_rate: float = bounded(0.1, at_least=0)  # As a share of the learning rate.
    rate_decay: float = bounded(20.0, at_least=0)  # At 20,000 steps, this is the authors' 0.001 a step.
    momentum: float = bounded(0.9, at_least=0, below=1)
    nesterov: bool = True
    weight_decay: float = bounded(1e-3, at_least=0)
    backbone_optimiser: str = one_of("sgd", ("sgd", "relative_adam"))

    def optimiser_for(self, name: str, selects: Callable[[str], bool], factor: float = 1.0) -> Optimiser:
        """SGD at the rate `factor · learning_rate · (1 + rate_decay · progress)^-0.75`."""
        direction = optax.chain(
            optax.add_decayed_weights(self.weight_decay), optax.trace(self.momentum, nesterov=self.nesterov)
        )

        def rate(progress: jax.Array) -> jax.Array:
            return factor * self.learning_rate * (1 + self.rate_decay * progress) ** -0.75

        return Optimiser(name, selects, direction, rate)

    def optimisers(self, selects: Callable[[str], bool] = lambda path: True, name: str = "") -> tuple[Optimiser, ...]:
        """Trains what `selects`, the backbone at its lower rate. Each such group needs a `name` of its own."""
        backbone = self.optimiser_for(
            f"{name}backbone", lambda path: selects(path) and in_backbone(path), self.backbone_rate
        )
        if self.backbone_optimiser == "relative_adam":  # Each array moves by a share of its own size, as in Adafactor.
            direction = optax.chain(optax.scale_by_adam(), optax.scale_by_param_block_rms())
            backbone = dataclasses.replace(backbone, direction=direction)
        return backbone, self.optimiser_for(f"{name}new_layers", lambda path: selects(path) and not in_backbone(path))


def in_backbone(path: str) -> bool:
    return path.startswith("backbone/")


def in_encoder(path: str) -> bool:
    """The papers' G: all that lies below the features."""
    return in_backbone(path) or path.split("/")[1] == "bottleneck"
