"""Consensus, on features whose classes are known."""

import functools

import jax
import numpy as np
import pytest

from tests.methods.support import LABELS, Bench
from uda_jax.feature_space import neighbours
from uda_jax.methods import voting

CLASSES = 6
EVEN = np.full(CLASSES, 1 / CLASSES, np.float32)


def domains(counts=(30,) * CLASSES, shift=5.0, width=12, seed=0):
    """Blobs. The shift moves the whole target towards class 0, and in a direction that no class has."""
    random = np.random.default_rng(seed)
    source_labels, labels = np.arange(120) % CLASSES, random.permutation(np.repeat(np.arange(CLASSES), counts))
    source, target = (
        4 * np.eye(width)[classes] + random.normal(0, 0.6, (len(classes), width)) for classes in (source_labels, labels)
    )
    return source, source_labels, target + shift * (0.7 * np.eye(width)[0] + np.eye(width)[-1]), labels


@jax.jit
def voted(source, source_labels, target, prior=EVEN):
    source, target = voting.common_space(source, target)
    graph, known = neighbours.mutual_neighbours(source, target, 10), jax.nn.one_hot(source_labels, CLASSES)
    return voting.probabilities(source, known, target, graph, prior, 0.3), graph.separation


@pytest.mark.parametrize("counts", [(30,) * 6, (70, 45, 28, 19, 11, 7), (45, 0, 45, 45, 0, 45)])
def test_the_votes_undo_a_shift_however_frequent_the_classes_are(counts):
    source, source_labels, target, labels = domains(counts)
    guess, separation = voted(source, source_labels, target)
    assert np.mean(target[:, :CLASSES].argmax(axis=1) == labels) < 0.9  # The source's best rule.
    assert np.mean(guess.argmax(axis=1) == labels) > 0.98
    assert separation > 4


@pytest.mark.parametrize("counts", [(30,) * 6, (45, 0, 45, 45, 0, 45)])
def test_domains_without_a_shift_are_seen_to_mix(counts):
    assert 0.7 < voted(*domains(counts, shift=0)[:3])[1] < 2


def test_a_class_that_the_prior_rules_out_gets_no_image():
    guess, _ = voted(*domains()[:3], np.float32([0.2, 0.2, 0, 0.2, 0.2, 0.2]))
    assert set(guess.argmax(axis=1).tolist()) == {0, 1, 3, 4, 5}


def test_identical_images_give_finite_votes():
    source, source_labels, target, _ = domains()
    assert all(np.isfinite(values).all() for values in voted(np.ones_like(source), source_labels, np.ones_like(target)))


@pytest.mark.full
@pytest.mark.parametrize("counts", [(30,) * 6, (0, 1, 0, 0, 0, 0)])
def test_wide_features_more_images_than_candidates_and_a_lone_image(monkeypatch, counts):
    monkeypatch.setattr(neighbours, "_MOST_CANDIDATES", 100)
    monkeypatch.setattr(voting, "_WIDTH", 16)
    source, source_labels, target, labels = domains(counts, shift=2.0, width=40)
    assert np.mean(voted(source, source_labels, target)[0].argmax(axis=1) == labels) > 0.98


def test_the_linear_vote_is_a_regression_that_leaves_the_image_out():
    source, source_labels, target, labels = domains((2,) * CLASSES)
    answers = np.eye(CLASSES)[np.concatenate([source_labels, labels])]
    votes = jax.jit(lambda: voting._linear_vote(source, answers[:120], target)(answers[120:]))()
    rows = np.pad(np.concatenate([source, target]), ((0, 0), (0, 1)), constant_values=voting._INTERCEPT)
    others, known = np.delete(rows, 125, axis=0), np.delete(answers, 125, axis=0)
    weights = np.linalg.solve(others.T @ others + voting._RIDGE * np.eye(13), others.T @ known)
    np.testing.assert_allclose(votes[5], rows[125] @ weights, atol=1e-3)


def test_a_link_weighs_by_the_worse_of_its_two_ranks():
    angles = np.float32([0, 1.0, 0.1, 0.3])
    rows = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    graph = jax.jit(functools.partial(neighbours.mutual_neighbours, count=2))(rows[:2], rows[2:])
    np.testing.assert_array_equal(graph.ends, [[0, 3], [2, 0]])
    np.testing.assert_allclose(graph.weights, np.array([[1, 1 / 2], [1 / 2, 1 / 2]]) / 1.5, rtol=1e-6)


@pytest.mark.full
def test_the_target_trains_on_its_votes_only_if_it_lies_apart():
    for gated in (True, False):
        bench = Bench("consensus", consensus__gated=gated)
        kept, metrics = bench.begin_round(), bench.step()
        assert np.mean(kept["pseudo_labels"] == LABELS) > 0.7
        assert kept["trust"] == (not gated)
        assert metrics["loss"] == pytest.approx(metrics["cross_entropy"] + (not gated) * metrics["pseudo_labels"])


@pytest.mark.full
def test_without_trust_a_step_is_that_of_source_only():
    ours, baseline = (Bench(method, model__bottleneck=8) for method in ("consensus", "source_only"))
    ours.state = ours.state.replace(params={"consensus": baseline.state.params["source_only"]})
    for bench in (ours, baseline):
        bench.step()
    for found, expected in zip(
        *(jax.tree.leaves((bench.params, bench.state.batch_stats)) for bench in (ours, baseline)), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-6)
