import types

import jax
import pytest
from uda_jax.configs import base_config

from uda_jax import InputError
from uda_jax.settings.config_files import load_config
from uda_jax.settings.defaults import resolve
from uda_jax.settings.keys import flatten


def resolved(name, stored=None, **overrides):
    overrides = {key.replace("__", "."): text for key, text in overrides.items()}
    return resolve(flatten(load_config(name, overrides)), stored or {})


def test_placeholders_are_typed():
    config = base_config()
    assert config.train.learning_rate is None
    config.train.learning_rate = 1
    config.scda.temperature = 2.5
    with pytest.raises(TypeError):
        config.train.steps = "many"
    assert isinstance(flatten(config)["train.learning_rate"], float)


@pytest.mark.parametrize(
    ("overrides", "weights"),
    [
        ({}, "timm/resnet50.tv_in1k"),
        ({"model__backbone": "resnet101"}, "timm/resnet101.tv_in1k"),
        ({"model__backbone": "resnet18"}, "timm/resnet18.a1_in1k"),
        ({"model__backbone": "small_cnn"}, "none"),
        ({"model__weights": "None"}, "none"),
    ],
)
def test_the_paper_configs_weights_follow_the_backbone(overrides, weights):
    assert resolved("scda_office31", **overrides)["model.weights"] == weights


def test_bfloat16_instructions_are_used_only_for_a_frozen_transformer(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr("uda_jax.models.precision.cpu_has_bfloat16", lambda: True)
    changes = {}, {"model.backbone": "resnet18"}, {"model.lora_rank": "4"}
    assert [resolved("custom", **each)["train.precision"] for each in changes] == ["bfloat16", "float32", "float32"]


@pytest.mark.parametrize(
    ("backend", "capabilities", "precision"),
    [
        ("cpu", [None], "float32"),
        ("tpu", [None], "bfloat16"),
        *(("gpu", [capability], "float32") for capability in ("6.0", "7.0", "7.5")),  # P100, V100 and T4.
        *(("gpu", [capability], "bfloat16") for capability in ("8.0", "9.0", "12.0", "gfx90a")),
        ("gpu", ["8.0", "7.5"], "float32"),
    ],
)
def test_precision_follows_the_hardware_unless_a_run_resumes(monkeypatch, backend, capabilities, precision):
    devices = [
        types.SimpleNamespace(compute_capability=capability) if capability else object() for capability in capabilities
    ]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr("uda_jax.models.precision.cpu_has_bfloat16", lambda: False)
    assert resolved("custom")["train.precision"] == precision
    assert resolved("custom", stored={"train.precision": "float32"})["train.precision"] == "float32"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train__stesp": "1"}, "Did you mean 'train.steps'"),
        ({"steps": "1"}, "Did you mean 'train.steps'"),
        ({"train__steps": "1.5"}, "whole number"),
        ({"train__steps": "0"}, "train.steps is 0.*at least 1"),
        ({"train__learning_rate": "nan"}, "train.learning_rate is nan.*finite"),
        ({"train__learning_rate": "inf"}, "train.learning_rate is inf.*finite"),
        ({"scda__temperature": "0"}, "scda.temperature is 0.0.*above 0"),
        ({"scda__inter": "maybe"}, "True or False"),
        ({"model__backbone": "resnet-50"}, "Did you mean 'resnet50'"),
        ({"parallel": "pmpa"}, "Did you mean 'pmap'"),
        ({"method": "source-only"}, "Did you mean 'source_only'"),
    ],
)
def test_a_bad_override_is_explained(overrides, message):
    with pytest.raises(InputError, match=message):
        resolved("custom", **overrides)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("config.train.stesp = 5", "Did you mean 'train.steps'"),
        ("config.train.steps = 'x'", "line 4.*TypeError"),
        ("config = None", "must define get_config"),
        ("config = (", "SyntaxError"),
    ],
)
def test_a_mistake_in_a_config_file_is_explained(tmp_path, body, message):
    lines = ["from uda_jax.configs import base_config", "def get_config():", " config = base_config()", f" {body}"]
    (tmp_path / "mine.py").write_text("\n".join([*lines, " return config"]))
    with pytest.raises(InputError, match=message):
        resolved(str(tmp_path / "mine.py"))


def test_an_unknown_config_names_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'scda_office31'"):
        resolved("scda_office")


@pytest.mark.parametrize(
    ("backend", "changes", "frozen"),
    [
        ("cpu", {}, True),
        ("gpu", {}, True),
        ("tpu", {}, True),
        ("tpu", {"model__freeze_backbone": "False"}, False),
        ("cpu", {"model__freeze_backbone": "False"}, False),
        ("cpu", {"model__backbone": "small_cnn"}, False),
        ("cpu", {"model__weights": "None"}, False),
        ("cpu", {"model__frozen_blocks": "2"}, False),
        ("cpu", {"method": "dcan"}, False),
        ("gpu", {"stored": {"model.freeze_backbone": False}}, False),
    ],
)
def test_custom_freezes_a_pretrained_backbone_on_any_hardware(monkeypatch, backend, changes, frozen):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    assert resolved("custom", **changes)["model.freeze_backbone"] is frozen


def test_dinov2_is_fine_tuned_more_gently_unless_the_rate_is_set():
    trains = {"model__freeze_backbone": "False"}
    changes = trains, {"model__backbone": "resnet50"}, trains | {"train__backbone_rate": "0.5"}
    assert [resolved("custom", **each)["train.backbone_rate"] for each in changes] == [0.01, 0.1, 0.5]
    assert [resolved("custom", **each)["train.backbone_optimiser"] for each in changes] == [
        "relative_adam",
        "sgd",
        "relative_adam",
    ]
