"""Joined backbones, `model.backbone=auto`, and class names."""

import json
import logging
import shutil

import flax.linen as nn
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from tests.support import assert_reproduces, hub_weights_or_skip
from uda_jax import InputError, load, train_and_evaluate
from uda_jax.models.backbones import BACKBONES, NO_WEIGHTS, Architecture
from uda_jax.models.layers import Backbone, Encoding
from uda_jax.tasks import ranking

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


class Blind(Backbone):
    """It sees only how the pixels vary, which says nothing of the test images' classes."""

    @nn.compact
    def __call__(self, images, *, train, attention=None):
        return Encoding(nn.Dense(8)(images[:, 0, :, 0] - images[:, 1, :, 0]), None)


@full
@pytest.mark.parametrize(("seconds", "expected"), [(300, "small_cnn"), (0, "blind")])
def test_auto_takes_the_best_backbone_that_it_has_time_for_and_keeps_it(
    make_config, tmp_path, monkeypatch, caplog, seconds, expected
):
    monkeypatch.setitem(BACKBONES, "blind", Architecture(Blind, NO_WEIGHTS))
    monkeypatch.setattr(ranking, "BACKBONES_TO_RANK", ("blind", "small_cnn"))
    monkeypatch.setattr(ranking, "_SECONDS", seconds)
    caplog.set_level(logging.INFO)
    for steps in (0, 2):
        config = make_config(model__backbone="auto", model__freeze_backbone=True, train__extra_steps=steps)
        train_and_evaluate(config, tmp_path / "run")
        assert json.loads((tmp_path / "run" / "config.json").read_text())["config"]["model"]["backbone"] == expected
    assert caplog.text.count("model.backbone=auto chose") == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__backbone": "auto", "model__weights": "mine.safetensors"}, "belongs to one backbone"),
        ({"model__backbone": "small_cnn+lenet", "model__freeze_backbone": False}, "cannot be trained"),
        ({"model__backbone": "lenet+lenet"}, "each once"),
        ({"model__lora_rank": 4}, "is for transformers"),
        ({"method": "zero_shot"}, "Set model.backbone=siglip_base"),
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
