"""The one place where a run meets the target's labels. What it returns is only logged and reported."""

from pathlib import Path

import jax
import numpy as np

from uda_jax.data._domain import Domains
from uda_jax.data._rows import StoredRows
from uda_jax.evaluation import _scores
from uda_jax.training._state import TrainState
from uda_jax.training._trainer import Trainer


class Scorer:
    """`inputs` are the scored images' pixels, or their frozen features. An accuracy is None without labels."""

    def __init__(self, trainer: Trainer, inputs: StoredRows | jax.Array, domains: Domains) -> None:
        self._trainer, self._inputs, self._domains, self._classes = trainer, inputs, domains, domains.classes
        self._latest: tuple[int, np.ndarray] | None = None

    def accuracy(self, state: TrainState) -> float | None:
        if not any(self._domains.scored.labels):
            return None
        return _scores.accuracy(self._logits(state).argmax(axis=-1), self._domains.scored, self._classes)

    def pseudo_label_accuracy(self, pseudo_labels: jax.Array | None) -> float | None:
        if pseudo_labels is None:
            return None
        return _scores.accuracy(np.asarray(pseudo_labels), self._domains.target, self._classes)

    def write_predictions(self, path: Path, state: TrainState) -> None:
        _scores.write_predictions(path, self._logits(state), self._domains.scored, self._classes)

    def _logits(self, state: TrainState) -> np.ndarray:
        if self._latest is None or self._latest[0] != int(state.step):
            self._latest = int(state.step), self._trainer.logits(state, self._inputs)
        return self._latest[1]
