"""Calibrated confidence, the estimate of the accuracy, and the choice of images to label."""

import jax
import numpy as np
import pytest
from scipy import special
from sklearn.metrics import roc_auc_score

from tests.methods.test_consensus import CLASSES, domains
from uda_jax.evaluation import to_label
from uda_jax.evaluation.calibration import DOUBT, coverage_curve, estimated_accuracy, fit_witnesses
from uda_jax.evaluation.feature_space import Features, smoother, unit
from uda_jax.methods.neighbours import mutual_neighbours

NO_PRIOR = np.zeros(0)


def sample(source, source_labels, target, labels, labelled=slice(0), classes=CLASSES):
    source, target = np.float32(source), np.float32(target)
    return Features(source, source_labels, target, target[labelled], labels[labelled], classes)


@pytest.mark.parametrize("scale", [1e-3, 1, 300])
def test_probabilities_keep_the_models_order_and_give_its_best_class_the_estimate(scale):
    features = sample(*domains())
    calibration = fit_witnesses(features, NO_PRIOR).calibration
    logits = np.float32(scale * np.random.default_rng(0).normal(size=(len(features.target), CLASSES)))
    found = calibration.probabilities(features.target, logits)
    np.testing.assert_array_equal(found.argmax(axis=1), logits.argmax(axis=1))
    assert (np.diff(np.take_along_axis(found, logits.argsort(axis=1), axis=1)) >= 0).all()
    np.testing.assert_allclose(found.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(found.max(axis=1), calibration.confidence(features.target, logits.argmax(1)), atol=5e-3)
    np.testing.assert_allclose(
        jax.jit(type(calibration).probabilities)(calibration, features.target, logits), found, atol=1e-4
    )


def test_tied_logits_give_finite_probabilities():
    features = sample(*domains())
    logits = np.float32([[0] * 6, [3, 3, 0, 0, 0, 0]])
    found = fit_witnesses(features, NO_PRIOR).calibration.probabilities(features.target[:2], logits)
    np.testing.assert_allclose(found[0], 1 / 6, atol=1e-6)
    assert found[1, 0] == found[1, 1] > found[1, 2] >= 0


@pytest.mark.parametrize("counts", [(30,) * 6, (190, 2, 2, 2, 2, 2)])
def test_wrong_predictions_get_a_low_confidence_and_the_estimate_follows(counts):
    *_, labels = data = domains(counts, shift=2.0, width=40)
    features, wrong = sample(*data), np.arange(len(labels)) % 4 == 0
    confidence = fit_witnesses(features, NO_PRIOR).calibration.confidence(features.target, (labels + wrong) % CLASSES)
    assert roc_auc_score(~wrong, confidence) > 0.99
    low, high = estimated_accuracy(confidence, DOUBT)["interval"]
    assert 0.55 < low < 0.75 < high < 0.9


def test_labels_mend_a_shift_that_no_witness_could_see():
    source, source_labels, target, labels = domains(shift=1.0)
    labels = np.where(labels < 2, 1 - labels, labels)  # Two classes have changed places.
    before, after = (fit_witnesses(sample(source, source_labels, target, labels, slice(n)), NO_PRIOR) for n in (0, 40))
    swapped = np.float32(target[40:][labels[40:] < 2]), labels[40:][labels[40:] < 2]
    assert before.calibration.confidence(*swapped).mean() < 0.3
    assert after.calibration.confidence(*swapped).mean() > 0.8


def test_labels_pull_an_estimate_towards_the_truth_and_narrow_its_range():
    source, source_labels, target, labels = domains((60,) * 6, shift=1.0)
    labels = np.where(np.arange(360) % 3, labels, np.random.default_rng(0).integers(CLASSES, size=360))  # Label noise.
    before, after = (fit_witnesses(sample(source, source_labels, target, labels, slice(n)), NO_PRIOR) for n in (0, 200))
    rows, predicted = np.float32(target[200:]), before.unadapted[200:]
    errors = [
        abs(it.calibration.confidence(rows, predicted).mean() - np.mean(predicted == labels[200:]))
        for it in (before, after)
    ]
    assert errors[1] < errors[0] / 2
    assert after.doubt < before.doubt == pytest.approx(DOUBT)


def test_the_offset_can_be_set_to_give_any_mean():
    *_, labels = data = domains()
    features = sample(*data)
    calibration = fit_witnesses(features, NO_PRIOR).calibration.with_mean(0.7, features.target, labels)
    assert special.expit(calibration.log_odds(features.target, labels)).mean() == pytest.approx(0.7, abs=1e-4)


@pytest.mark.parametrize(("classes", "width", "images"), [(2, 1, 1), (9, 2, 3), (3, 3000, 5)])
def test_odd_sizes_and_identical_images_give_finite_values(classes, width, images):
    for rows in (np.random.default_rng(0).normal(size=(18 + images, width)), np.ones((18 + images, width))):
        features = sample(rows[:18], np.arange(18) % classes, rows[18:], np.zeros(images, int), slice(1), classes)
        assert all(np.isfinite(array).all() for array in fit_witnesses(features, NO_PRIOR).calibration)


def test_the_coverage_curve_begins_with_the_surest_image():
    assert coverage_curve(np.array([0.2, 0.9, 0.5]), np.array([False, True, False])).tolist() == [1, 1 / 2, 1 / 3]


def test_the_smoother_has_the_links_of_consensus():
    rows, values = unit(np.random.default_rng(0).normal(size=(60, 8))), np.random.default_rng(1).normal(size=(60, 2))
    graph, expected = mutual_neighbours(rows[:0], rows, 20), values
    for _ in range(10):
        expected = (1 - 0.8 * graph.weights.sum(axis=1, keepdims=True)) * values + 0.8 * graph.votes(
            values[:0], expected
        )
    np.testing.assert_allclose(smoother(rows)(values), expected, atol=1e-4)


def test_the_first_images_to_label_cover_the_uncertain_clusters_and_every_fifth_is_random():
    _, _, target, labels = domains(shift=0, width=30)
    chosen = to_label.choose(target, np.where(labels < 3, 0.5, 0.99))
    assert sorted(labels[row] for row, _ in chosen[:3]) == [0, 1, 2]
    assert len({row for row, _ in chosen}) == len(chosen) == 100
    assert [row for row, reason in chosen if reason == "random"] == [row for row, _ in chosen[4::5]] == [*range(20)]


@pytest.mark.parametrize("images", [0, 1, 5, 7])
def test_a_small_target_is_listed_in_full(images):
    chosen = to_label.choose(np.ones((images, 3)), np.ones(images))
    assert sorted(row for row, _ in chosen) == [*range(images)]
