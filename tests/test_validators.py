"""The validators, beside slow loops over their formulas."""

import doctest
import math

import numpy as np
import pytest
from scipy import special, stats

from uda_jax import validators

RANDOM = np.random.default_rng(0)
LOGITS = 3 * RANDOM.normal(size=(40, 5))
P = special.softmax(LOGITS, axis=1)
LABELS = RANDOM.integers(5, size=40)
OF_LOGITS = {
    "entropy": validators.entropy,
    "im": validators.information_maximisation,
    "bnm": validators.nuclear_norm,
    "snd": validators.soft_neighbourhood_density,
    "class_ami": lambda logits: validators.class_ami(logits, logits),
    "source_accuracy": lambda logits: validators.source_accuracy(logits, LABELS[: len(logits)] % 2),
    "dev": lambda logits: validators.dev(logits, LABELS[: len(logits)] % 2, np.arange(len(logits))),
}


def test_every_example_runs():
    assert doctest.testmod(validators) == (0, len(validators.__all__))


def test_those_of_probabilities_follow_their_formulas(monkeypatch):
    monkeypatch.setattr(validators, "_BLOCK_ROWS", 16)
    mean_entropy = np.mean([stats.entropy(row) for row in P])
    assert validators.entropy(LOGITS) == pytest.approx(-mean_entropy)
    assert validators.information_maximisation(LOGITS) == pytest.approx(stats.entropy(P.mean(axis=0)) - mean_entropy)
    assert validators.nuclear_norm(LOGITS) == pytest.approx(np.sqrt(np.linalg.eigvalsh(P.T @ P)).sum() / math.sqrt(200))
    unit = [row / np.linalg.norm(row) for row in P]
    neighbours = [[math.exp(a @ b / 0.05) for b in unit if b is not a] for a in unit]
    assert validators.soft_neighbourhood_density(LOGITS) == pytest.approx(np.mean(list(map(stats.entropy, neighbours))))


def test_dev_is_the_regression_line_at_a_weight_of_one():
    weights, losses = RANDOM.gamma(2, size=40), -np.log(P[np.arange(40), LABELS])
    assert validators.dev(LOGITS, LABELS, weights) == pytest.approx(-np.polyfit(weights, weights * losses, 1).sum())
    assert validators.dev(LOGITS, LABELS, np.ones(40)) == pytest.approx(-losses.mean())


@pytest.mark.full
def test_importance_weights_follow_the_ratio_of_the_densities():
    random = np.random.default_rng(1)
    source, target = (random.normal(size=(count, 8)) for count in (600, 300))
    target[:, 0] += 2
    held_out = np.zeros((3, 8))
    held_out[:, 0] = 0, 1, 2
    low, even, high = np.log(validators.importance_weights(source, target, held_out))
    # The true values are -2, 0 and 2, and weight decay draws them in.
    assert -3 < low < -0.5 < even < 0.6 < high < 3


def test_class_ami_rewards_predictions_that_follow_the_clusters():
    logits = np.eye(5)[LABELS]
    features = 10 * logits + np.random.default_rng(1).normal(size=(40, 5))
    assert validators.class_ami(features, logits) == pytest.approx(1)
    assert validators.class_ami(features, np.roll(logits, 1, axis=0)) < 0.3
    assert validators.class_ami(np.ones((40, 3)), np.eye(5)[[0] * 40]) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", OF_LOGITS)
def test_extreme_inputs_give_a_number_and_broken_ones_nan(name):
    score = OF_LOGITS[name]
    for logits in (1e4 * np.sign(LOGITS), np.zeros((6, 3)), LOGITS[:1], LOGITS[:3]):
        assert math.isfinite(score(logits))
    for value in (np.nan, np.inf):
        assert math.isnan(score(np.where(LOGITS > 5, value, LOGITS)))
    with pytest.raises(ValueError, match="must have shape"):
        score(LOGITS[0])
