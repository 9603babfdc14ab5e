"""What the training loop asks of its surroundings."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from uda_jax.models.layers import Variables
from uda_jax.training.sharding import Parallelism
from uda_jax.training.snapshot import Snapshot
from uda_jax.training.state import TrainState

_Result = TypeVar("_Result")


class Best(NamedTuple):
    """The variables with the best validation score so far."""

    step: int
    score: float
    variables: Variables


class Hooks:
    """These hooks suit one process that stores nothing. `uda_jax.runtime.hooks` has those of a run in a workdir.

    Every host calls the same hooks in the same order.
    """

    def __init__(self) -> None:
        self.records: list[dict[str, float]] = []  # The log. Only the primary host has it.

    def from_primary(self, compute: Callable[[], _Result]) -> _Result:
        """Gives every host the primary host's result, which JSON must be able to hold."""
        return compute()

    def on_all_hosts(self, work: Callable[[], _Result]) -> _Result:
        """Returns once every host has done the work."""
        return work()

    def all_agree(self, condition: bool) -> bool:
        return condition

    def start(
        self, shapes: TrainState, create: Callable[[], TrainState], parallelism: Parallelism
    ) -> tuple[TrainState, Best | None]:
        """Returns the state on the devices, and the best variables so far. `create` gives the state at step 0."""
        return parallelism.shard_state(create()), None

    def training(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Surrounds all steps from `step` on."""
        return contextlib.nullcontext()

    def before_steps(self, state: TrainState) -> None:
        pass

    def log(self, record: dict[str, float], evaluated: Snapshot | None, pseudo_labels: np.ndarray | None) -> None:
        """Adds a line to the log. The loop has no target labels, so the hook may score the last two."""
        self.records.append(record)

    def wants_checkpoint(self, is_due: bool) -> bool:
        """It is asked after each call of the compiled steps."""
        return False

    def save(self, state: TrainState, best: Best | None) -> None:
        """It may end the run, by raising."""
