"""Judging checkpoints without target labels, on one seeded sample of each domain."""

import math

import numpy as np

from uda_jax.evaluation.health import vital_signs
from uda_jax.evaluation.validation import LAST, VALIDATORS, Rows, Sample, metric_of, running
from uda_jax.training import hosts
from uda_jax.training.examples import Examples
from uda_jax.training.state import TrainState, once_per_step
from uda_jax.training.trainer import Trainer

_SOURCE_IMAGES = 1000


class Judge:
    """Every host computes its share of the sample's outputs, and the leader scores them."""

    def __init__(self, trainer: Trainer, examples: Examples) -> None:
        self._trainer, self._examples, self._settings = trainer, examples, trainer.settings.train
        self._seed, limit = trainer.settings.run.seed, self._settings.validation_images
        random = np.random.default_rng(self._seed)
        self.target_indices = random.permutation(len(examples.target))[:limit]
        self._source_indices = random.permutation(len(examples.source))[: min(limit, _SOURCE_IMAGES)]
        self._held_out_indices = random.permutation(len(examples.held_out_labels))[:limit]
        self.sample = once_per_step(self._sample)

    def _sample(self, state: TrainState) -> Sample:
        examples, outputs = self._examples, self._trainer.outputs
        source = outputs(state, examples.source.selection(self._source_indices))
        target = outputs(state, examples.target.selection(self.target_indices))
        held_out = Rows(source.features[:0], source.logits[:0])
        if examples.held_out is not None:
            held_out = outputs(state, examples.held_out.selection(self._held_out_indices))
        labels = examples.source_labels[self._source_indices]
        return Sample(source, labels, target, held_out, examples.held_out_labels[self._held_out_indices], self._seed)

    def evaluate(self, state: TrainState) -> tuple[float, dict[str, float]]:
        """The score by which checkpoints are ranked, and the figures for the log."""
        sample, chosen = self.sample(state), self._settings.validator

        def figures() -> dict[str, float]:
            names = running(chosen, self._settings.other_validators)
            scores = {metric_of(name): VALIDATORS[name].score(sample) for name in names}
            return vital_signs(sample) | {name: score for name, score in scores.items() if math.isfinite(score)}

        values = hosts.from_leader(figures)  # The others wait here, and not in a collective, which has a time limit.
        return 0.0 if chosen == LAST else values.get(metric_of(chosen), -math.inf), values
