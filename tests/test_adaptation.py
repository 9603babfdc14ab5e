"""What uda-jax promises: it adapts, target labels never reach training, and a resumed run equals an unbroken one.

CI runs a test of each. `benchmarks/planted_faults.py` breaks each promise, and checks that they notice.
"""

import functools
import json
import shutil

import numpy as np
import pytest
from scipy import ndimage
from sklearn.datasets import load_digits
from uda_jax.configs import base_config

import uda_jax
from tests.support import (
    METHOD_NAMES,
    assert_same_bits,
    assert_same_run,
    checkpoint_steps,
    read_checkpoint,
    train_in_own_loop,
)


@functools.cache
def shifted_digits(moved_by=(0.4, 0.7)):
    """Real digits, as rows of pixels. The target's are moved by less than a pixel, which batch norm cannot undo."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 8, 8)
    moved = ndimage.shift(images[1:1600:2], (0, *moved_by), order=1)
    return images[:1600:2].reshape(-1, 64), labels[:1600:2], moved.reshape(-1, 64), labels[1:1600:2]


def accuracy(method, changes, digits=None):
    source, labels, target, answers = digits or shifted_digits()
    config = {"method": method, "model.discriminator": 64, "model.bottleneck": 64}
    config |= {"train.steps": 600, "train.batch_size": 64, "train.learning_rate": 0.05}
    state, _ = train_in_own_loop(config | changes, source, labels, target)
    return np.mean(state.predict(target).logits.argmax(axis=1) == answers)


def without_its_terms(method):
    return {f"{method}.{key}": 0.0 for key in base_config()[method] if key.endswith("weight")}


def lit_from_the_left():
    source, labels, target, answers = shifted_digits((0, 0))
    return source, labels, target + np.tile(np.float32([0.75, 0.75, 0.5, 0.25, 0, 0, 0, 0]), 8), answers


# Each of these has a test below, but for `fixmatch`, whose view needs colours. It runs the quickstart in test_main.py.
OTHER_SHIFTS = ("source_only", "auto", "mada", "dcan", "tada", "fixmatch")


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=[] if name in ("etd", "mcc") else pytest.mark.full)
        for name in METHOD_NAMES
        if name not in OTHER_SHIFTS
    ],
)
def test_a_method_adapts_by_more_than_batch_norm_does(method):
    """Batch norm adapts a little as soon as it sees the target. So the control has the target, but no term for it."""
    digits = shifted_digits((0.3, 0.5))
    # In the first three, no weight turns adaptation off. Without its terms, `symnets` does not learn the classes.
    control = "mcc" if method in ("adda", "att", "shot", "symnets") else method
    floor = max(accuracy("source_only", {}, digits) + 0.15, accuracy(control, without_its_terms(control), digits))
    assert accuracy(method, {}, digits) > floor + 0.01


@pytest.mark.full
@pytest.mark.parametrize("method", ["auto", "mada"])
def test_a_method_adapts_to_another_light(method):
    changes, digits = {"mada.width": 16}, lit_from_the_left()
    assert accuracy(method, changes, digits) > accuracy("source_only", {}, digits) + 0.05
    if method == "mada":
        assert accuracy(method, changes, digits) > accuracy(method, changes | without_its_terms(method), digits) + 0.02


@pytest.mark.full
@pytest.mark.parametrize("method", ["dcan", "tada"])
def test_a_method_that_needs_feature_maps_adapts_on_images(method):
    source, labels, target, answers = shifted_digits((0.5, 0.9))
    source, target = (rows.reshape(-1, 8, 8, 1).repeat(3, axis=-1) for rows in (source, target))
    network = {"model.backbone": "small_cnn", "data.image_size": 8, "data.crop": "none"}
    network |= {"train.steps": 200, "train.batch_size": 32}
    adapted, control = (
        accuracy(method, network | changes, (source, labels, target, answers))
        for changes in ({}, without_its_terms(method))
    )
    assert adapted > control + 0.05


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
