"""The validators that a config can name, and their input. That input has no field for target labels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from uda_jax import validators
from uda_jax.errors import unknown

LAST = "last"  # Uses no validator. All checkpoints get the same score, and the latest wins a tie.
# "auto" selects the last step. Only if the run ends badly does it select the best checkpoint by the fallback validator.
# In a healthy run, validators do no better than the last step. With a method that softens its predictions, such as
# SCDA, they even favour early, overconfident checkpoints.
AUTO, _FALLBACK = "auto", "bnm"
_DOMAIN_ROWS = 500  # DEV trains nine domain classifiers, so it uses only this many rows of each domain.


class RowOutputs(NamedTuple):
    features: np.ndarray
    logits: np.ndarray


class Sample(NamedTuple):
    """A checkpoint's outputs for the run's fixed sample of each domain."""

    source: RowOutputs  # It has no rows if the run has no source data.
    source_labels: np.ndarray
    target: RowOutputs
    target_ids: np.ndarray  # As in `Task`.
    held_out: RowOutputs  # Source images that training never sees. There may be none.
    held_out_labels: np.ndarray
    seed: int


class Validator(NamedTuple):
    score: Callable[[Sample], float]
    needs_holdout: bool = False


def _dev(sample: Sample) -> float:
    source, target = (rows.features[:_DOMAIN_ROWS] for rows in (sample.source, sample.target))
    weights = validators.importance_weights(source, target, sample.held_out.features, seed=sample.seed)
    return validators.dev(sample.held_out.logits, sample.held_out_labels, weights)


VALIDATORS = {
    "class_ami": Validator(lambda sample: validators.class_ami(*sample.target)),
    "bnm": Validator(lambda sample: validators.nuclear_norm(sample.target.logits)),
    "im": Validator(lambda sample: validators.information_maximisation(sample.target.logits)),
    "entropy": Validator(lambda sample: validators.entropy(sample.target.logits)),
    "snd": Validator(lambda sample: validators.soft_neighbourhood_density(sample.target.logits)),
    "dev": Validator(_dev, needs_holdout=True),
    "source_accuracy": Validator(
        lambda sample: validators.source_accuracy(sample.held_out.logits, sample.held_out_labels), needs_holdout=True
    ),
}


def running(chosen: str, others: str) -> list[str]:
    """Returns the names of the validators to compute, given `train.validator` and `train.other_validators`."""
    names = others.lower().replace(",", " ").split()
    for name in names:
        if name not in (*VALIDATORS, "all"):
            raise unknown("validator in train.other_validators:", name, [*VALIDATORS, "all"])
    return [name for name in VALIDATORS if name == _scoring(chosen) or name in names or "all" in names]


def metric_of(validator: str) -> str:
    """Returns the name under which a validator's score is logged."""
    return f"validator/{_scoring(validator)}"


def _scoring(validator: str) -> str:
    return _FALLBACK if validator == AUTO else validator
