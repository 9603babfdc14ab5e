"""Extending a finished run, and starting another from its weights."""

import shutil

import numpy as np
import pytest

from tests.support import assert_same_bits, contents, read_checkpoint, read_metrics, write_class_folders
from uda_jax import InputError, train_and_evaluate

STILL = {"train__steps": 1, "train__learning_rate": 1e-30}


def weights(workdir, prefix="params/"):
    return {path: array for path, array in read_checkpoint(workdir).items() if path.startswith(prefix)}


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    for path in first:
        np.testing.assert_allclose(first[path], second[path], atol=1e-20, err_msg=path)


@pytest.mark.full
@pytest.mark.parametrize("method", ["scda", "pfan"])
def test_an_extended_run_equals_one_that_had_the_extra_steps_from_the_start(make_config, tmp_path, method):
    train_and_evaluate(make_config(method=method), tmp_path / "run")
    before = read_metrics(tmp_path / "run")
    with pytest.raises(InputError, match=r"to extend the run, leave it and set train.extra_steps=3"):
        train_and_evaluate(make_config(method=method, train__steps=9), tmp_path / "run")
    longer = make_config(method=method, train__extra_steps=3)
    assert train_and_evaluate(longer, tmp_path / "run")["steps"] == 9
    assert read_metrics(tmp_path / "run")[:6] == before
    train_and_evaluate(longer, tmp_path / "at_once")
    # The extended run was also evaluated at step 6, so it may have selected other weights.
    extended, at_once = (
        {path: array for path, array in read_checkpoint(tmp_path / name).items() if not path.startswith("selected/")}
        for name in ("run", "at_once")
    )
    assert_same_bits(extended, at_once)
    with pytest.raises(InputError, match=r"train.extra_steps was 3 and is now 0"):
        train_and_evaluate(make_config(method=method), tmp_path / "run")


@pytest.mark.full
def test_in_extra_steps_the_ramps_stay_at_their_ends(make_config, tmp_path):
    train_and_evaluate(make_config(train__extra_steps=3), tmp_path / "run")
    for line in read_metrics(tmp_path / "run"):
        ramp = min((line["step"] - 1) / 6, 1)
        pdd = line["scda/pdd_intra"] + line["scda/pdd_inter"]
        expected = line["source_only/cross_entropy"] - ramp * pdd - 0.1 * line["scda/mutual_information"]
        assert line["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.full
def test_a_run_whose_checkpoints_are_gone_is_not_trained_again_in_silence(make_config, tmp_path):
    train_and_evaluate(make_config(), tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "checkpoints")
    before = contents(tmp_path / "run")
    with pytest.raises(InputError, match="cannot be extended"):
        train_and_evaluate(make_config(train__extra_steps=3), tmp_path / "run")
    assert contents(tmp_path / "run") == before


@pytest.mark.full
def test_another_method_starts_from_a_runs_weights(make_config, tmp_path):
    train_and_evaluate(make_config(), tmp_path / "first")
    start = {"train__start_from": str(tmp_path / "first"), "seed": 1, **STILL}
    train_and_evaluate(make_config(method="dann", **start), tmp_path / "second")
    taken = {path.replace("source_only", "dann"): array for path, array in weights(tmp_path / "first").items()}
    second = weights(tmp_path / "second")
    assert_same_weights({path: second[path] for path in taken}, taken)
    assert any("discriminator" in path for path in second)


@pytest.mark.full
@pytest.mark.parametrize("frozen", [False, True])
def test_other_classes_or_a_frozen_run_take_only_the_backbone(make_config, tmp_path, caplog, frozen):
    train_and_evaluate(make_config(), tmp_path / "first")
    other = str(write_class_folders(tmp_path / "other", per_class=4, seed=2, classes=("cat", "dog")))
    changes = {"data__source": other, "data__target": other, "model__freeze_backbone": frozen, **STILL}
    train_and_evaluate(make_config(train__start_from=str(tmp_path / "first"), **changes), tmp_path / "second")
    assert "only the backbone's weights are taken" in caplog.text
    if frozen:
        train_and_evaluate(make_config(**changes), tmp_path / "untrained")
        assert read_metrics(tmp_path / "second") != read_metrics(tmp_path / "untrained")
    else:
        assert_same_weights(*(weights(tmp_path / name, "params/backbone") for name in ("first", "second")))


@pytest.mark.full
def test_weights_that_do_not_fit_are_refused(make_config, tmp_path):
    frozen = {"model__freeze_backbone": True, "train__start_from": str(tmp_path / "first")}
    with pytest.raises(InputError, match=r"train.start_from: .*first holds no finished run"):
        train_and_evaluate(make_config(**frozen), tmp_path / "second")
    train_and_evaluate(make_config(model__freeze_backbone=True), tmp_path / "first")
    with pytest.raises(InputError, match=r"trained a small_cnn. Set model.backbone"):
        train_and_evaluate(make_config(model__backbone="lenet", **frozen), tmp_path / "second")
    with pytest.raises(InputError, match="frozen backbone with other weights"):
        train_and_evaluate(make_config(seed=1, **frozen), tmp_path / "second")
    assert not (tmp_path / "second").exists()
