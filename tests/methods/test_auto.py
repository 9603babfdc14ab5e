"""Whole runs of `auto`, and the warnings that come from the features."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.methods.test_consensus import CLASSES, domains
from tests.support import contents, read_predictions
from tests.training.test_every_method import assert_it_predicts_exports_and_explains
from uda_jax import feature_space, load, train_and_evaluate
from uda_jax.evaluation.summary import lines_of
from uda_jax.feature_space import fitted
from uda_jax.feature_space.features import Features
from uda_jax.inference.model_file import read_model
from uda_jax.main import main
from uda_jax.results.warnings import harm_warnings

full = pytest.mark.full


def fine_grained():
    """Two classes that differ a little. The target falls into two clusters that have nothing to do with them."""
    random, axes = np.random.default_rng(0), np.eye(40)
    source_labels, labels, clusters = random.integers(2, size=(3, 200))
    source, target = (
        8 * axes[0] + np.outer(2 * classes - 1, 0.5 * axes[1]) + random.normal(0, 0.4, (200, 40))
        for classes in (source_labels, labels)
    )
    target += np.outer(2 * clusters - 1, 3 * axes[2] + 0.2 * axes[1]) + 0.3 * axes[1] + 0.2 * axes[3:].sum(axis=0)
    return source, source_labels, target, labels


def run(tmp_path, features, method="auto", prior="", **changes):
    config = {"method": method, "model.bottleneck": 16, "train.steps": 400, "train.report": False}
    config |= {"consensus.rounds": 1, "consensus.neighbours": 10, "data.class_prior": prior}
    for role, (rows, labels) in {"source": features[:2], "target": features[2:]}.items():
        config[f"data.{role}"] = tmp_path / f"{role}.npz"
        np.savez(config[f"data.{role}"], features=rows, labels=labels)
    return train_and_evaluate(config | changes, tmp_path / method)


def kinds(result):
    return [warning["kind"] for warning in result["warnings"]]


def test_on_features_a_run_is_the_public_function_and_trains_nothing(tmp_path):
    *arguments, labels = features = domains()
    result, adapted = run(tmp_path, features), feature_space.adapt(*arguments)
    np.testing.assert_allclose(
        load(tmp_path / "auto").predict(features[2]).probabilities, adapted.probabilities, atol=5e-3
    )
    assert (result["steps"], result["chosen"]["candidate"]) == (0, adapted.decision.candidate)
    assert result["accuracy"]["selected"] == np.mean(adapted.probabilities.argmax(axis=1) == labels) > 0.98
    assert not (tmp_path / "auto" / "checkpoints").exists()
    before = contents(tmp_path / "auto")
    assert run(tmp_path, features, **{"train.steps": 7, "train.extra_steps": 5}) == result
    assert contents(tmp_path / "auto") == before


@pytest.mark.parametrize("name", ["predictions.csv", "model.safetensors"])
def test_a_lost_file_is_rebuilt(tmp_path, name):
    result, predictions = run(tmp_path, domains()), read_predictions(tmp_path / "auto")
    (tmp_path / "auto" / name).unlink()
    assert (run(tmp_path, domains()), read_predictions(tmp_path / "auto")) == (result, predictions)
    assert load(tmp_path / "auto").classes == result["classes"]


def test_a_stored_model_does_not_change_if_the_numbers_are_fitted_again(tmp_path, monkeypatch):
    run(tmp_path, features := domains(), **{"data.unknown_classes": True})
    before = load(tmp_path / "auto").predict(features[2]).probabilities
    monkeypatch.setattr(fitted, "NUMBERS", None)
    np.testing.assert_array_equal(load(tmp_path / "auto").predict(features[2]).probabilities, before)


def test_the_summary_says_what_was_rejected_and_when_there_is_no_estimate(tmp_path):
    result = run(tmp_path, domains(), **{"data.unknown_classes": True})
    assert f"{result['estimated_shares']['unknown']:.0%} of the images were labelled unknown." in lines_of(result)
    wide = "\n".join(lines_of(result | {"estimated_accuracy": {"value": 0.6, "interval": [0.11, 0.98]}}))
    assert "There is no estimate" in wide
    assert "estimated at" not in wide


def test_weak_evidence_gets_the_warning_that_asks_for_labels(tmp_path):
    source, source_labels, target, labels = domains()
    result = run(tmp_path, (source, source_labels, np.random.default_rng(0).normal(size=target.shape), labels))
    assert "to_label.csv" in result["warnings"][kinds(result).index("uncertain")]["message"]


@full
def test_if_the_clusters_are_not_the_classes_consensus_does_harm_and_is_warned_of(tmp_path):
    before, voted, ours = (run(tmp_path, fine_grained(), method) for method in ("source_only", "consensus", "auto"))
    assert voted["accuracy"]["selected"] + 0.05 < before["accuracy"]["selected"] < ours["accuracy"]["selected"] + 0.05
    assert ["harm" in kinds(result) for result in (before, voted, ours)] == [False, True, False]
    assert voted["chosen"] is None


@full
def test_with_a_regulariser_it_trains_on_the_same_rules_labels(tmp_path):
    result = run(tmp_path, domains(), "auto+mcc")
    assert (result["steps"], result["accuracy"]["selected"] > 0.98) == (400, True)


@pytest.mark.parametrize(
    ("method", "prior"), [("auto", ""), ("auto", "0=190,*=2"), pytest.param("consensus", "0=190,*=2", marks=full)]
)
def test_a_target_of_nearly_one_class_keeps_its_rare_images(tmp_path, method, prior):
    result = run(tmp_path, domains((190, 2, 2, 2, 2, 2), shift=1.0, width=40), method, prior)
    assert result["scores"]["balanced_accuracy"] > 0.9


@pytest.mark.parametrize("used_probes", [False, True])
def test_the_harm_warning_tells_swapped_classes_from_right_ones(used_probes):
    source, source_labels, target, labels = domains(shift=2.0)
    features = Features(source, source_labels, target, target[:0], labels[:0], CLASSES)
    found = [
        harm_warnings(features, given, labels, used_probes=used_probes)
        for given in (labels, np.where(labels < 3, (labels + 1) % 3, labels))
    ]
    assert [[warning["kind"] for warning in each] for each in found] == [[], ["harm"]]


def test_an_export_holds_no_images_features_and_statistics_only_on_request(make_config, folders, tmp_path, capsys):
    labelled = next((folders[1] / "red").iterdir())
    (tmp_path / "a.csv").write_text(f"path,label\n{labelled},red\n")
    for path in sorted((folders[0] / "blue").iterdir())[1:]:
        path.unlink()
    changes = {"data__unknown_classes": True, "data__target_labelled": str(tmp_path / "a.csv")}
    train_and_evaluate(make_config(method="auto", model__freeze_backbone=True, **changes), tmp_path / "run")
    lone = read_model(tmp_path / "run").statistics.means[0, 0]
    rows = np.concatenate([load(tmp_path / "run").predict(folder).features for folder in folders])
    for flags in ([], ["--adaptable"]):
        assert main(["export", str(tmp_path / "run"), *flags]) == 0
        arrays = safetensors.numpy.load_file(tmp_path / "run/export/weights.safetensors")
        assert ("memory/means" in arrays) == bool(flags)
        for name, array in arrays.items():
            if name.startswith(("head", "memory")) and len(lone) in array.shape:
                vectors = np.moveaxis(array, array.shape.index(len(lone)), -1).reshape(-1, 1, len(lone))
                assert np.abs(vectors - np.vstack([rows, lone])).max(axis=2).min() > 1e-4, name
    assert_it_predicts_exports_and_explains(tmp_path / "run", folders[1])
    assert main(["export", str(tmp_path / "run"), "--adaptable", "--onnx"]) == 0
    assert main(["adapt", str(tmp_path / "run/export"), f"--input={folders[1]}", f"--output={tmp_path / 'again'}"]) == 0
    assert json.loads((tmp_path / "again/result.json").read_text())["accuracy"]["selected"] > 0.6
