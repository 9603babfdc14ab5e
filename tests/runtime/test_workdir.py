import json
import shutil
from pathlib import Path

import jax
import pytest
import safetensors.numpy

from tests.support import (
    CLASSES,
    checkpoint_steps,
    contents,
    read_events,
    read_metrics,
    read_predictions,
    small_cnn_weights,
)
from uda_jax import InputError, train_and_evaluate


def test_a_run_writes_the_documented_files(make_config, folders, tmp_path):
    config, workdir = make_config(train__log_every=4, train__eval_every=3), tmp_path / "run"
    config_before, images_before = config.to_dict(), [contents(folder) for folder in folders]
    result = train_and_evaluate(config, workdir)
    assert (config.to_dict(), [contents(folder) for folder in folders]) == (config_before, images_before)

    rows = read_predictions(workdir)
    assert [row["path"] for row in rows] == sorted(map(str, folders[1].glob("*/*")))
    selected = sum(Path(row["path"]).parent.name == row["label"] for row in rows) / 39
    log = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    assert [(line["step"], "target_accuracy" in line) for line in log] == [(3, True), (4, False), (6, True)]
    terms = {"source_only/cross_entropy", "scda/pdd_intra", "scda/pdd_inter", "scda/mutual_information"}
    assert set(log[1]) == {"step", "loss", "steps_per_second", *terms}

    history = [line["target_accuracy"] for line in log[::2]]
    assert "unconfident" in {warning["kind"] for warning in result["warnings"]}
    assert result == json.loads((workdir / "result.json").read_text())
    assert result == {
        "format_version": 1,
        "method": "scda",
        "source": str(folders[0]),
        "target": str(folders[1]),
        "seed": 0,
        "estimated_per_class": {name: result["estimated_per_class"][name] for name in CLASSES},
        "steps": 6,
        "images": {"source": 21, "target": 39, "labelled_target": 0},
        "classes": list(CLASSES),
        "accuracy": {"last": history[-1], "selected": selected, "oracle": max(history)},
        "selection": {"validator": "auto", "step": 6, "score": log[-1]["validator/bnm"]},
        "scores": result["scores"] | {"images": 39, "accuracy": selected},
        "estimated_accuracy": result["estimated_accuracy"]
        | {"value": pytest.approx(sum(float(row["confidence"]) for row in rows) / 39, abs=1e-5)},
        "before_adaptation": None,
        "estimated_shares": {name: sum(row["label"] == name for row in rows) / 39 for name in CLASSES},
        "chosen": None,
        "zero_shot_accuracy": None,
        "warnings": result["warnings"],
    }
    stored = json.loads((workdir / "config.json").read_text())
    assert stored["config"]["train"]["learning_rate"] == 0.01
    assert stored["versions"]["jax"] == jax.__version__
    assert stored["devices"][0] == jax.devices()[0].device_kind
    losses = {e.step: v.simple_value for e in read_events(workdir) for v in e.summary.value if v.tag == "loss"}
    assert losses == pytest.approx({line["step"]: line["loss"] for line in log})


def test_the_oracle_is_the_best_score_and_decides_nothing(make_config, tmp_path, monkeypatch):
    scores = iter([0.5, 0.9, 0.6])
    monkeypatch.setattr("uda_jax.runtime.hooks.accuracy", lambda *arguments: next(scores))
    result = train_and_evaluate(make_config(train__eval_every=2), tmp_path / "run")
    assert (result["accuracy"]["last"], result["accuracy"]["oracle"]) == (0.6, 0.9)
    assert result["selection"]["step"] == 6
    assert checkpoint_steps(tmp_path / "run") == [6]


def test_a_finished_run_is_not_repeated_even_if_its_folders_moved(make_config, folders, tmp_path):
    result = train_and_evaluate(make_config(), tmp_path / "run")
    before = contents(tmp_path / "run")
    moved = folders[0].rename(tmp_path / "elsewhere")
    free = {"data__source": str(moved), "parallel": "pmap", "train__log_every": 5}
    assert train_and_evaluate(make_config(**free), tmp_path / "run") == result
    assert contents(tmp_path / "run") == before


def test_a_run_killed_after_its_last_checkpoint_only_writes_its_result(make_config, tmp_path):
    result = train_and_evaluate(make_config(), tmp_path / "run")
    log = (tmp_path / "run" / "metrics.jsonl").read_text()
    (tmp_path / "run" / "result.json").unlink()
    assert train_and_evaluate(make_config(), tmp_path / "run") == result
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == log


def test_what_would_change_the_result_is_refused_by_name(make_config, folders, tmp_path):
    weights, workdir = tmp_path / "w.safetensors", tmp_path / "run"
    safetensors.numpy.save_file(small_cnn_weights(seed=0), weights)
    train_and_evaluate(make_config(model__weights=str(weights)), workdir)
    (workdir / "result.json").unlink()
    before = contents(workdir)

    def assert_refused(message, **changes):
        with pytest.raises(InputError, match=message):
            train_and_evaluate(make_config(model__weights=str(weights), **changes), workdir)
        assert contents(workdir) == before

    assert_refused("seed was 0 and is now 1; scda.mi_weight was 0.1 and is now 0.0", seed=1, scda__mi_weight=0.0)
    assert_refused("method was scda and is now source_only", method="source_only")
    safetensors.numpy.save_file(small_cnn_weights(seed=1), weights)
    assert_refused("run: the backbone weights differ")
    safetensors.numpy.save_file(small_cnn_weights(seed=0), weights)
    next(folders[1].glob("red/*")).unlink()
    assert_refused("run: the target images differ")
    image = next(folders[0].glob("red/*"))
    image.rename(folders[0] / "blue" / image.name)
    assert_refused("run: the source classes differ")


@pytest.mark.full
def test_resuming_keeps_the_stored_defaults_and_says_so(make_config, tmp_path, caplog):
    train_and_evaluate(make_config(train__learning_rate=0.03, train__checkpoint_every=3), tmp_path / "run")
    expected = read_metrics(tmp_path / "run")
    (tmp_path / "run" / "result.json").unlink()
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "6")
    train_and_evaluate(make_config(), tmp_path / "run")
    assert read_metrics(tmp_path / "run") == expected
    assert "train.learning_rate=0.03" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", '{"mine": 1}', "not from uda-jax"),
        ("config.json", "[", "not from uda-jax"),
        ("predictions.csv", "mine", "not from uda-jax"),
        ("config.json", '{"format_version": 99}', "newer uda-jax"),
    ],
)
def test_files_that_are_not_ours_are_never_overwritten(make_config, tmp_path, name, text, message):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text(text)
    with pytest.raises(InputError, match=message):
        train_and_evaluate(make_config(), tmp_path / "run")
    assert contents(tmp_path / "run") == {tmp_path / "run" / name: text.encode()}


@pytest.mark.full
def test_the_baseline_is_the_source_only_run_of_the_same_data_and_seed(make_config, tmp_path):
    train_and_evaluate(make_config(seed=3, train__learning_rate=0.03), tmp_path / "run")
    result = train_and_evaluate(make_config(seed=3, train__baseline=True), tmp_path / "run")
    alone = train_and_evaluate(make_config(seed=3, train__learning_rate=0.03, method="source_only"), tmp_path / "alone")
    assert result["baseline_accuracy"] == alone["accuracy"]
    assert read_metrics(tmp_path / "run" / "source_only") == read_metrics(tmp_path / "alone")
    assert json.loads((tmp_path / "run" / "result.json").read_text()) == result


@pytest.mark.full
def test_frozen_features_are_shared_between_runs_until_what_they_depend_on_changes(make_config, tmp_path, capsys):
    for seed in (0, 1):
        safetensors.numpy.save_file(small_cnn_weights(seed), tmp_path / f"{seed}.safetensors")
    frozen = {"model__freeze_backbone": True, "model__weights": str(tmp_path / "0.safetensors")}
    cases = [
        ({}, True),
        ({"seed": 1, "method": "source_only", "data__flip": False}, False),
        ({"model__weights": str(tmp_path / "1.safetensors")}, True),
        ({"data__resize": "pad"}, True),
        ({"data__crop": "none"}, True),
        ({"data__crop": "none", "data__image_size": 18}, True),  # The side at which the first case is stored.
        ({"train__precision": "float32" if jax.default_backend() != "cpu" else "bfloat16"}, True),
    ]
    for number, (changes, extracts) in enumerate(cases):
        train_and_evaluate(make_config(**frozen | changes), tmp_path / f"run{number}")
        assert ("Features of the source" in capsys.readouterr().err) == extracts, changes
