"""`auto`, its probes and the `harm` warning, on features whose classes are known."""

import jax
import numpy as np
import pytest

from tests.evaluation.test_rejection import blobs
from tests.methods.test_consensus import CLASSES, domains
from tests.support import SHARED_DATA, hub_weights_or_skip
from uda_jax import load, train_and_evaluate
from uda_jax.evaluation.harm import harm_warnings
from uda_jax.evaluation.summary import lines_of
from uda_jax.losses.rows import directions
from uda_jax.methods import probes, voting
from uda_jax.methods.dominance import with_strays_returned

full = pytest.mark.full


def fine_grained():
    """Two classes that differ a little. The target falls into two clusters that have nothing to do with them."""
    random, axes = np.random.default_rng(0), np.eye(40)
    source_labels, labels, clusters = random.integers(2, size=(3, 200))
    source, target = (
        8 * axes[0] + np.outer(2 * it - 1, 0.5 * axes[1]) + random.normal(0, 0.4, (200, 40))
        for it in (source_labels, labels)
    )
    target += np.outer(2 * clusters - 1, 3 * axes[2] + 0.2 * axes[1]) + 0.3 * axes[1] + 0.2 * axes[3:].sum(axis=0)
    return source, source_labels, target, labels


def run(tmp_path, features, method="auto", prior=""):
    config = {"method": method, "model.bottleneck": 16, "train.steps": 400, "train.report": False}
    config |= {"consensus.rounds": 1, "consensus.neighbours": 10, "data.class_prior": prior}
    for role, (rows, labels) in {"source": features[:2], "target": features[2:]}.items():
        config[f"data.{role}"] = tmp_path / f"{role}.npz"
        np.savez(config[f"data.{role}"], features=rows, labels=labels)
    return train_and_evaluate(config, tmp_path / method)


def kinds(result):
    return [warning["kind"] for warning in result["warnings"]]


def test_if_the_clusters_are_not_the_classes_it_only_removes_the_shift(tmp_path):
    result = run(tmp_path, fine_grained())
    assert result["chosen"]["candidate"] == "centred"
    assert result["accuracy"]["selected"] > 0.78
    assert not kinds(result)
    assert lines_of(result)[0].startswith("auto chose centred. The target's clusters do not follow the classes")


@full
def test_there_consensus_does_harm_and_gets_the_warning(tmp_path):
    before, after = (run(tmp_path, fine_grained(), method) for method in ("source_only", "consensus"))
    assert after["accuracy"]["selected"] < before["accuracy"]["selected"] - 0.05
    assert ("harm" in kinds(before), "harm" in kinds(after), after["chosen"]) == (False, True, None)


@full
@pytest.mark.parametrize(("shift", "candidate"), [(5.0, "consensus"), (0.0, "source_only")])
def test_it_votes_on_clusters_and_leaves_mixed_domains_alone(tmp_path, shift, candidate):
    result = run(tmp_path, domains(shift=shift))
    assert result["chosen"]["candidate"] == candidate
    assert (result["chosen"]["evidence"]["trust"] > 0) == (shift > 0)
    assert result["accuracy"]["selected"] > 0.98


@full
def test_if_it_adapts_nothing_its_model_is_that_of_source_only(tmp_path):
    features = domains(shift=0)
    for method in ("auto", "source_only"):
        run(tmp_path, features, method)
    found, expected = (load(tmp_path / it).predict(features[2]).probabilities for it in ("auto", "source_only"))
    np.testing.assert_allclose(found, expected, atol=1e-3)


@full
@pytest.mark.parametrize(("method", "prior"), [("auto", ""), ("auto", "0=190,*=2"), ("consensus", "0=190,*=2")])
def test_a_target_of_nearly_one_class_keeps_its_rare_images(tmp_path, method, prior):
    result = run(tmp_path, domains((190, 2, 2, 2, 2, 2), shift=1.0, width=40), method, prior)
    assert method != "auto" or result["chosen"]["evidence"]["one_class_dominates"]
    assert result["scores"]["balanced_accuracy"] > 0.9


@pytest.mark.parametrize(("apart", "returned"), [(4.0, True), (0.3, False)])
def test_strays_return_to_the_dominant_class_only_if_the_source_shows_that_clusters_tell_classes(apart, returned):
    (source, source_labels), (target, _) = blobs(range(3), 0, apart=apart), blobs([0], 1, apart=apart, each=100)
    guess = np.eye(3)[(np.arange(100) < 10).astype(int)]
    found = jax.jit(with_strays_returned)(guess, 0, source, np.eye(3)[source_labels], target).argmax(axis=1)
    assert np.sum(found == 1) <= 3 if returned else np.sum(found == 1) == 10


@full
@pytest.mark.skipif(not (SHARED_DATA / "pairs").is_dir(), reason=f"needs the solar cells in {SHARED_DATA}/pairs")
def test_on_real_solar_cells_it_gains_where_consensus_fails(tmp_path):
    config = {f"data.{role}": SHARED_DATA / "pairs/solar" / it for role, it in (("source", "mono"), ("target", "poly"))}
    config |= {"model.backbone": "dinov2_small", "model.weights": hub_weights_or_skip("facebook/dinov2-small")}
    config |= {"model.freeze_backbone": True, "train.report": False, "train.baseline": True}
    auto, consensus = (train_and_evaluate(config | {"method": it}, tmp_path / it) for it in ("auto", "consensus"))
    assert (auto["gain"]["accuracy"] > 0.05, "harm" in kinds(auto)) == (True, False)
    assert (consensus["gain"]["accuracy"] < -0.1, "harm" in kinds(consensus)) == (True, True)


@pytest.mark.parametrize("counts", [(30,) * 6, (150, 6, 6, 6, 6, 6)])
def test_other_class_shares_are_told_from_a_shift(counts):
    source, source_labels, target, labels = domains(counts, shift=0, width=60)
    target += np.random.default_rng(1).normal(0, 0.25, 60)
    found = jax.jit(probes.linear_probes)(source, np.eye(CLASSES)[source_labels], target)
    np.testing.assert_allclose(found.shares, np.array(counts) / sum(counts), atol=0.12)
    assert np.mean(found.centred.argmax(axis=1) == labels) > 0.98


def test_with_equal_shares_given_the_centred_probe_is_ridge_regression_on_centred_domains():
    from sklearn.linear_model import Ridge

    source, source_labels, target, _ = domains()
    known = np.eye(CLASSES)[source_labels]
    found = jax.jit(probes.linear_probes)(source, known, target, known.mean(axis=0)).centred
    source, target = (directions(directions(it) - directions(it).mean(axis=0)) for it in (source, target))
    expected = Ridge(1.0, fit_intercept=False).fit(source, known - 1 / CLASSES).predict(target) + 1 / CLASSES
    np.testing.assert_allclose(found, expected, atol=1e-4)


@full
@pytest.mark.parametrize(("classes", "width", "images"), [(1, 3, 4), (9, 2, 1), (3, 2100, 5)])
def test_probes_are_finite_for_odd_sizes_and_identical_images(classes, width, images):
    known = np.eye(classes)[np.arange(18) % classes]
    for rows in (np.random.default_rng(0).normal(size=(18 + images, width)), np.ones((18 + images, width))):
        assert all(np.isfinite(it).all() for it in jax.jit(probes.linear_probes)(rows[:18], known, rows[18:]))


def test_only_confident_predictions_count_as_overturned():
    scores = np.array([[0.9, 0.1], [0.2, 0.8], [0.6, 0.4], [0.45, 0.55]])
    found = [float(probes.overturned(scores, np.array(it))) for it in ([0, 1, 1, 0], [1, 1, 0, 1], [1, 0, 0, 1])]
    assert found == [0, 1, 2]


def test_skill_is_0_for_one_constant_answer_however_frequent_that_class_is():
    known = np.eye(3)[[0] * 8 + [1, 2]]
    assert [float(voting.skill(it, known)) for it in (np.eye(3)[[0] * 10], known)] == pytest.approx([0, 1], abs=1e-6)


def test_the_harm_warning_tells_swapped_classes_from_right_ones():
    source, source_labels, target, labels = domains(shift=2.0)
    found = [harm_warnings(source, source_labels, target, it, CLASSES) for it in (labels, np.minimum(labels, 3))]
    assert [[warning["kind"] for warning in each] for each in found] == [[], ["harm"]]
