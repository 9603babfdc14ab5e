"""Telling unknown classes from known ones, on features whose classes are known."""

import numpy as np
import pytest

from uda_jax.evaluation.feature_space import Features
from uda_jax.evaluation.rejection import fit_rejector, suspicion_of, unknown_warnings
from uda_jax.evaluation.scores import scores

WIDTH = 48


def blobs(classes, seed, shift=0.0, apart=4.0, each=30):
    """Classes 0 to 4 are the source's. All images share a large mean, as a backbone's features do."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.repeat(classes, each))
    rows = apart * np.eye(WIDTH)[labels] + random.normal(0, 0.4, (len(labels), WIDTH))
    return np.float32(rows + 5 * np.eye(WIDTH)[-1] + shift * np.eye(WIDTH)[-2]), labels


def sample(target, labelled=None, **source):
    labelled, labels = labelled or (target[:0], np.zeros(0, int))
    return Features(*blobs(range(5), 0, **source), target, labelled, labels, 5)


def rejector_for(features):
    suspicion = suspicion_of(features, None)
    return fit_rejector(features, suspicion.unknown, suspicion.centre)


@pytest.mark.parametrize(
    "classes", [range(5), range(9), range(2), [0, 1, 2, 7, 8, 9]], ids=["closed", "open", "partial", "universal"]
)
def test_one_setting_serves_every_kind_of_target_and_new_images_of_it(classes):
    target, labels = blobs(classes, 1, shift=2)
    rejector, (new, new_labels) = rejector_for(sample(target)), blobs(classes, 2, shift=2)
    np.testing.assert_array_equal(rejector.probability(target) > 0.5, labels >= 5)
    np.testing.assert_array_equal(rejector.probability(new) > 0.5, new_labels >= 5)
    assert len(unknown_warnings(sample(target), None)) == (max(classes) >= 5)
    presence = suspicion_of(sample(target), None).presence
    np.testing.assert_array_equal(presence > 0.05, np.isin(range(5), classes))


def test_a_class_that_appears_only_later_is_rejected_and_a_source_class_is_not():
    rejector = rejector_for(sample(blobs(range(4), 1, shift=1)[0]))
    later, labels = blobs([4, 20], 2, shift=1)
    np.testing.assert_array_equal(rejector.probability(later) > 0.5, labels == 20)


def test_where_classes_differ_in_details_only_foreign_images_are_rejected():
    target = np.concatenate([blobs(range(5), 1, shift=1, apart=0.5)[0], -blobs([9], 2)[0]])
    found = rejector_for(sample(target, apart=0.5)).probability(target) > 0.5
    np.testing.assert_array_equal(found, np.arange(180) >= 150)


def test_a_few_labels_overrule_the_scores_for_their_whole_cluster():
    target, labels = blobs(range(7), 1)
    given = np.concatenate([np.flatnonzero(labels == 0)[:2], np.flatnonzero(labels == 6)[:2]])
    found = rejector_for(sample(target, (target[given], np.array([5, 5, 1, 1])))).probability(target) > 0.5
    assert [round(found[labels == label].mean()) for label in range(7)] == [1, 0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(("width", "images"), [(1, 1), (2, 3), (2100, 5)])
def test_odd_sizes_and_identical_images_give_probabilities(width, images):
    for rows in (np.random.default_rng(0).normal(size=(18 + images, width)), np.ones((18 + images, width))):
        source, target = np.split(np.float32(rows), [18])
        found = rejector_for(Features(source, np.arange(18) % 3, target, target[:0], np.zeros(0, int), 3))
        assert ((found.probability(target) >= 0) & (found.probability(target) <= 1)).all()


def test_the_h_score_is_the_harmonic_mean_over_shared_classes_and_unknown_images():
    labels, predicted = np.array([0, 0, 0, 1, 3, 3, 3, 3]), np.array([0, 0, 0, 3, 3, 2, 2, 2])
    found = scores(predicted, labels, ["a", "b", "absent", "unknown"], has_unknown=True)
    assert (found["known_accuracy"], found["unknown_recall"], found["h_score"]) == pytest.approx((0.5, 0.25, 1 / 3))
    closed = scores(predicted[:4], labels[:4], ["a", "b", "absent", "unknown"], has_unknown=True)
    assert (closed["known_accuracy"], closed["unknown_recall"], closed["h_score"]) == (0.5, None, None)
