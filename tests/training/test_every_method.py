"""What holds for every method, fine-tuned or frozen."""

import shutil

import numpy as np
import pytest

from tests.support import (
    CLASSES,
    assert_same_bits,
    assert_same_run,
    assert_same_run_but_for_rounding,
    checkpoint_steps,
    read_checkpoint,
    read_metrics,
)
from uda_jax import train_and_evaluate
from uda_jax.methods._registry import METHODS
from uda_jax.training._dispatch import Dispatcher


def methods(*quick):
    """Every method, fine-tuned and frozen. Those that are not named as `quick` are left to the full matrix."""
    choices = {
        f"{method}-{'frozen' if frozen else 'fine-tuned'}": {"method": method, "model__freeze_backbone": frozen}
        for method in METHODS
        for frozen in (False, True)
    }
    marks = {name: [] if name in quick else [pytest.mark.full] for name in choices}
    return pytest.mark.parametrize(
        "choice", [pytest.param(choices[name], id=name, marks=marks[name]) for name in marks]
    )


each_method_once = methods("scda-frozen", *(f"{method}-fine-tuned" for method in METHODS))
every_method = methods("scda-frozen", "pfan-fine-tuned")


@each_method_once
@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=pytest.mark.full)])
def test_it_learns(make_config, tmp_path, choice, precision):
    result = train_and_evaluate(make_config(train__steps=60, train__precision=precision, **choice), tmp_path / "run")
    assert result["accuracy"]["last"] > 0.9
    kinds = {array.dtype.name for array in read_checkpoint(tmp_path / "run").values()}
    assert kinds - {"bool", "int32", "uint32"} == {"float32"}


@every_method
def test_a_resumed_run_ends_in_the_bits_of_an_unbroken_one(make_config, tmp_path, monkeypatch, choice):
    config = make_config(train__steps=9, train__checkpoint_every=4, train__eval_every=3, **choice)
    expected = train_and_evaluate(config, tmp_path / "unbroken")

    dispatch, steps_run = Dispatcher.__call__, []

    def interrupt_once_at_step_7(self, state, call):
        steps_run.extend(call.steps)
        if steps_run == list(range(7)):
            raise KeyboardInterrupt
        return dispatch(self, state, call)

    monkeypatch.setattr(Dispatcher, "__call__", interrupt_once_at_step_7)
    with pytest.raises(KeyboardInterrupt):
        train_and_evaluate(config, tmp_path / "resumed")
    assert checkpoint_steps(tmp_path / "resumed") == [4]
    with (tmp_path / "resumed" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')

    assert train_and_evaluate(config, tmp_path / "resumed") == expected
    assert steps_run == [*range(7), *range(4, 9)]
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


@every_method
def test_shuffling_or_removing_the_target_labels_changes_no_weight(make_config, folders, tmp_path, choice):
    random = np.random.default_rng(0)
    for image in sorted(folders[1].glob("*/*")):
        for folder in (tmp_path / "shuffled" / random.choice(CLASSES), tmp_path / "flat"):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(image, folder)

    accuracies = {}
    for name in ("target", "shuffled", "flat"):
        config = make_config(data__target=str(tmp_path / name), train__steps=20, train__eval_every=2, **choice)
        accuracies[name] = train_and_evaluate(config, tmp_path / "runs" / name)["accuracy"]
        assert_same_bits(read_checkpoint(tmp_path / "runs" / name), read_checkpoint(tmp_path / "runs" / "target"))
        shutil.rmtree(tmp_path / "cache")
    assert accuracies["shuffled"]["last"] < accuracies["target"]["last"]
    assert accuracies["flat"] is None


@every_method
def test_eight_devices_give_the_result_of_one(make_config, tmp_path, use_eight_devices, choice):
    train_and_evaluate(make_config(**choice), tmp_path / "one")
    use_eight_devices()
    for parallel in ("jit", "pmap"):
        shutil.rmtree(tmp_path / "cache")
        train_and_evaluate(make_config(parallel=parallel, **choice), tmp_path / parallel)
        assert_same_run_but_for_rounding(tmp_path / parallel, tmp_path / "one")


def test_source_only_never_sees_the_target(make_config, folders, tmp_path):
    train_and_evaluate(make_config(method="source_only"), tmp_path / "first")
    train_and_evaluate(make_config(method="source_only", data__target=str(folders[0])), tmp_path / "second")
    assert_same_bits(read_checkpoint(tmp_path / "first"), read_checkpoint(tmp_path / "second"))


def test_the_seed_changes_the_result(make_config, tmp_path):
    for seed in (0, 1):
        train_and_evaluate(make_config(seed=seed), tmp_path / str(seed))
    assert read_metrics(tmp_path / "0")[0]["loss"] != read_metrics(tmp_path / "1")[0]["loss"]
