"""What uda-jax promises: it adapts, target labels never reach training, and a resumed run equals an unbroken one.

These tests are quick enough for CI. `benchmarks/planted_faults.py` breaks each promise, and checks that they notice.
"""

import functools
import json
import shutil

import numpy as np
import pytest
from scipy import ndimage
from sklearn.datasets import load_digits

import uda_jax
from tests.support import assert_same_bits, assert_same_run, checkpoint_steps, read_checkpoint, train_in_own_loop


@functools.cache
def shifted_digits():
    """Real digits, as rows of pixels. The target's are moved by less than a pixel, which batch norm cannot undo."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 8, 8)
    moved = ndimage.shift(images[1:1600:2], (0, 0.4, 0.7), order=1)
    return images[:1600:2].reshape(-1, 64), labels[:1600:2], moved.reshape(-1, 64), labels[1:1600:2]


def accuracy(method, changes):
    source, labels, target, answers = shifted_digits()
    config = {"method": method, "model.discriminator": 64, "model.bottleneck": 64}
    config |= {"train.steps": 600, "train.batch_size": 64, "train.learning_rate": 0.05}
    state, _ = train_in_own_loop(config | changes, source, labels, target)
    return np.mean(state.predict(target).logits.argmax(axis=1) == answers)


def test_scda_adapts_and_pdd_adds_to_that():
    with_pdd, without = (accuracy("scda", {"scda.pdd_weight": weight}) for weight in (1.0, 0.0))
    assert with_pdd > without + 0.03
    assert with_pdd > accuracy("source_only", {}) + 0.3


def test_pfan_adapts_through_its_prototype_alignment():
    with_apa, without = (accuracy("pfan", {"pfan.alignment_weight": weight}) for weight in (1.0, 0.0))
    assert with_apa > without + 0.08


@pytest.fixture(params=["scda", pytest.param("pfan+fixmatch", marks=pytest.mark.full)])
def run(request, tmp_path):
    """Trains on the digits for some steps, given the target's labels or None, and returns the workdir."""
    source, labels, target, _ = (array[:90] for array in shifted_digits())
    np.savez(tmp_path / "source.npz", features=source, labels=labels)

    def run(name, target_labels):
        np.savez(tmp_path / "target.npz", features=target, **{} if target_labels is None else {"labels": target_labels})
        config = {"method": request.param, "pfan.rounds": 2, "model.discriminator": 16, "model.bottleneck": 16}
        config |= {f"data.{role}": str(tmp_path / f"{role}.npz") for role in ("source", "target")}
        config |= {"train.steps": 12, "train.log_every": 2, "train.eval_every": 4, "train.checkpoint_every": 8}
        uda_jax.train_and_evaluate(config | {"train.report": False, "train.validator": "bnm"}, tmp_path / name)
        return tmp_path / name

    return run


def test_target_labels_change_nothing_but_the_scores(run):
    answers = shifted_digits()[3][:90]
    runs = run("right", answers), run("shuffled", np.random.default_rng(0).permutation(answers)), run("none", None)
    right, shuffled, unlabelled = (json.loads((workdir / "result.json").read_text()) for workdir in runs)
    assert right["accuracy"] != shuffled["accuracy"]
    assert right["selection"] == shuffled["selection"] == unlabelled["selection"]
    for workdir in runs[1:]:
        assert_same_bits(read_checkpoint(workdir), read_checkpoint(runs[0]))


def test_a_resumed_run_equals_an_unbroken_one_to_the_bit(run, tmp_path):
    unbroken = run("unbroken", None)
    shutil.copytree(unbroken, tmp_path / "resumed", ignore=shutil.ignore_patterns("12", "result.json"))
    assert checkpoint_steps(tmp_path / "resumed") == [8]
    assert_same_run(run("resumed", None), unbroken)
