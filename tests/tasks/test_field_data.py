"""Whole runs with unknown classes, and with a few target labels."""

import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from uda_jax.configs import custom

from tests.feature_space.support import blobs
from tests.support import (
    OFFICE31,
    assert_reproduces,
    assert_same_run,
    hub_weights_or_skip,
    interrupt_at,
    load_domains,
    needs_office31,
    read_predictions,
    write_class_folders,
)
from uda_jax import InputError, load, train_and_evaluate
from uda_jax.evaluation.summary import lines_of, missed_in_words
from uda_jax.main import main
from uda_jax.runtime.default_workdir import default_workdir

full = pytest.mark.full


def on_features(folder, target, labels, **changes):
    config = {"method": "source_only", "model.bottleneck": 16, "train.steps": 200, "train.report": False}
    config |= {"consensus.rounds": 1, "data.source": folder / "source.npz", "data.target": folder / "target.npz"}
    source, source_labels = blobs(range(5), 0)
    np.savez(config["data.source"], features=source, labels=source_labels)
    np.savez(config["data.target"], features=target, labels=labels, paths=[f"row{n}" for n in range(len(labels))])
    return config | {key.replace("__", "."): value for key, value in changes.items()}


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_unknown_images_do_not_train_and_are_predicted_and_scored_as_unknown(tmp_path, monkeypatch):
    target, labels = blobs([0, 1, 2, 7, 8], 1, shift=2)
    config = on_features(tmp_path, target, labels, data__unknown_classes=True, train__checkpoint_every=100)
    result = train_and_evaluate(config, tmp_path / "run")
    assert [result["scores"][name] for name in ("h_score", "known_accuracy", "unknown_recall")] == pytest.approx(
        [1] * 3, abs=0.04
    )
    assert result["classes"] == [*"01234", "unknown"]
    assert result["estimated_shares"] == pytest.approx(
        dict(zip(result["classes"], [0.2, 0.2, 0.2, 0, 0, 0.4], strict=True)), abs=0.02
    )
    assert result["estimated_accuracy"]["value"] > 0.9
    predictions = load(tmp_path / "run").predict(tmp_path / "target.npz")
    assert np.mean(predictions.labels == np.where(labels < 5, labels.astype(str), "unknown")) > 0.97
    assert_reproduces(tmp_path / "run", zip(predictions.paths, predictions.labels, predictions.confidence, strict=True))
    command = ["predict", f"--workdir={tmp_path}/run", f"--input={tmp_path}/target.npz", f"--scores={tmp_path}/s.json"]
    assert main(command) == 0
    assert json.loads((tmp_path / "s.json").read_text())["h_score"] == result["scores"]["h_score"]

    with interrupt_at(100):
        train_and_evaluate(config, tmp_path / "resumed")
    monkeypatch.setattr("uda_jax.tasks.transform.find_unknown", None)  # A resumed run keeps what it found at its start.
    train_and_evaluate(config, tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "run")


def test_without_the_key_a_run_warns_and_gives_unknown_images_a_lower_confidence(tmp_path):
    target, labels = blobs(range(9), 1, shift=2)
    result = train_and_evaluate(on_features(tmp_path, target, labels), tmp_path / "run")
    assert "unknown_classes" in [warning["kind"] for warning in result["warnings"]]
    confidence = load(tmp_path / "run").predict(target).confidence
    assert confidence[labels >= 5].mean() < confidence[labels < 5].mean() - 0.1


@full
def test_the_targets_own_labels_change_nothing_but_the_scores(tmp_path):
    target, labels = blobs([0, 1, 2, 7, 8], 1, shift=2)
    results = {}
    for name, its in {"true": labels, "shuffled": np.random.default_rng(0).permutation(labels)}.items():
        config = on_features(tmp_path, target, its, method="auto", data__unknown_classes=True)
        results[name] = train_and_evaluate(config, tmp_path / name)
    assert read_predictions(tmp_path / "true") == read_predictions(tmp_path / "shuffled")
    assert read_rows(tmp_path / "true/to_label.csv") == read_rows(tmp_path / "shuffled/to_label.csv")
    assert results["true"]["estimated_accuracy"] == results["shuffled"]["estimated_accuracy"]
    assert results["true"]["scores"]["accuracy"] > 0.95 > results["shuffled"]["scores"]["accuracy"]


@full
@pytest.mark.parametrize(("method", "least"), [("auto", 0.9), ("source_only", 0.7)])
def test_a_filled_in_list_mends_classes_that_changed_places_and_is_not_scored(tmp_path, method, least):
    """`source_only` mends less, because it does not pass the labels on, and the source contradicts them."""
    target, labels = blobs(range(5), 1, shift=6)
    labels = np.where(labels < 2, 1 - labels, labels)
    config = on_features(tmp_path, target, labels, method=method, train__steps=600)
    before, filled = train_and_evaluate(config, tmp_path / "first"), tmp_path / "first/to_label.csv"
    rows = read_rows(filled)
    assert (list(rows[0]), {row["label"] for row in rows}) == (["path", "label", "reason"], {""})
    lines = (
        f"{row['path']};{labels[int(row['path'][3:])] if n < 20 else ''};{row['reason']}" for n, row in enumerate(rows)
    )
    filled.write_text(answers := "\n".join(["Path;Label;Reason", *lines]))

    after = train_and_evaluate(config | {"data.target_labelled": filled}, tmp_path / "second")
    assert (before["scores"]["images"], after["scores"]["images"]) == (150, 130)
    assert before["scores"]["accuracy"] < 0.65
    assert after["scores"]["accuracy"] > least
    assert not {row["path"] for row in rows[:20]} & {row["path"] for row in read_rows(tmp_path / "second/to_label.csv")}
    with pytest.raises(InputError, match="the labelled target images differ"):
        train_and_evaluate(config | {"data.target_labelled": filled}, tmp_path / "first")
    train_and_evaluate(config | {"train.extra_steps": 1}, tmp_path / "first")
    assert filled.read_text() == answers


def with_random_labels(folder, method, change=0):
    """The classes overlap. The first 60 rows get random labels, which `change` makes wrong, and 5 get others."""
    target, labels = blobs(range(5), 1, shift=2, apart=0.9, each=80)
    lines = (f"row{n},{(labels[n] + change) % 5},Random" if n < 60 else f"row{n},{labels[n]}," for n in range(65))
    (folder / "a.csv").write_text("\n".join(["path,label,reason", *lines]))
    config = on_features(folder, target, labels, method=method, data__target_labelled=folder / "a.csv")
    return train_and_evaluate(config, folder / f"run{change}"), target, labels


def test_random_labels_give_a_confidence_interval_and_a_conformal_recall(tmp_path, capsys):
    result, _, labels = with_random_labels(tmp_path, "auto")
    estimate = result["estimated_accuracy"]
    assert (estimate["random_labels"], result["images"]["labelled_target"]) == (60, 65)
    assert estimate["interval"][0] < result["scores"]["accuracy"] < estimate["interval"][1]
    assert "By your 60 random labels" in "\n".join(lines_of(result))
    assert "is missed most often" in missed_in_words(result)[0]
    for share, words in (
        (0.85, f"rests on {np.sum(labels[:60] == 3)} random labels"),
        (0.99, "needs 99 random labels"),
    ):
        flags = [f"--input={tmp_path}/target.npz", f"--recall=3:{share}", f"--scores={tmp_path}/s.json"]
        assert main(["predict", f"--workdir={tmp_path}/run0", *flags]) == 0
        assert words in capsys.readouterr().err
        recall = json.loads((tmp_path / "s.json").read_text())["per_class"]["3"]["recall"]
        assert recall > result["scores"]["per_class"]["3"]["recall"]


@full
def test_random_labels_measure_a_network_and_do_not_train_it(tmp_path):
    right, wrong = (with_random_labels(tmp_path, "source_only", change)[0] for change in (0, 1))
    assert right["scores"] == wrong["scores"]
    assert wrong["estimated_accuracy"]["interval"][1] < right["estimated_accuracy"]["interval"][0]


def test_labels_come_from_lists_and_folders_and_leave_every_copy_unscored(folders, tmp_path):
    source, target = folders
    red, blue = sorted((target / "red").iterdir()), sorted((target / "blue").iterdir())
    shutil.copy(red[0], target / "red/copy.png")
    extra = write_class_folders(tmp_path / "extra", per_class=2, seed=5, classes=["Green", "UNKNOWN"])
    (tmp_path / "a.csv").write_text(
        f"path,label\n{red[0]},RED\n{red[1]},\ntarget/blue/{blue[0].name},unknown\nlost.png,\n"
    )
    domains = load_domains(source, target, target_labelled=f"{tmp_path}/a.csv,{extra}", unknown_classes=True)
    assert sorted(domains.labelled.labels) == ["green", "green", "red", "unknown", "unknown", "unknown"]
    unscored = {path for path, label in zip(domains.target.paths, domains.target.labels, strict=True) if label is None}
    assert unscored == set(map(str, [red[0], target / "red/copy.png", blue[0]]))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["", ""], "no image in .* has a label"),
        (["red", "rde"], "no class named rde"),
        (["rde", ""], "no class named rde"),
        (["unknown", ""], "Set data.unknown_classes=True"),
        (["red", "", "blue"], "labelled both (red and blue|blue and red)"),
    ],
)
def test_labels_that_cannot_be_used_are_refused(folders, tmp_path, labels, message):
    files = sorted((folders[1] / "red").iterdir())
    (tmp_path / "a.csv").write_text(
        "path,label\n" + "".join(f"{files[n % 2]},{label}\n" for n, label in enumerate(labels))
    )
    with pytest.raises(InputError, match=message):
        load_domains(*folders, target_labelled=str(tmp_path / "a.csv"))


def test_a_folder_whose_classes_are_all_unknown_is_named(folders, tmp_path):
    extra = write_class_folders(tmp_path / "extra", per_class=1, seed=5, classes=["purple"])
    with pytest.raises(InputError, match="no class named purple"):
        load_domains(*folders, target_labelled=str(extra))


def test_a_source_class_named_unknown_is_refused_only_with_the_key(tmp_path):
    folders = [write_class_folders(tmp_path / role, per_class=2, seed=0, classes=["a", "Unknown"]) for role in "st"]
    assert load_domains(*folders).predicted_classes == ["Unknown", "a"]
    with pytest.raises(InputError, match="the source has a class named Unknown"):
        load_domains(*folders, unknown_classes=True)


def test_more_labels_get_a_new_default_workdir(tmp_path):
    config = custom.get_config()
    names = [default_workdir("custom", config)]
    config.data.target_labelled = str(tmp_path / "a.csv")
    for content in ("one", "two", "two"):
        (tmp_path / "a.csv").write_text(content)
        names.append(default_workdir("custom", config))
    assert len(set(names)) == 3


@full
@pytest.mark.parametrize("kind", ["frozen", "from scratch", "pretrained"])
def test_on_images_predict_the_report_and_the_export_reject_as_the_run_did(make_config, folders, tmp_path, kind):
    write_class_folders(folders[1], per_class=6, seed=3, classes=["other"])
    first = next((folders[1] / "other").iterdir())
    (tmp_path / "a.csv").write_text(f"path,label\n{first},unknown\n{next((folders[1] / 'red').iterdir())},red\n")
    changes = {"data__unknown_classes": True, "data__target_labelled": str(tmp_path / "a.csv"), "train__report": True}
    if kind == "pretrained":
        train_and_evaluate(make_config(), tmp_path / "start")
        changes["train__start_from"] = str(tmp_path / "start")
    config = make_config(model__freeze_backbone=kind == "frozen", train__baseline=True, **changes)
    result = train_and_evaluate(config, tmp_path / "run")
    assert (result["scores"]["images"], result["before_adaptation"]["model"]) == (43, "source_only")
    assert "Accuracy against coverage" in (tmp_path / "run/report.html").read_text()
    predictions = load(tmp_path / "run").predict(folders[1])
    found = zip(predictions.paths, predictions.labels, predictions.confidence, strict=True)
    assert_reproduces(tmp_path / "run", found, 2e-3)

    assert main(["export", f"--workdir={tmp_path}/run"]) == 0
    example = (tmp_path / "run/export/MODEL_CARD.md").read_text().split("```python")[1].strip("`\n")
    command = [sys.executable, "-c", example, *predictions.paths]
    lines = subprocess.run(command, cwd=tmp_path / "run/export", capture_output=True, text=True, check=True).stdout
    assert_reproduces(tmp_path / "run", (line.split("\t") for line in lines.splitlines()), 2e-3)


@full
@needs_office31
def test_real_photos_of_classes_that_the_source_lacks_are_rejected(tmp_path):
    for role, domain, classes in (("source", "dslr", 4), ("target", "webcam", 7)):
        for name in ["bike", "calculator", "headphones", "mug", "desk_chair", "scissors", "bottle"][:classes]:
            shutil.copytree(OFFICE31 / domain / "images" / name, tmp_path / role / name)
    hub_weights_or_skip("facebook/dinov2-small")
    flags = [f"--config.data.{role}={tmp_path / role}" for role in ("source", "target")]
    flags += ["--config.data.unknown_classes=True", "--config.train.report=False", f"--workdir={tmp_path}/run"]
    subprocess.run(
        [sys.executable, "-m", "uda_jax.main", "--config=custom", *flags],
        check=True,
        env=os.environ | {"XLA_FLAGS": ""},
    )
    assert json.loads((tmp_path / "run/result.json").read_text())["scores"]["h_score"] > 0.8
