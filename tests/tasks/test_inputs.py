"""Whole runs on the forms that data can take."""

import json
import re
import shutil

import pytest
from uda_jax.configs import scda_domainnet

from tests.support import (
    OFFICE31,
    assert_same_bits,
    needs_office31,
    read_checkpoint,
    read_predictions,
    write_class_folders,
)
from uda_jax import InputError, train_and_evaluate
from uda_jax.settings.defaults import resolve
from uda_jax.settings.keys import flatten, to_settings
from uda_jax.training import time_on_cpu


@pytest.mark.full
def test_a_test_set_is_scored_and_never_trained_on(make_config, tmp_path):
    test = write_class_folders(tmp_path / "test", per_class=2, seed=2)
    train_and_evaluate(make_config(), tmp_path / "without")
    result = train_and_evaluate(make_config(data__target_test=str(test)), tmp_path / "with")
    assert_same_bits(read_checkpoint(tmp_path / "with"), read_checkpoint(tmp_path / "without"))
    rows = read_predictions(tmp_path / "with")
    assert [row["path"] for row in rows] == sorted(map(str, test.glob("*/*")))
    assert result["accuracy"]["last"] == sum(row["path"].split("/")[-2] == row["label"] for row in rows) / 6
    with pytest.raises(InputError, match="the test images differ"):
        train_and_evaluate(make_config(), tmp_path / "with")


def test_resizing_and_augmentation_are_stored_with_the_model(make_config, tmp_path):
    chosen = {"resize": "pad", "crop": "none", "flip": False}
    train_and_evaluate(make_config(**{f"data__{key}": value for key, value in chosen.items()}), tmp_path / "run")
    assert chosen.items() <= json.loads((tmp_path / "run" / "config.json").read_text())["config"]["data"].items()
    with pytest.raises(InputError, match=r"data.resize was pad and is now squash"):
        train_and_evaluate(make_config(data__resize="squash"), tmp_path / "run")


def test_skipped_images_are_named(make_config, folders, tmp_path, caplog):
    (folders[1] / "bad.jpg").touch()
    train_and_evaluate(make_config(data__skip_unreadable=True), tmp_path / "run")
    assert re.search(r"Skipping 1 unreadable images:\n .*bad.jpg: not an image", caplog.text)


def test_on_a_cpu_the_time_follows_from_the_networks_operations(monkeypatch, caplog):
    assert time_on_cpu._operations_per_second() > 0
    monkeypatch.setattr(time_on_cpu, "_operations_per_second", lambda: 1e11)
    monkeypatch.setattr(time_on_cpu.jax, "default_backend", lambda: "cpu")
    given = flatten(scda_domainnet.get_config())
    # ResNet-101 takes 7.8 billion multiplications and as many additions an image (He et al., 2016, and torchvision).
    days = 30_000 * 64 * 3 * 15.6e9 / (time_on_cpu._EFFICIENCY * 1e11) / 86_400
    with caplog.at_level("INFO", "uda_jax"):
        for frozen in (False, True):
            time_on_cpu.announce_time_on_cpu(to_settings(resolve(given | {"model.freeze_backbone": frozen}, {})))
    (said,) = re.findall(r"resnet101 for 30000 steps will take roughly (\d+) days.*model.freeze_backbone", caplog.text)
    assert int(said) == pytest.approx(days, rel=0.1)


@needs_office31
@pytest.mark.full
def test_office31_gives_the_same_predictions_in_every_form(make_config, tmp_path):
    domains, classes = ("dslr", "webcam"), sorted(path.name for path in (OFFICE31 / "dslr" / "images").iterdir())
    for domain in domains:
        shutil.copytree(OFFICE31 / domain / "images", tmp_path / domain)
        images = [(image.relative_to(tmp_path), image.parent.name) for image in tmp_path.glob(f"{domain}/*/*")]
        lines = "".join(f"{path} {classes.index(name)}\n" for path, name in images)
        table = "path,label\n" + "".join(f"{path},{name}\n" for path, name in reversed(images))
        (tmp_path / f"{domain}.txt").write_text(lines)
        (tmp_path / f"{domain}.csv").write_text(table)
        (tmp_path / f"{domain}-windows.txt").write_text(lines.replace("/", "\\"), "utf-16", newline="\r\n")
        (tmp_path / f"{domain}-sheet.csv").write_text(
            f"Photos;\n;\n{table.replace(',', ';')};\n", "utf-8-sig", newline="\r\n"
        )
    network = {"model__freeze_backbone": True, "train__steps": 200, "train__log_every": 0, "train__batch_size": 32}

    def run(number, form, **changes):
        names = {
            f"data__{role}": str(form).format(name) for role, name in zip(("source", "target"), domains, strict=True)
        }
        result = train_and_evaluate(make_config(**network, **names, **changes), tmp_path / f"run{number}")
        rows = read_predictions(tmp_path / f"run{number}")
        return result["accuracy"], [(row["path"].split("/")[-2:], row["label"], row["confidence"]) for row in rows]

    expected = run("", "{}", data__dataset="office31", data__root=str(OFFICE31))
    assert len(expected[1]) == 795
    assert expected[0]["last"] > 2 / 31
    forms = [OFFICE31 / "{}", *(tmp_path / f"{{}}{end}" for end in ("", ".txt", ".csv", "-windows.txt", "-sheet.csv"))]
    for number, form in enumerate(forms):
        assert run(number, form) == expected, form
