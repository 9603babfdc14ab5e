"""The one place where training meets the target's labels. What it returns is only logged and reported."""

import jax
import numpy as np

from uda_jax.data.domain import Domains
from uda_jax.data.rows import StoredRows
from uda_jax.evaluation import scores
from uda_jax.training import hosts
from uda_jax.training.state import TrainState, once_per_step
from uda_jax.training.trainer import Trainer


class Scorer:
    """`inputs` are the scored images' pixels, or their frozen features. An accuracy is None without labels.

    Every host computes its share of the logits, but only the leader has `domains`, and with them any label.
    """

    def __init__(self, trainer: Trainer, inputs: StoredRows, domains: Domains | None) -> None:
        self._domains = domains
        self._labelled = hosts.from_leader(lambda: domains is not None and any(domains.scored.labels))
        self.logits = once_per_step(lambda state: trainer.logits(state, inputs))

    def accuracy(self, state: TrainState) -> float | None:
        if not self._labelled:
            return None
        predicted = self.logits(state).argmax(axis=-1)
        if self._domains is None:
            return None
        return scores.accuracy(predicted, scores.positions(self._domains.scored.labels, self._domains.classes))

    def pseudo_label_accuracy(self, pseudo_labels: jax.Array | None) -> float | None:
        if pseudo_labels is None or self._domains is None:
            return None
        labels = scores.positions(self._domains.target.labels, self._domains.classes)
        return scores.accuracy(np.asarray(pseudo_labels), labels)
