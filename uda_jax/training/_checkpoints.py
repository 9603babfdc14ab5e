"""Orbax checkpoints of the train state. They hold plain arrays, so they restore on any devices."""

from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp

from uda_jax._errors import InputError, TrainingError
from uda_jax.training._state import TrainState

FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder, options=options, metadata={"format_version": FORMAT_VERSION})

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, state: TrainState) -> None:
        arguments = ocp.args.StandardSave(_as_dictionary(state))
        try:
            self._manager.save(int(state.step), args=arguments, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk in the words that XLA has for memory.
            raise TrainingError(
                f"Cannot save a checkpoint in {self.folder} ({str(error)[:200]}). "
                "The earlier ones are kept: make room on that disk, and run the same command."
            ) from error

    def restore(self, initial: TrainState) -> TrainState:
        """The newest state, on the host, or `initial` if there is no checkpoint."""
        if self.latest_step is None:
            return initial
        try:
            stored = self._manager.restore(self.latest_step, args=ocp.args.StandardRestore(_as_dictionary(initial)))
        except Exception as error:  # Orbax and TensorStore raise a different type for each file that may be damaged.
            raise InputError(
                f"Cannot read the checkpoint {self.folder / str(self.latest_step)} ({type(error).__name__}). "
                "Move that folder out of the workdir to go on from the checkpoint before it."
            ) from error
        return flax.serialization.from_state_dict(initial, stored)

    def close(self) -> None:
        self._manager.close()


def has_checkpoint(folder: Path) -> bool:
    return folder.is_dir() and any(child.name.isdigit() for child in folder.iterdir())


def is_finite(state: TrainState) -> bool:
    return all(np.isfinite(array).all() for array in jax.tree.leaves(_as_dictionary(state)))


def _as_dictionary(state: TrainState) -> dict:
    return jax.device_get(flax.serialization.to_state_dict(state))
