"""How a classifier trains: its settings under `train.`, and the optimisers that those describe."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from uda_jax.fields import bounded, one_of

CUSTOM = "custom"  # What a workdir records as `train.optimiser` if the config holds an optax transformation.


@dataclasses.dataclass(frozen=True)
class Optimiser:
    """How one group of parameters is updated. Phases that use the same name share the state, such as momentum."""

    name: str
    selects: Callable[[str], bool]  # Takes a parameter's path, such as "source_only/classifier/kernel".
    direction: optax.GradientTransformation  # Its result is multiplied by the rate and subtracted from the parameters.
    rate: Callable[[jax.Array], jax.Array]  # Takes the share of the run that is done.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A method's defaults for the `train.` keys of the same names. The values here are those of SCDA's authors."""

    steps: int = bounded(20_000, at_least=1, below=2**31)
    batch_size: int = bounded(32, at_least=2, at_most=2**16)  # Batch norm needs two rows.
    learning_rate: float = bounded(0.01, at_least=0)
    backbone_rate: float = bounded(0.1, at_least=0)  # The backbone's learning rate, as a share of `learning_rate`.
    rate_decay: float = bounded(20.0, at_least=0)  # At 20,000 steps, this is the authors' 0.001 for each step.
    momentum: float = bounded(0.9, at_least=0, below=1)
    nesterov: bool = True
    weight_decay: float = bounded(1e-3, at_least=0)
    backbone_optimiser: str = one_of("sgd", ("sgd", "relative_adam", "adam"))  # With "sgd", it follows `optimiser`.
    optimiser: str | optax.GradientTransformation = one_of("sgd", ("sgd", "adamw", CUSTOM))  # noqa: RUF009
    schedule: str = one_of("inverse", ("inverse", "cosine", "constant"))
    warmup_steps: int = bounded(0, at_least=0, below=2**31)
    clip_norm: float = bounded(0.0, at_least=0)  # 0 turns clipping off.

    def optimisers(self, selects: Callable[[str], bool] = lambda path: True, name: str = "") -> tuple[Optimiser, ...]:
        """The optimisers of a `Phase`. They train the backbone at its lower rate, and the other layers at the full one.

        Args:
            selects: Says whether to train the parameter at a path, such as "backbone/conv1/kernel" or
                "<method>/classifier/bias".
            name: Give each different `selects` of a method its own name.
        """
        backbone = self.optimiser_for(
            f"{name}backbone", lambda path: selects(path) and in_backbone(path), self.backbone_rate
        )
        if self.backbone_optimiser != "sgd" and isinstance(self.optimiser, str):
            # With relative_adam, each array moves by a share of its own size, as in Adafactor.
            relative = [optax.scale_by_param_block_rms()] if self.backbone_optimiser == "relative_adam" else []
            backbone = dataclasses.replace(backbone, direction=optax.chain(optax.scale_by_adam(), *relative))
        return backbone, self.optimiser_for(f"{name}new_layers", lambda path: selects(path) and not in_backbone(path))

    def optimiser_for(self, name: str, selects: Callable[[str], bool], factor: float = 1.0) -> Optimiser:
        """The recipe's optimiser for one group of parameters, at `factor` times the learning rate."""
        # A user's transformation includes its learning rate and the minus sign.
        if not isinstance(self.optimiser, str):
            return Optimiser(name, selects, self.optimiser, lambda progress: jnp.float32(-factor))
        decay = optax.add_decayed_weights(self.weight_decay)
        if self.optimiser == "adamw":
            direction = optax.chain(optax.scale_by_adam(b1=self.momentum), decay)
        else:
            direction = optax.chain(decay, optax.trace(self.momentum, nesterov=self.nesterov))
        return Optimiser(name, selects, direction, lambda progress: factor * self.learning_rate * self._decay(progress))

    def _decay(self, progress: jax.Array) -> jax.Array:
        if self.schedule == "inverse":
            return (1 + self.rate_decay * progress) ** -0.75
        return (1 + jnp.cos(jnp.pi * progress)) / 2 if self.schedule == "cosine" else jnp.ones(())


def in_backbone(path: str) -> bool:
    return path.startswith("backbone/")


def in_encoder(path: str) -> bool:
    """Whether a parameter belongs to the papers' feature extractor G, which is the backbone and the bottleneck."""
    return in_backbone(path) or path.split("/")[1] == "bottleneck"
