"""The public function, on any features."""

import doctest

import jax
import numpy as np
import pytest

from tests.feature_space.support import blobs
from uda_jax import InputError
from uda_jax.feature_space import adapt, interface, scaling
from uda_jax.feature_space.adaptation import label_target
from uda_jax.feature_space.features import Features

LABELS = np.arange(300) % 5


def domains():
    random = np.random.default_rng(0)
    means, shift = 0.5 * random.normal(size=(5, 64)), 0.6 * random.normal(size=64)
    return [np.float32(means[LABELS] + offset + random.normal(size=(300, 64))) for offset in (0, shift)]


def predicted(*arguments, **options):
    return adapt(*arguments, **options).probabilities.argmax(axis=1)


def with_cells(rows, cells, value):
    rows = rows.copy()
    rows[cells] = value
    return rows


def test_the_example_runs():
    assert doctest.testmod(interface) == (0, 6)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows * np.r_[1000, np.ones(63)],
        lambda rows: rows * np.geomspace(1e-6, 1e6, 64),
        lambda rows: rows + 1e4,
        lambda rows: rows * 1e-12,
        lambda rows: rows * 1e25,
        lambda rows: np.pad(rows, ((0, 0), (0, 200)), constant_values=7),
        lambda rows: with_cells(rows, np.s_[0], -9999),
        lambda rows: with_cells(rows, np.s_[:15], -1e30),
        lambda rows: with_cells(rows, (np.arange(15), np.arange(15)), -9999),
    ],
    ids=[
        "one unit",
        "all units",
        "offset",
        "tiny",
        "huge",
        "constants",
        "missing row",
        "missing rows",
        "missing cells",
    ],
)
def test_units_offsets_and_missing_values_cost_no_accuracy(change):
    source, target = domains()
    assert np.mean((predicted(change(source), LABELS, change(target)) == LABELS)[15:]) > 0.96


@pytest.mark.parametrize("scale", [0, 1], ids=["zeros", "noise"])
def test_a_target_with_nothing_of_the_classes_is_uncertain_down_to_a_guess(scale):
    adapted = adapt(domains()[0], LABELS, scale * np.random.default_rng(2).normal(size=(300, 64)))
    assert adapted.is_uncertain
    assert adapted.estimated_accuracy["interval"][0] < 0.3


def test_the_classifier_gives_the_same_under_jit_and_labels_new_rows():
    source, target = domains()
    adapted = adapt(source, LABELS, target[:200])
    found = jax.jit(lambda classifier, rows: classifier(rows))(adapted.classifier, target)
    np.testing.assert_allclose(found[:200], adapted.probabilities, atol=1e-4)
    assert np.mean(found[200:].argmax(axis=1) == LABELS[200:]) > 0.93


def test_a_round_of_training_gets_the_same_labels():
    source, target = domains()
    features = Features(source, LABELS, target[10:], target[:10], LABELS[:10], 5)
    traced = jax.jit(lambda rows: label_target(features._replace(source=rows[0], target=rows[1]))[0])
    found = traced((source, target[10:]))
    np.testing.assert_allclose(found, label_target(features)[0], atol=2e-3)
    expected = predicted(source, LABELS, target[10:], labelled=target[:10], labels=LABELS[:10])
    assert np.mean(found.argmax(axis=1) == expected) > 0.99


def test_very_wide_features_and_more_rows_than_are_labelled_together(monkeypatch):
    monkeypatch.setattr(scaling, "_MOST_WIDTH", 40)
    monkeypatch.setattr(interface, "MOST_IMAGES", 70)
    (source, known), (target, labels) = blobs(range(5), 0), blobs(range(5), 1, shift=2)
    order = labels.argsort()
    np.testing.assert_array_equal(predicted(source, known, target[order]), labels[order])
    scaling._projection.cache_clear()


def test_a_prior_is_followed_and_can_rule_out_a_class():
    source, target = domains()
    assert set(predicted(source, LABELS, target, prior=[1, 1, 0, 1, 1])) == {0, 1, 3, 4}
    rows = np.flatnonzero((LABELS == 0) | (np.arange(300) < 10))
    assert np.mean(predicted(source, LABELS, target[rows], prior=[30, 1, 1, 1, 1]) == LABELS[rows]) > 0.95


@pytest.mark.parametrize(
    "classes",
    [
        range(5),
        range(9),
        range(2),
        pytest.param(
            [0, 1, 2, 7, 8, 9],
            marks=pytest.mark.xfail(strict=True, reason="An absent source class takes one of the unknown classes."),
        ),
    ],
    ids=["closed", "open", "partial", "universal"],
)
def test_one_setting_serves_every_kind_of_target_and_new_images_of_it(classes):
    adapted = adapt(*blobs(range(5), 0), blobs(classes, 1, shift=2)[0], unknown_classes=True)
    for seed in (1, 2):
        rows, labels = blobs(classes, seed, shift=2)
        assert np.mean(adapted.classifier(rows).argmax(axis=1) == labels.clip(max=5)) > 0.97


def test_a_class_that_appears_only_later_is_rejected_and_a_source_class_is_not():
    adapted = adapt(*blobs(range(5), 0), blobs(range(4), 1, shift=1)[0], unknown_classes=True)
    later, labels = blobs([4, 20], 2, shift=1)
    assert np.mean(adapted.classifier(later).argmax(axis=1) == labels.clip(max=5)) > 0.9


def test_a_few_labels_overrule_the_source_for_their_whole_cluster():
    target, labels = blobs(range(7), 1)
    given = np.concatenate([np.flatnonzero(labels == label)[:2] for label in (0, 6, 2, 5)])
    options = {"labelled": target[given], "labels": [5, 5, 1, 1, 3, 3, 5, 5], "unknown_classes": True}
    found = predicted(*blobs(range(5), 0), target, **options)
    assert [np.bincount(found[labels == label]).argmax() for label in range(7)] == [5, 1, 3, 3, 4, 5, 1]


def test_labels_pull_an_estimate_towards_the_truth():
    (source, known), (target, labels) = blobs(range(5), 0), blobs(range(5), 1, shift=1, each=80)
    labels = np.where(np.arange(400) % 3, labels, np.random.default_rng(0).integers(5, size=400))
    before, after = (
        adapt(source, known, target[200:]),
        adapt(source, known, target[200:], labelled=target[:200], labels=labels[:200]),
    )
    errors = [
        abs(adapted.estimated_accuracy["value"] - np.mean(adapted.probabilities.argmax(axis=1) == labels[200:]))
        for adapted in (before, after)
    ]
    assert errors[1] < errors[0] - 0.1


@pytest.mark.parametrize("unknown_classes", [False, True])
@pytest.mark.parametrize(("classes", "width", "images"), [(2, 1, 1), (9, 2, 3), (3, 100, 5)])
def test_odd_sizes_and_identical_images_give_probabilities(classes, width, images, unknown_classes):
    for rows in (np.random.default_rng(0).normal(size=(18 + images, width)), np.ones((18 + images, width))):
        for labels in ({}, {"labelled": rows[18:19], "labels": [classes - 1 + unknown_classes]}):
            adapted = adapt(rows[:18], np.arange(18) % classes, rows[18:], unknown_classes=unknown_classes, **labels)
            np.testing.assert_allclose(adapted.probabilities.sum(axis=1), 1, atol=1e-5)
            assert np.isfinite(adapted.estimated_accuracy["interval"]).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": np.zeros((5, 3))}, r"target is float64\[5, 3\]. Give numbers as \[targets, 64\]"),
        ({"target": np.full((5, 64), np.nan)}, "not finite"),
        ({"source_labels": LABELS - 1}, "class numbers from 0"),
        ({"source_labels": LABELS.astype(str)}, "Give numbers"),
        ({"source_labels": 0 * LABELS}, "only one class"),
        ({"labels": [1]}, "Give both"),
        ({"labelled": np.zeros((1, 64)), "labels": [5]}, "from 0 to 4"),
        ({"prior": [1, 2]}, r"\[5\]"),
        ({"prior": [0] * 5}, "only zeros"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    source, target = domains()
    with pytest.raises(InputError, match=message):
        adapt(**{"source": source, "source_labels": LABELS, "target": target} | changes)
