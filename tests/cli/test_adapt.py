"""Adapting a finished model again, without its source."""

import dataclasses
import json

import numpy as np
import pytest

from tests.support import assert_same_run, contents, interrupt_at, read_checkpoint, read_predictions
from uda_jax import InputError, load, train_and_evaluate
from uda_jax.inference.model_file import model_bytes, read_model
from uda_jax.main import main

full = pytest.mark.full
LABELS = np.arange(160) % 4
QUICK = ["--config.train.steps=200", "--config.train.report=False", "--config.consensus.rounds=1"]


def domain(seed, shift=0.0):
    """With a shift of 5, a model that does not adapt takes many images for class 0."""
    rows = 4 * np.eye(24)[LABELS] + np.random.default_rng(seed).normal(size=(160, 24)) / 2
    return rows + shift / 5 * np.array([3, -1, 0, 0, *np.random.default_rng(seed).choice([-2, 2], 20)])


@pytest.fixture
def start(tmp_path, monkeypatch):
    """A run named `start`, whose source has been deleted."""
    monkeypatch.chdir(tmp_path)
    np.savez("source.npz", features=domain(0), labels=LABELS)
    config = {"method": "source_only", "model.bottleneck": 16, "train.steps": 200, "train.report": False}
    train_and_evaluate(config | {"data.source": "source.npz", "data.target": "source.npz"}, "start")
    (tmp_path / "source.npz").unlink()
    return tmp_path / "start"


def adapt(origin, rows, output, *flags, **arrays):
    np.savez("new.npz", features=rows, **arrays)
    assert main(["adapt", f"--workdir={origin}", "--input=new.npz", f"--output={output}", *QUICK, *flags]) == 0
    with open(f"{output}/result.json") as file:
        return json.load(file)


def accuracy(folder, rows):
    return np.mean(np.array(load(folder).predict(rows).labels) == LABELS.astype(str))


def test_a_model_is_adapted_twice_and_keeps_what_it_knew(start):
    before, first, second = contents(start), domain(1, 5), domain(2, 5)
    assert (unadapted := accuracy(start, first)) < 0.8
    result = adapt(start, first, "once")
    assert accuracy("once", first) == 1
    assert result["before_adaptation"]["model"] == "start_from"
    assert result["before_adaptation"]["changed_share"] == pytest.approx(1 - unadapted)
    adapt("once", second, "twice")
    assert min(accuracy("twice", rows) for rows in (domain(0), first, second)) > 0.98
    assert read_model(start.with_name("twice")).statistics.counts.tolist() == [[40] * 4] * 3
    assert contents(start) == before


def test_an_unknown_label_is_named(start, tmp_path, capsys):
    np.savez("new.npz", features=domain(1), paths=[f"row{n}" for n in range(160)])
    (tmp_path / "a.csv").write_text("path,label,reason\nrow0,purple,random\nrow1,,random\n")
    assert main(["adapt", "start", "--input=new.npz", "--output=new", "--config.data.target_labelled=a.csv"]) == 2
    assert "no class named purple" in capsys.readouterr().err


@full
def test_labels_of_the_new_images_change_nothing_and_a_resumed_run_is_exact(start, tmp_path):
    flags = ["--config.train.checkpoint_every=50", "--config.method=consensus"]
    adapt(start, domain(1, 5), "labelled", *flags, labels=LABELS[::-1])
    adapt(start, domain(1, 5), "whole", *flags)
    assert read_predictions(tmp_path / "labelled") == read_predictions(tmp_path / "whole")
    with interrupt_at(120):
        np.savez("new.npz", features=domain(1, 5))
        assert main(["adapt", "start", "--input=new.npz", "--output=resumed", *QUICK, *flags]) == 130
        raise KeyboardInterrupt
    adapt(start, domain(1, 5), "resumed", *flags)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


@full
def test_shot_leaves_the_head_alone(start, tmp_path):
    assert adapt(start, domain(1, 5), "shot", "--config.method=shot")["method"] == "shot"
    assert accuracy("shot", domain(1, 5)) == 1
    before, after = read_checkpoint(start), read_checkpoint(tmp_path / "shot")
    for layer, is_kept in (("classifier", True), ("bottleneck/dense", False)):
        kernels = before[f"params/source_only/{layer}/kernel"], after[f"params/shot/{layer}/kernel"]
        assert np.array_equal(*kernels) == is_kept


@full
def test_a_model_without_statistics_does_not_forget_a_class_that_the_new_images_lack(start):
    model = dataclasses.replace(read_model(start), head=None, statistics=None)
    (start / "model.safetensors").write_bytes(model_bytes(model, model))
    adapt(start, domain(1, 1)[LABELS < 3], "adapted")
    assert accuracy("adapted", domain(1, 1)) > 0.95


def test_an_export_is_adapted_as_its_run_is(moved, tmp_path, no_network):
    assert main(["export", "run", "--output=exported", "--adaptable"]) == 0
    for origin in ("run", "exported"):
        assert main(["adapt", origin, "--input=photos", f"--output=from_{origin}", *QUICK]) == 0
    assert read_predictions(tmp_path / "from_run") == read_predictions(tmp_path / "from_exported")
    assert json.loads((tmp_path / "from_run" / "result.json").read_text())["accuracy"]["selected"] == 1


@full
@pytest.mark.parametrize("method", ["dcan", "mcd", "att", "adda"])
def test_a_model_that_trained_its_backbone_is_adapted_twice(make_config, folders, tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    before = train_and_evaluate(make_config(method=method, train__steps=100), "run")["accuracy"]["selected"]
    assert main(["export", "run", "--output=exported"]) == 0
    assert main(["adapt", "exported", f"--input={folders[1]}", "--output=once", *QUICK]) == 0
    assert main(["adapt", "once", f"--input={folders[1]}", "--output=twice", *QUICK[::2]]) == 0
    assert json.loads((tmp_path / "twice" / "result.json").read_text())["accuracy"]["selected"] >= before
    assert (tmp_path / "twice" / "report.html").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["run", "--input=photos"], "required: --output"),
        (["run", "--input=photos", "--output=./run"], "Choose a new folder"),
        (["photos", "--input=photos", "--output=new"], "holds no finished run"),
        (["run", "--input=rows.npz", "--output=new"], "takes images"),
        (["run", "--input=absent", "--output=new"], "does not exist"),
        (["run", "--input=photos", "--output=new", "--config.data.target=photos"], "from --input"),
        (["run", "--input=photos", "--output=new", "--config.model.freeze_backbone=False"], "data.source is not set"),
    ],
)
def test_bad_input_is_refused(moved, capsys, flags, message):
    assert main(["adapt", *flags]) == 2
    assert message in capsys.readouterr().err


def test_new_images_in_a_finished_workdir_point_to_adapt(make_config, folders, tmp_path):
    train_and_evaluate(make_config(), tmp_path / "run")
    next(folders[1].glob("*/*")).unlink()
    with pytest.raises(InputError, match=r"uda-jax adapt --workdir=.*train\.start_from="):
        train_and_evaluate(make_config(), tmp_path / "run")
