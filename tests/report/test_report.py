import base64
import json
import re
import shutil
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from tests.support import AWKWARD_CLASSES, tiny_config, write_class_folders
from uda_jax import train_and_evaluate
from uda_jax.data.augment import evaluation_view
from uda_jax.inference.forward import Forward
from uda_jax.inference.model_file import read_model
from uda_jax.main import main
from uda_jax.report.measures import a_distance

full = pytest.mark.full
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
WITHOUT_LABELS = ["coverage", "curves", "terms", "tsne", "predicted", "activations", "noise"]
ALL = [*WITHOUT_LABELS[:3], "pseudo_labels", "tsne", "confusion", "classes", *WITHOUT_LABELS[4:]]


def figures_of(path):
    """Returns the texts in each figure of a report, by the id of its section."""
    found = re.findall(
        r'<section id="(\w+)">[^"]*"note">[^<]*</p><img src="data:image/svg\+xml;base64,([^"]+)', path.read_text()
    )
    trees = {name: ElementTree.fromstring(base64.b64decode(text)) for name, text in found}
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
    titles = {text for text in figures_of(tmp_path / "comparison.html")["tsne"] if ": by " in text}
    assert titles == {"1. run: by domain", "1. run: by class", "2. adapted: by class"}


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
@pytest.mark.full
def test_in_a_browser_every_figure_is_drawn_offline_and_names_stay_text(moved, tmp_path):
    assert main(["report", "--workdir=run"]) == 0
    report, requests, complaints = moved / "report.html", [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page = browser.new_page()
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(report.as_uri())
        colours = page.evaluate("""[...document.images].map(image => {
            const canvas = new OffscreenCanvas(200, 200).getContext("2d");
            canvas.drawImage(image, 0, 0, 200, 200);
            return new Set(new Uint32Array(canvas.getImageData(0, 0, 200, 200).data.buffer)).size;
        })""")
        sections = page.eval_on_selector_all("section", "all => all.map(section => section.id)")
        cells, scripts = page.locator("#classes td").all_text_contents(), page.locator("script").count()
        headline = page.locator(".headline").inner_text()
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
    assert not complaints
    assert sections == [*ALL, "uncertain"]
    assert len(colours) == len(ALL) + 24
    assert min(colours) > 20
    assert (scripts, set(AWKWARD_CLASSES) - set(cells)) == (0, set())
    assert re.search(r"[+-][\d.]+ points", headline)
    figures = figures_of(report)
    assert {*AWKWARD_CLASSES, "Before (source_only)", "After (pfan)"} <= set(figures["confusion"])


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


def test_the_a_distance_runs_from_0_to_2_whatever_the_domains_sizes():
    source, target = np.split(np.random.default_rng(0).normal(size=(700, 4)), [500])
    assert a_distance(source, target) < 0.25
    assert a_distance(source, target + 10) == 2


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
