"""Joined backbones, `model.backbone=auto`, and class names."""

import logging
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images
from uda_jax.configs import custom

from tests.support import assert_reproduces, hub_weights_or_skip
from uda_jax import InputError, load, train_and_evaluate
from uda_jax.inference.model_file import read_model
from uda_jax.models.architectures import BACKBONES
from uda_jax.models.backbones import BEST_BACKBONE, FAST_BACKBONE
from uda_jax.settings.defaults import settings_of
from uda_jax.settings.keys import by_dotted_key
from uda_jax.tasks import features

full = pytest.mark.full


def assert_it_predicts_as_in_the_run(workdir, target):
    found = load(workdir).predict(target)
    assert_reproduces(workdir, zip(found.paths, found.labels, found.confidence, strict=True))


@full
def test_joined_backbones_share_the_cache_of_their_parts(make_config, folders, tmp_path, capsys):
    extracted = []
    for name, backbone in (("other", "lenet+small_cnn"), ("run", "small_cnn+lenet")):
        train_and_evaluate(make_config(model__freeze_backbone=True, model__backbone=backbone), tmp_path / name)
        extracted.append("Features of" in capsys.readouterr().err)
    assert extracted == [True, False]
    assert_it_predicts_as_in_the_run(tmp_path / "run", folders[1])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, BEST_BACKBONE),
        ({"method": "scda", "model.freeze_backbone": True}, BEST_BACKBONE),
        ({"model.freeze_backbone": False}, FAST_BACKBONE),
        ({"model.lora_rank": 4}, FAST_BACKBONE),
        ({"method": "dcan"}, FAST_BACKBONE),
        ({"model.weights": "mine.safetensors"}, FAST_BACKBONE),
    ],
)
def test_auto_is_the_best_backbone_that_can_do_what_the_config_asks(changes, expected, no_network):
    assert settings_of(by_dotted_key(custom.get_config()) | changes).model.backbone == expected


def test_auto_keeps_the_backbone_and_the_preprocessing_of_a_run_that_it_resumes_or_starts_from(make_config, tmp_path):
    own = {"data__interpolation": "nearest", "data__crop_fraction": 0.5, "model__freeze_backbone": True}
    train_and_evaluate(make_config(method="auto", **own), first := tmp_path / "first")
    config = make_config(method="auto", model__backbone="auto", model__freeze_backbone=True)
    train_and_evaluate(config, first)
    config.train.start_from = str(first)
    train_and_evaluate(config, tmp_path / "second")
    keys = "model.backbone", "data.interpolation", "data.crop_fraction"
    assert [read_model(tmp_path / "second").config[key] for key in keys] == ["small_cnn", "nearest", 0.5]


def test_a_long_extraction_is_announced_with_the_fast_choice(make_config, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(features, "_LEAST_SAMPLES", 1)
    monkeypatch.setattr(features.timeit, "repeat", lambda *arguments, **options: [99, 32])  # For a sample of 32.
    caplog.set_level(logging.INFO)
    for name in ("first", "cached"):
        train_and_evaluate(make_config(method="auto", model__freeze_backbone=True), tmp_path / name)
    expected = "of 60 images will take about 60 seconds. The fast choice is --config.model.backbone=dinov2_small."
    assert caplog.text.count(expected) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__backbone": "small_cnn+lenet", "model__freeze_backbone": False}, "cannot be trained"),
        ({"model__backbone": "lenet+lenet"}, "each once"),
        ({"model__lora_rank": 4}, "is for transformers"),
        ({"method": "zero_shot"}, "Set model.backbone=siglip2_base"),
    ],
)
def test_a_choice_that_cannot_work_is_refused(make_config, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train_and_evaluate(make_config(**changes), tmp_path / "run")


@full
def test_class_names_classify_photos_and_vote_only_if_they_fit_the_source(tmp_path):
    for name, photo in zip(("a", "b"), load_sample_images().images, strict=True):
        for role, tops in {"source": (40, 80), "target": (60, 100)}.items():
            (folder := tmp_path / role / name).mkdir(parents=True)
            for top in tops:
                Image.fromarray(np.array(photo[top : top + 300, 130:430])).save(folder / f"{top}.png")
    config = {f"data.{role}": tmp_path / role for role in ("source", "target")}
    config |= {"model.backbone": "siglip_base", "model.weights": hub_weights_or_skip(BACKBONES["siglip_base"].weights)}
    config |= {"model.freeze_backbone": True, "train.report": False, "train.steps": 8, "train.precision": "float32"}

    def run(method, first, second):
        (table := tmp_path / "texts.csv").write_text(f"label,text\na,a photo of a {first}\nb,a photo of a {second}\n")
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return train_and_evaluate(config | {"method": method, "data.class_descriptions": table}, tmp_path / "run")

    right, swapped = run("auto", "temple", "flower"), run("auto", "flower", "temple")
    assert (right["zero_shot_accuracy"], swapped["zero_shot_accuracy"]) == (1, 0)
    assert [run["chosen"]["evidence"]["names_weight"] > 0 for run in (right, swapped)] == [True, False]
    assert run("zero_shot", "temple", "flower")["accuracy"]["selected"] == 1
    assert_it_predicts_as_in_the_run(tmp_path / "run", tmp_path / "target")
