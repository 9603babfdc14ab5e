"""What random labels guarantee, checked against SciPy and by simulation."""

import numpy as np
import pytest
from scipy import special, stats

from tests.feature_space.support import blobs
from uda_jax.feature_space import adapt
from uda_jax.feature_space.random_labels import Checked, TargetScores, guaranteed

GUESS = {"value": 0.99, "interval": [0.98, 1.0]}


def interval_of(right, count, images=10**12, changed=0.0):
    return guaranteed(GUESS, Checked(np.zeros(count), np.arange(count) >= right, None, changed), images)


@pytest.mark.parametrize(("right", "count"), [(0, 1), (1, 1), (0, 12), (6, 6), (24, 30), (50, 100)])
def test_the_interval_is_clopper_and_pearsons(right, count):
    found = interval_of(right, count)
    assert found["interval"] == pytest.approx(list(stats.binomtest(right, count).proportion_ci()))
    assert found["interval"][0] <= found["value"] <= found["interval"][1]


@pytest.mark.parametrize("accuracy", [0.5, 0.8, 0.95])
def test_the_interval_holds_the_accuracy_on_the_rest_of_a_small_target(accuracy):
    right, of_rest = np.arange(41), np.arange(51)
    lows, highs = np.transpose([interval_of(each, 40, images=50)["interval"] for each in right])[..., None]
    chances = np.outer(stats.binom.pmf(right, 40, accuracy), stats.binom.pmf(of_rest, 50, accuracy))
    assert 0.95 < chances[(lows <= of_rest / 50) & (of_rest / 50 <= highs)].sum() < 0.999


def test_what_the_last_labels_changed_raises_only_the_upper_end():
    low, high = interval_of(15, 30)["interval"]
    assert interval_of(15, 30, changed=0.1)["interval"] == pytest.approx([low, high + 0.1])


@pytest.mark.parametrize("images", [0, 30, 100, 10**6])
@pytest.mark.parametrize(("right", "count"), [(0, 1), (1, 2), (6, 6), (15, 30), (190, 200)])
def test_some_number_of_labels_halves_any_interval(right, count, images):
    assert interval_of(right, count, images)["labels_to_halve"] >= count


def test_the_labels_that_it_asks_for_halve_the_interval():
    first = interval_of(15, 30)
    half = (30 + first["labels_to_halve"] + 1) // 2
    widths = [np.ptp(interval_of(right, 2 * right)["interval"]) for right in (half, half - 2)]
    assert widths[0] <= np.ptp(first["interval"]) / 2 < widths[1]


def test_labels_that_are_noise_are_not_counted_right_for_having_been_learnt():
    target, noise = blobs(range(5), 1)[0], np.random.default_rng(0).integers(5, size=100)
    adapted = adapt(*blobs(range(5), 0), target, labelled=target[:100], labels=noise, labels_are_random=True)
    assert np.mean(adapted.probabilities.argmax(axis=1)[:100] == noise) > 0.3
    assert adapted.estimated_accuracy["interval"][0] < 0.2 < adapted.estimated_accuracy["interval"][1]
    assert adapted.is_uncertain


def drawn(random, count, sharpness):
    """Probabilities and true labels. The probabilities are calibrated if `sharpness` is 1."""
    logits = 1.5 * random.normal(size=(count, 3))
    return special.softmax(sharpness * logits, axis=1), (logits + random.gumbel(size=(count, 3))).argmax(axis=1)


def test_a_conformal_threshold_meets_the_recall_on_average_though_the_model_is_overconfident():
    random, recalls = np.random.default_rng(0), []
    new, truth = drawn(random, 5000, 4)
    for _ in range(200):
        probabilities, labels = drawn(random, 90, 4)
        threshold = TargetScores.of(new[:9], Checked(labels, None, probabilities)).threshold(0, 0.9)
        assert threshold.is_conformal
        recalls.append(np.mean(new[truth == 0, 0] >= threshold.value))
    guess = TargetScores.of(new, None).threshold(0, 0.9)
    assert not guess.is_conformal
    assert np.mean(new[truth == 0, 0] >= guess.value) < 0.9 <= np.mean(recalls) < 0.94


def test_a_guess_and_its_cost_are_right_if_the_model_is_calibrated():
    probabilities, labels = drawn(np.random.default_rng(0), 20_000, 1)
    threshold = TargetScores.of(probabilities, None).threshold(1, 0.95)
    flagged = probabilities.argmax(axis=1) == 1, probabilities[:, 1] >= threshold.value
    assert threshold.recall == pytest.approx([each[labels == 1].mean() for each in flagged], abs=0.03)
    assert threshold.false_alarms == pytest.approx([each[labels != 1].mean() for each in flagged], abs=0.03)
    assert threshold.recall[1] == pytest.approx(0.95, abs=0.005)


@pytest.mark.parametrize(("count", "is_conformal"), [(18, False), (19, True)])
def test_a_recall_of_95_percent_needs_19_labels(count, is_conformal):
    probabilities = drawn(np.random.default_rng(0), count, 1)[0]
    threshold = TargetScores.of(probabilities, Checked(np.zeros(count), None, probabilities)).threshold(0, 0.95)
    assert threshold.is_conformal == is_conformal == (threshold.value == pytest.approx(probabilities[:, 0].min(), 0.01))
