"""The parts of the package, each against a slow loop, another library or an invariant."""

import jax
import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import Ridge

from tests.methods.test_consensus import domains
from uda_jax.evaluation.scores import scores
from uda_jax.feature_space import fitted, suggestions
from uda_jax.feature_space.arrays import one_hot, unit
from uda_jax.feature_space.class_names import skill
from uda_jax.feature_space.class_statistics import ClassStatistics
from uda_jax.feature_space.estimate import coverage_curve, estimated_accuracy, says_nothing, shift_to_mean
from uda_jax.feature_space.few_labels import corrected
from uda_jax.feature_space.head import tempered
from uda_jax.feature_space.linear import Probe, whitening
from uda_jax.feature_space.neighbours import mutual_neighbours, within_target


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_the_centred_probe_is_ridge_regression_on_centred_domains():
    source, labels, target, _ = domains()
    centred = [unit(rows - rows.mean(axis=0)) for rows in (source, target)]
    expected = Ridge(1.0, fit_intercept=False).fit(centred[0], np.eye(6)[labels] - 1 / 6).predict(centred[1]) + 1 / 6
    np.testing.assert_allclose(Probe.fit(source, one_hot(labels, 6)).centred(target), expected, atol=1e-4)


def test_whitened_rows_have_unit_covariance():
    rows = random(500, 6) @ random(6, 6)
    np.testing.assert_allclose(np.cov((rows @ whitening(np.cov(rows.T), 0)).T), np.eye(6), atol=0.01)


def test_numpy_and_jax_find_the_same_graph():
    source, target = unit(random(300, 8)), unit(random(270, 8))
    found, expected = (
        mutual_neighbours(source, target, 7),
        jax.jit(mutual_neighbours, static_argnums=2)(source, target, 7),
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    np.testing.assert_allclose(found.votes(source, target), expected.votes(source, target), atol=1e-5)


def test_smoothing_keeps_a_constant_and_stays_within_clusters():
    labels = np.arange(90) % 3
    graph = within_target(unit(10 * one_hot(labels, 8) + random(90, 8)))
    np.testing.assert_allclose(graph.smoothed(one_hot(labels, 3)), one_hot(labels, 3), atol=1e-5)
    assert graph.smoothed(random(90, 1)).std() < 0.8 * random(90, 1).std()


def test_a_label_is_passed_on_to_its_cluster_alone():
    labels = np.arange(90) % 3
    guess, known = one_hot(np.array([1, 1, 2])[labels], 3), one_hot(labels[:6], 3)
    found = corrected([guess], 10 * one_hot(labels, 8) + random(90, 8), np.arange(6), known, fitted.NUMBERS)
    np.testing.assert_array_equal(found.probabilities.argmax(axis=1), labels)
    np.testing.assert_array_equal(found.left_out.argmax(axis=1), labels[:6])


@pytest.mark.parametrize("scale", [1e-3, 1, 300])
def test_tempering_keeps_the_order_and_gives_the_best_class_its_odds(scale):
    logits, log_odds = scale * random(50, 6), np.linspace(-1, 8, 50, dtype=np.float32)
    found = tempered(logits, log_odds)
    assert (np.diff(np.take_along_axis(found, logits.argsort(axis=1), axis=1)) >= 0).all()
    np.testing.assert_allclose(found.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(found.max(axis=1), special.expit(log_odds), atol=5e-3)


def test_tied_logits_give_finite_probabilities():
    found = tempered(np.float32([[0] * 6, [3, 3, 0, 0, 0, 0]]), np.float32([2, 2]))
    np.testing.assert_allclose(found[0], 1 / 6, atol=1e-6)
    assert found[1, 0] == found[1, 1] > found[1, 2] >= 0


def test_the_odds_can_be_shifted_to_any_mean():
    assert special.expit(random(40) + shift_to_mean(random(40), 0.7)).mean() == pytest.approx(0.7, abs=1e-4)


def test_a_range_allows_for_chance_and_for_the_deviation_in_each_direction():
    assert estimated_accuracy(np.full(96, 0.5), np.zeros(2))["interval"] == pytest.approx(
        [0.5 - 10 / 96, 0.5 + 10 / 96]
    )
    many = estimated_accuracy(np.full(10**6, 0.5), np.array([0.8, 0.5]))
    assert many["interval"] == pytest.approx([0.1, 0.75], abs=1e-3)
    assert says_nothing(many)


def test_skill_is_0_for_one_constant_answer_however_frequent_that_class_is():
    known = np.eye(3)[[0] * 8 + [1, 2]]
    assert [float(skill(labels, known)) for labels in (np.eye(3)[[0] * 10], known)] == pytest.approx([0, 1], abs=1e-6)


def test_the_coverage_curve_begins_with_the_surest_image():
    assert coverage_curve(np.array([0.2, 0.9, 0.5]), np.array([False, True, False])).tolist() == [1, 1 / 2, 1 / 3]


def test_the_first_images_to_label_cover_the_uncertain_clusters_and_every_fifth_is_random():
    _, _, target, labels = domains(shift=0, width=30)
    chosen = suggestions.choose(target, np.where(labels < 3, 0.5, 0.99), target[:0])
    assert sorted(labels[row] for row, _ in chosen[:3]) == [0, 1, 2]
    assert len({row for row, _ in chosen}) == len(chosen) == 100
    assert [row for row, reason in chosen if reason == "random"] == [row for row, _ in chosen[4::5]] == [*range(20)]


@pytest.mark.parametrize("images", [0, 1, 5, 7])
def test_a_small_target_is_listed_in_full(images):
    chosen = suggestions.choose(np.ones((images, 3)), np.ones(images), np.ones((0, 3)))
    assert sorted(row for row, _ in chosen) == [*range(images)]


def test_the_h_score_is_the_harmonic_mean_over_shared_classes_and_unknown_images():
    labels, predicted = np.array([0, 0, 0, 1, 3, 3, 3, 3]), np.array([0, 0, 0, 3, 3, 2, 2, 2])
    found = scores(predicted, labels, ["a", "b", "absent", "unknown"], has_unknown=True)
    assert (found["known_accuracy"], found["unknown_recall"], found["h_score"]) == pytest.approx((0.5, 0.25, 1 / 3))
    closed = scores(predicted[:4], labels[:4], ["a", "b", "absent", "unknown"], has_unknown=True)
    assert (closed["known_accuracy"], closed["unknown_recall"], closed["h_score"]) == (0.5, None, None)


def test_stand_ins_have_the_classes_counts_means_and_covariance():
    random, labels = np.random.default_rng(0), np.repeat([0, 2], [3000, 1000])
    rows = (random.normal(size=(4000, 200)) * np.geomspace(3, 0.1, 200)) @ np.linalg.qr(random.normal(size=(200, 200)))[
        0
    ]
    drawn, its_labels = ClassStatistics.of(rows + labels[:, None], labels, 3).drawn(seed=0)
    assert np.bincount(its_labels).tolist() == [3000, 0, 1000]
    np.testing.assert_allclose(drawn[its_labels == 2].mean(axis=0), rows[labels == 2].mean(axis=0) + 2, atol=1e-4)
    np.testing.assert_allclose(np.cov((drawn - its_labels[:, None]).T), np.cov(rows.T), atol=0.15)


def test_the_source_and_the_latest_four_targets_are_remembered():
    statistics = ClassStatistics.of(np.zeros((2, 3)), np.arange(2), 2)
    for number in range(1, 7):
        statistics = statistics.with_target(np.full((2, 3), number), np.arange(2))
    assert statistics.means[:, 0, 0].tolist() == [0, 3, 4, 5, 6]


def test_shared_statistics_hide_a_class_of_one_image_and_keep_the_others():
    rows, labels = random(41, 30), np.repeat([0, 1, 2], [20, 20, 1])
    stored = ClassStatistics.of(rows, labels, 3)
    shared = stored.without_single_images()
    np.testing.assert_array_equal(shared.means[0, :2], stored.means[0, :2])
    assert np.linalg.norm(shared.means[0, 2] - rows[40]) > 0.6 * np.linalg.norm(rows[40])
