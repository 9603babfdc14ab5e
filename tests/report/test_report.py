import base64
import dataclasses
import json
import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

from tests.support import AWKWARD_CLASSES, read_predictions, tiny_config, write_class_folders
from uda_jax import load, train_and_evaluate
from uda_jax.data.augment import evaluation_view
from uda_jax.evaluation.finished_run import open_finished
from uda_jax.inference.forward import Forward
from uda_jax.inference.model_file import read_model
from uda_jax.main import main
from uda_jax.report import advice, text
from uda_jax.report.measures import Subject
from uda_jax.storage.outputs import OutputFolder

full = pytest.mark.full
ALL = ["coverage", "confusion", "classes", "predicted", "activations"]
ALL += ["tsne", "distance", "noise", "curves", "terms", "pseudo_labels"]
WITHOUT_LABELS = [name for name in ALL if name not in ("confusion", "classes", "pseudo_labels")]


def figures_of(path):
    """Returns the texts in each figure of a report, by the id of its section."""
    found = re.findall(
        r'<section id="(\w+)">[^"]*"note">[^<]*</p><img src="data:image/svg\+xml;base64,([^"]+)', path.read_text()
    )
    trees = {name: ElementTree.fromstring(base64.b64decode(svg)) for name, svg in found}
    return {name: [each.text for each in tree.iterfind(".//{*}text")] for name, tree in trees.items()}


def remove_the_source(workdir):
    """Makes a run's files look like those of a run without source data, and drops the images to save time."""
    shutil.rmtree(workdir / "source_only")
    result = json.loads((workdir / "result.json").read_text())
    del result["gain"], result["baseline_accuracy"]
    (workdir / "result.json").write_text(json.dumps(result | {"source": "", "warnings": []}))
    records = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    kept = (
        {name: value for name, value in record.items() if name != "source_accuracy" and "/" not in name}
        for record in records
    )
    (workdir / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in kept))
    arrays = dict(np.load(workdir / "analysis.npz"))
    empty = {name: arrays[name][:0] for name in ("source_features", "source_labels", "probes")}
    np.savez(workdir / "analysis.npz", **arrays | empty)


@full
def test_without_source_data_the_report_and_the_model_card_leave_the_source_out(moved):
    remove_the_source(moved)
    assert main(["report", "run"]) == main(["export", "run"]) == 0
    page, figures = (moved / "report.html").read_text(), figures_of(moved / "report.html")
    assert "target (no source data), seed 0" in page
    assert not re.search("Source accuracy|on the source|A-distance|train.baseline=True", page)
    assert figures["tsne"] == ["pfan: by class", "target"]
    assert "Source accuracy" not in figures["curves"]
    assert "Labelled images: none." in (moved / "export" / "MODEL_CARD.md").read_text()


@full
def test_runs_with_and_without_source_data_are_compared(moved, tmp_path):
    remove_the_source(shutil.copytree(moved, tmp_path / "adapted"))
    assert main(["report", "run", "adapted"]) == 0
    titles = {each for each in figures_of(tmp_path / "comparison.html")["tsne"] if ": by " in each}
    assert titles == {"1. run: by domain", "1. run: by class", "2. adapted: by class"}


@full
def test_in_a_browser_every_figure_is_drawn_offline_and_names_stay_text(moved, page):
    assert main(["report", "--workdir=run"]) == 0
    page.goto((report := moved / "report.html").as_uri())
    colours = page.evaluate("""[...document.images].map(image => {
        const canvas = new OffscreenCanvas(200, 200).getContext("2d");
        canvas.drawImage(image, 0, 0, 200, 200);
        return new Set(new Uint32Array(canvas.getImageData(0, 0, 200, 200).data.buffer)).size;
    })""")
    sections = page.eval_on_selector_all("section", "all => all.map(section => section.id)")
    assert sections == ["next", "each_class", "uncertain", *ALL[:5], "method", *ALL[5:]]
    assert len(colours) == len(ALL) + 24
    assert min(colours) > 20
    cells = page.locator("#each_class td").all_text_contents()
    assert (page.locator("script").count(), set(AWKWARD_CLASSES) - set(cells)) == (0, set())
    assert re.search(r"[+-][\d.]+ points", page.locator(".headline").inner_text())
    assert {*AWKWARD_CLASSES, "Before (source_only)", "After (pfan)"} <= set(figures_of(report)["confusion"])


def test_each_class_has_its_figures_and_the_one_with_the_lowest_recall_gets_a_command(moved):
    run = open_finished(moved)
    estimated = dict(zip(AWKWARD_CLASSES, (0.99, 0.7, None), strict=True))
    estimates = {
        "estimated_per_class": {name: {"recall": share, "precision": 0.5} for name, share in estimated.items()},
        "estimated_accuracy": {"value": 0.85, "interval": [0.8, 0.9]},
    }

    def changed(**changes):
        return dataclasses.replace(run, result=run.result | estimates | changes)

    def recall_flags(run):
        words = [word for step in advice.next_steps(run, moved) for word in shlex.split(step.command)]
        return [word for word in words if word.startswith("--recall")]

    header, rows = text.each_class(unscored := changed(scores=None))
    assert header[2:] == ["Estimated recall", "Estimated precision"]
    assert [(row[0], row[2]) for row in rows] == [("=cmd", "70%"), ("<script>", "99%"), ("$a^$ & 猫", "")]
    assert recall_flags(unscored) == ["--recall==cmd:0.95"]
    assert advice.next_steps(unscored, moved)[0].link == "label.html"
    assert not recall_flags(changed(scores=None, estimated_accuracy={"value": 0.6, "interval": [0.2, 1]}))
    assert len(text.each_class(changed(scores=None, estimated_per_class=None))[0]) == 2

    recalls = zip(AWKWARD_CLASSES, (1, 1, 0.5), strict=True)
    measured = {name: {"images": 12, "precision": 1.0, "recall": recall} for name, recall in recalls}
    scored = changed(scores=run.result["scores"] | {"per_class": measured})
    assert text.each_class(scored)[1][0][2:] == ["12", "50.0%", "100.0%", "", "50%"]
    assert recall_flags(scored) == ["--recall=$a^$ & 猫:0.95"]
    assert any("(6 of 12)" in step.text for step in advice.next_steps(scored, moved))


@pytest.mark.parametrize("has_labels", [True, False])
def test_the_targets_labels_score_the_advised_confidence_and_do_not_choose_it(moved, has_labels):
    """The surest 30 images have a mean confidence of 0.9705, and 24 right labels."""
    run, confidence = open_finished(moved), 0.9995 - 0.002 * np.arange(120)
    run.result["estimated_accuracy"] = {"value": 0.8, "interval": [0.7, 0.9]}
    labels = np.repeat([0, 1], [24, 96]) if has_labels else np.full(120, -1)
    vars(run)["analysis"] = dataclasses.replace(
        run.analysis, confidence=confidence, predicted=np.zeros(120, int), labels=labels
    )
    (step,) = (step for step in advice.next_steps(run, moved) if step.command.endswith("--min_confidence=0.941"))
    assert ("own labels, 80% are" in step.text) == has_labels


def test_a_wide_range_is_given_only_if_it_comes_from_random_labels(moved):
    result = open_finished(moved).result | {"gain": None, "scores": None, "warnings": []}
    estimate = {"value": 0.6, "interval": [0.3, 0.9]}
    assert "%" not in advice.headline(result | {"estimated_accuracy": estimate})
    assert "30% to 90%" in advice.headline(result | {"estimated_accuracy": estimate | {"random_labels": 6}})


def test_the_share_of_confident_images_is_that_of_the_predictions(moved):
    header, (row,) = text.overview([Subject(open_finished(moved), "", "")])
    share = np.mean([float(row["confidence"]) >= 0.8 for row in read_predictions(moved)])
    assert row[header.index("Confidence of 0.8 or more")] == f"{share:.1%}"


@full
def test_the_users_images_get_maps_with_the_labels_that_predict_gives(moved, tmp_path):
    (tmp_path / "mine").mkdir()
    for file in sorted(tmp_path.glob("photos/*/*"))[::5]:
        shutil.copy(file, tmp_path / "mine" / f"$x^${file.name}")
    assert main(["report", "run", "--input=mine"]) == 0
    predictions, texts = load("run").predict("mine"), figures_of(moved / "report.html")["chosen_images"]
    assert [each for each in texts if each.endswith(".png")] == [Path(path).name for path in predictions.paths]
    expected = [f"{label} {share:.0%}" for label, share in zip(predictions.labels, predictions.confidence, strict=True)]
    captions = [each for each in texts if each.endswith("%")]
    assert captions[6:12] + captions[14:] == expected  # The other rows are the baseline's.


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "--input is empty"),
        ("absent", "absent does not exist"),
        ("broken.png", "broken.png: not an image"),
        ("many", "has 78 images, but a report shows at most 48"),
    ],
)
def test_an_input_that_cannot_be_shown_is_refused_and_the_report_is_kept(moved, tmp_path, capsys, name, message):
    OutputFolder("--output", moved).write({"report.html": b"The earlier report."})
    (tmp_path / "broken.png").write_text("This is no image.")
    for copy in ("many/a", "many/b"):
        shutil.copytree("photos", copy)
    assert main(["report", "run", f"--input={name}"]) == 2
    assert message in capsys.readouterr().err
    assert (moved / "report.html").read_text() == "The earlier report."


@full
def test_a_run_without_training_has_no_curves_and_one_on_features_refuses_images(folders, tmp_path, capsys):
    for seed, name in enumerate(["source", "target"]):
        np.savez(tmp_path / name, features=np.random.default_rng(seed).normal(size=(30, 4)), labels=np.arange(30) % 3)
    files = {"data.source": str(tmp_path / "source.npz"), "data.target": str(tmp_path / "target.npz")}
    train_and_evaluate({"method": "auto", **files}, run := tmp_path / "run")
    page = (run / "report.html").read_text()
    assert not re.search('id="curves"|id="terms"|Selected step|Oracle|label.html', page)
    assert "Fill in the label column" in page
    assert main(["report", str(run), f"--input={folders[1]}"]) == 2
    assert "takes features" in capsys.readouterr().err


@full
def test_a_run_without_labels_ends_with_a_report_and_runs_are_compared(make_config, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flat").mkdir()
    for image in folders[1].glob("*/*"):
        shutil.copy(image, tmp_path / "flat")
    report = tmp_path / "_a" / "report.html"
    train_and_evaluate(make_config(data__target="flat", train__report=True), "_a")
    assert list(figures_of(report)) == WITHOUT_LABELS
    assert "train.baseline=True" in report.read_text()
    train_and_evaluate(make_config(data__target="flat", train__report=True, train__baseline=True), "_a")
    assert "Before (source_only)" in figures_of(report)["noise"]

    train_and_evaluate(make_config(seed=1), "b")
    assert main(["report", "--workdir=_a", "b", "--figures=figures"]) == 0
    assert {"1. _a", "2. b"} <= set(figures_of(tmp_path / "comparison.html")["curves"])
    assert "different images" in (tmp_path / "comparison.html").read_text()
    assert {path.stem for path in tmp_path.glob("figures/*.pdf")} == set(ALL) - {"pseudo_labels"}


@full
def test_345_classes_stay_readable_and_a_large_target_is_sampled(tmp_path):
    classes = [f"class {number}" for number in range(345)]
    folders = (write_class_folders(tmp_path / str(n), per_class=n, seed=n, classes=classes) for n in (2, 10))
    train_and_evaluate(tiny_config(*folders, model__freeze_backbone=True, train__report=True), tmp_path / "run")
    figures = figures_of(tmp_path / "run" / "report.html")
    for name in ("confusion", "classes"):
        assert 20 <= len(set(figures[name]) & set(classes)) <= 40
    assert (tmp_path / "run" / "report.html").stat().st_size < 3e6
    assert len(np.load(tmp_path / "run" / "analysis.npz")["target_features"]) == 500


@pytest.mark.parametrize("name", ["analysis.npz", "metrics.jsonl", "result.json"])
def test_a_missing_file_is_named(moved, capsys, name):
    (moved / name).unlink()
    assert main(["report", "run"]) == 2
    assert ("no finished run" if name == "result.json" else name) in capsys.readouterr().err


@full
def test_with_a_linear_head_the_activation_map_is_the_classic_one(make_config, tmp_path):
    network = {"model__backbone": "resnet18", "model__weights": "none", "model__bottleneck": 0, "data__image_size": 64}
    train_and_evaluate(make_config(model__freeze_backbone=True, **network), tmp_path / "run")
    forward, pixels = Forward(read_model(tmp_path / "run")), np.load(tmp_path / "run" / "analysis.npz")["probes"][:2]
    probabilities, found = jax.jit(forward.explained)(forward.weights, evaluation_view(pixels, forward.data))
    maps = forward._backbone.apply(
        forward.stored.frozen_backbone, evaluation_view(pixels, forward.data), train=False
    ).maps
    kernel = forward.weights["params"]["source_only"]["classifier"]["kernel"][:, probabilities.argmax(axis=1)]
    expected = np.einsum("byxc,cb->byx", maps, kernel).clip(min=0) / 4
    assert expected.any()
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)
