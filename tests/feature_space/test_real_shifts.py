"""The shipped numbers on DINOv2's features of real shifts. They were fitted on these datasets, so this is no benchmark.

The expected figures change only if the rule does, or if its numbers are fitted again.
"""

import json
import os
import subprocess
import sys

import filelock
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.support import SHARED_DATA, hub_weights_or_skip
from uda_jax.feature_space import adapt, fitted
from uda_jax.feature_space.arrays import one_hot
from uda_jax.feature_space.linear import Probe

pytestmark = pytest.mark.skipif(not (SHARED_DATA / "pairs").is_dir(), reason=f"needs {SHARED_DATA}/pairs")

PAIRS = {"fruit": ("studio", "shop"), "solar": ("poly", "mono"), "corn": ("lab", "field")}
EXTRACT = """
import json, sys, numpy, uda_jax
numpy.save(sys.argv[1], uda_jax.extract_features(json.load(sys.stdin), config={"train.precision": "float32"}))
"""
# The accuracy, the estimate, its range, and the standard deviation of the confidence.
EXPECTED = {
    "fruit": [0.93, 0.745, 0.567, 0.955, 0.124],
    "solar": [0.87, 0.924, 0.814, 1.0, 0.065],
    "corn": [0.482, 0.589, 0.383, 0.83, 0.146],
}


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    """Every fourth image of each domain. A process of its own extracts them, because here XLA does not optimise."""
    hub_weights_or_skip("facebook/dinov2-small")
    folders = [SHARED_DATA / "pairs" / name / domain for name, pair in PAIRS.items() for domain in pair]
    files = [sorted(folder.glob("*/*"))[::4] for folder in folders]
    shared = tmp_path_factory.getbasetemp()
    path = (shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / "real_shifts.npy"
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            names = json.dumps([str(file) for each in files for file in each])
            environment = os.environ | {"XLA_FLAGS": "", "UDA_JAX_CACHE": str(tmp_path_factory.mktemp("cache"))}
            subprocess.run([sys.executable, "-c", EXTRACT, path], input=names, text=True, check=True, env=environment)
    rows = np.split(np.load(path), np.cumsum([len(each) for each in files])[:-1])
    labels = [np.unique([file.parent.name for file in each], return_inverse=True)[1] for each in files]
    return {name: (rows[2 * n], labels[2 * n], rows[2 * n + 1], labels[2 * n + 1]) for n, name in enumerate(PAIRS)}


def figures(task):
    adapted = adapt(*task[:3])
    estimate, accuracy = adapted.estimated_accuracy, np.mean(adapted.probabilities.argmax(axis=1) == task[3])
    return np.array([accuracy, estimate["value"], *estimate["interval"], adapted.probabilities.max(axis=1).std()])


def are_as_expected(tasks):
    return all(
        np.allclose(figures(tasks[name]), EXPECTED[name], atol=[0.02, 0.01, 0.012, 0.012, 0.006]) for name in PAIRS
    )


def test_the_accuracy_and_the_estimate_are_what_they_were(tasks):
    assert are_as_expected(tasks), {name: figures(task).round(3).tolist() for name, task in tasks.items()}


@pytest.mark.parametrize("name", ["accuracy", "margins", "deviation"])
def test_halving_or_doubling_a_number_of_the_calibration_is_noticed(tasks, monkeypatch, name):
    numbers = np.array(fitted.NUMBERS[name])
    for position in np.flatnonzero(np.abs(numbers) > 0.2):
        for factor in (0.5, 2):
            monkeypatch.setitem(fitted.NUMBERS, name, numbers * factor ** (np.arange(len(numbers)) == position))
            assert not are_as_expected(tasks), (position, factor)


@pytest.mark.parametrize(("name", "is_uncertain"), [("fruit", False), ("solar", False), ("corn", True)])
def test_it_is_not_much_worse_than_not_adapting_and_says_how_sure_it_is(tasks, name, is_uncertain):
    source, source_labels, target, labels = tasks[name]
    accuracy, _, low, high, _ = figures(tasks[name])
    unadapted = Probe.fit(source, one_hot(source_labels, source_labels.max() + 1)).plain(target).argmax(axis=1)
    assert np.mean(unadapted == labels) <= accuracy + 0.04  # That is four images.
    assert low <= accuracy <= high
    assert adapt(source, source_labels, target).is_uncertain == is_uncertain


def test_the_confidence_ranks_the_predictions_and_is_calibrated(tasks):
    found = np.concatenate([adapt(*task[:3]).probabilities.max(axis=1) for task in tasks.values()])
    right = np.concatenate([adapt(*task[:3]).probabilities.argmax(axis=1) == task[3] for task in tasks.values()])
    assert roc_auc_score(right, found) > 0.68
    assert np.abs(np.bincount(np.int32(5 * found), found - right)).sum() / len(right) < 0.13


def test_each_decision_is_reached(tasks):
    source, source_labels, target, _ = tasks["fruit"]
    fitting, same = (source[::2], source_labels[::2]), source[1::2]
    moved = same + 2 * source.std(axis=0) * np.random.default_rng(0).normal(size=source.shape[1])
    found = [adapt(*fitting, rows).decision.candidate for rows in (same, moved, target)]
    assert found == ["source_only", "centred", "consensus"]


def test_a_target_of_one_class_is_not_split(tasks):
    source, source_labels, target, labels = tasks["fruit"]
    adapted = [adapt(source, source_labels, target[labels == label]) for label in range(10)]
    assert "dominant_class" in {outcome.decision.candidate for outcome in adapted}
    assert (
        np.mean([np.mean(outcome.probabilities.argmax(axis=1) == label) for label, outcome in enumerate(adapted)]) > 0.6
    )


def test_images_of_another_dataset_are_rejected_and_few_others(tasks):
    source, source_labels, target, _ = tasks["fruit"]
    found = adapt(source, source_labels, np.vstack([tasks["solar"][0][:40], target]), unknown_classes=True)
    rejected = found.probabilities.argmax(axis=1) == 10
    assert (rejected[:40].mean() > 0.9, rejected[40:].mean() < 0.1) == (True, True)


def test_thirty_labels_mend_a_hard_task(tasks):
    source, source_labels, target, labels = tasks["corn"]
    given = np.random.default_rng(0).permutation(len(labels)) < 30
    options = {}, {"labelled": target[given], "labels": labels[given]}
    before, after = (adapt(source, source_labels, target, **option).probabilities.argmax(axis=1) for option in options)
    assert np.mean((after == labels)[~given]) > np.mean((before == labels)[~given]) + 0.03
