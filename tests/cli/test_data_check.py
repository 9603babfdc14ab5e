"""`uda-jax data`."""

import csv
import http.server
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from tests.support import load_domains, serving, small_cnn_weights, write_class_folders
from uda_jax.main import main
from uda_jax.report.contact_sheet import CAPTION, GAP, TILE


@pytest.fixture
def flags(folders, tmp_path):
    values = {"data.source": folders[0], "data.target": folders[1], "data.image_size": 16, "train.steps": 2}
    values |= {"model.backbone": "small_cnn"}
    return ["--config=custom", f"--workdir={tmp_path / 'run'}", *(f"--config.{k}={v}" for k, v in values.items())]


def table(tmp_path, name):
    with (tmp_path / "run" / "data_check" / name).open(newline="", errors="surrogateescape") as file:
        return list(csv.reader(file))


def test_the_report_has_counts_one_sided_classes_duplicates_and_unreadable_files(flags, folders, tmp_path, capsys):
    source, target = folders
    write_class_folders(source, per_class=1, seed=3, classes=["=cmd()\udcff"])
    write_class_folders(target, per_class=2, seed=4, classes=["zebra"])
    image = next(source.glob("red/*"))
    for place in (source / "blue" / "copy.png", target / "loose.png"):
        shutil.copy(image, place)
    (target / "red" / "bad.jpg").touch()

    assert main(["data", *flags]) == 2
    report, errors = capsys.readouterr()
    assert re.search(r"\nblue +8 +13\n(.*\n){2}zebra +0 +2\n\(no label\) +0 +1\n\(all\) +23 +42\n", report)
    assert "only in the source, not in the target: =cmd()" in report
    assert "only in the target: zebra" in report
    for kind in ("within the source", "across the source and the target", "under different labels"):
        assert f"Duplicates {kind}: 1, such as" in report
    assert "within the target" not in report
    assert "bad.jpg: not an image" in errors
    assert table(tmp_path, "counts.csv")[:2] == [["class", "source", "target"], ["'=cmd()\udcff", "1", "0"]]
    copies = {str(image), str(source / "blue" / "copy.png"), str(target / "loose.png")}
    assert {row[2] for row in table(tmp_path, "duplicates.csv")[1:]} == copies
    assert table(tmp_path, "unreadable.csv")[1:] == [[f"{target / 'red' / 'bad.jpg'}: not an image"]]

    assert main(["data", *flags, "--config.data.skip_unreadable"]) == 0
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["data_check"]


def test_the_contact_sheet_shows_the_networks_input(flags, folders, tmp_path):
    assert main(["data", *flags, "--config.data.resize=pad"]) == 0
    sheet = np.asarray(Image.open(tmp_path / "run" / "data_check" / "contact_sheet.png"))
    height = TILE + 2 * CAPTION + GAP
    assert len(sheet) == 4 * height
    evaluation, training = (sheet[top + CAPTION :, GAP:][:TILE:8, :TILE:8] for top in (0, height))
    stored = load_domains(*folders, image_size=18, resize="pad").source.pixels[0]
    np.testing.assert_array_equal(evaluation, stored[1:17, 1:17])
    assert (training != evaluation).any()


@pytest.mark.full
def test_after_it_a_run_asks_the_hub_for_nothing_and_prepares_nothing(flags, tmp_path):
    weights, requests = safetensors.numpy.save(small_cnn_weights(0)), []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_response(200)
            for name, value in {"X-Repo-Commit": "a" * 40, "ETag": "b" * 40, "Content-Length": len(weights)}.items():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(weights)

    def run(command):
        arguments = [command, *flags, "--config.model.weights=some/weights", "--config.model.freeze_backbone"]
        environment = {"HF_ENDPOINT": hub.rstrip("/"), "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        environment = os.environ | environment | {"HF_HUB_OFFLINE": "0"}
        done = subprocess.run([sys.executable, "-m", "uda_jax.main", *arguments], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stderr.decode()

    with serving(Hub) as hub:
        assert re.search(r"(?s)Downloading model.safetensors of some/weights.*Decoding.*Features", run("data"))
        assert requests
        requests.clear()
        assert not re.search("Downloading|Decoding|Features", run("train"))
        assert not requests
