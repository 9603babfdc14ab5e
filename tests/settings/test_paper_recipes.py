"""Compares each paper config with its source: the SCDA authors' code (BIT-DA/SCDA), or the PFAN paper's section 4.1."""

import importlib
import json
import pkgutil

import numpy as np
import pytest

from tests.support import assert_same_run, interrupt_at, write_class_folders
from uda_jax import InputError, configs, train_and_evaluate
from uda_jax.main import main
from uda_jax.settings.defaults import resolve
from uda_jax.settings.keys import flatten, to_settings

SCDA = {
    "method": "scda",
    **{"model.backbone": "resnet50", "model.weights": "timm/resnet50.tv_in1k", "model.bottleneck": 256},
    **{"model.freeze_backbone": False, "model.frozen_blocks": 0},
    **{"data.image_size": 224, "data.resize": "squash", "data.crop": "random_resized", "data.min_crop_area": 0.08},
    **{"data.flip": True, "data.warp": 0, "data.balanced": False},
    **{"train.steps": 20_000, "train.batch_size": 32, "train.learning_rate": 0.01, "train.backbone_rate": 0.1},
    **{"train.momentum": 0.9, "train.nesterov": True, "train.weight_decay": 1e-3, "train.backbone_optimiser": "sgd"},
    **{"scda.temperature": 10, "scda.threshold": 0.8, "scda.pdd_weight": 1, "scda.mi_weight": 0.1},
    **{"scda.intra": True, "scda.inter": True},
}
PFAN = {
    **{"method": "pfan", "pfan.temperature": 1.8, "model.freeze_backbone": False},
    **{"train.batch_size": 128, "train.learning_rate": 0.01, "train.rate_decay": 10},
    **{"train.momentum": 0.9, "train.nesterov": False},
}
PFAN_ON_PHOTOS = PFAN | {"model.backbone": "alexnet", "model.bottleneck": 256, "model.discriminator": 1024}
RECIPES = {
    "scda_office31": SCDA | {"data.dataset": "office31"},
    "scda_officehome": SCDA | {"data.dataset": "officehome"},
    "scda_domainnet": SCDA
    | {"data.dataset": "domainnet", "data.crop": "center", "train.steps": 30_000}
    | {"model.backbone": "resnet101", "model.weights": "timm/resnet101.tv_in1k"},
    "pfan_office31": PFAN_ON_PHOTOS | {"data.dataset": "office31"},
    "pfan_imageclef": PFAN_ON_PHOTOS | {"data.dataset": "imageclef"},
    "pfan_digits": PFAN
    | {"model.backbone": "lenet_plain", "data.image_size": 28, "data.warp": 0, "data.shift": 0, "data.subsample": True},
}
# docs/methods.md explains each of these.
DEPARTURES = {"pfan_digits": {"model.backbone", "data.shift", "train.batch_size", "train.learning_rate"}}


def shipped_config(name, changes=None):
    config = importlib.import_module(f"uda_jax.configs.{name}").get_config()
    config.update_from_flattened_dict(changes or {})
    return config


def resolved(name):
    return resolve(flatten(shipped_config(name)), {})


def test_every_paper_config_has_a_recipe_here():
    assert set(RECIPES) == {
        module.name for module in pkgutil.iter_modules(configs.__path__) if module.name[:4] in ("scda", "pfan")
    }


@pytest.mark.parametrize("name", RECIPES)
def test_a_config_departs_from_its_recipe_only_where_the_docs_say(name):
    values = resolved(name)
    assert {key for key, value in RECIPES[name].items() if values[key] != value} == DEPARTURES.get(name, set())


@pytest.mark.parametrize("name", [name for name in RECIPES if name.startswith("scda")])
def test_scdas_schedules_equal_the_authors_at_every_step(name):
    values, step = resolved(name), np.arange(0, 20_000, 500)
    progress = step / values["train.steps"]
    np.testing.assert_allclose(np.tanh(values["scda.reversal_ramp"] * progress), np.tanh(step / 2000))
    rate = to_settings(values).recipe.optimiser_for("any", bool).rate(progress)
    np.testing.assert_allclose(rate, 0.01 * (1 + 0.001 * step) ** -0.75)


@pytest.mark.full
def test_a_run_from_before_a_config_was_corrected_goes_on_with_its_stored_config(tmp_path):
    for seed, domain in enumerate(["amazon", "webcam"]):
        write_class_folders(tmp_path / "office" / domain, per_class=4, seed=seed)
    small = {"data.root": str(tmp_path / "office"), "model.backbone": "small_cnn", "data.image_size": 16}
    small |= {"train.steps": 6, "train.checkpoint_every": 2, "train.report": False, "method": "source_only"}
    small |= {"train.log_every": 1}
    earlier, corrected = (
        shipped_config("pfan_office31", small | changes) for changes in ({"train.batch_size": 32}, {})
    )
    with interrupt_at(3):
        train_and_evaluate(earlier, tmp_path / "run")
    with pytest.raises(InputError, match=r"train\.batch_size was 32 and is now 128.*without --config"):
        train_and_evaluate(corrected, tmp_path / "run")

    record = json.loads((tmp_path / "run" / "config.json").read_text())
    del record["config"]["train"]["checkpoint_minutes"]
    (tmp_path / "run" / "config.json").write_text(json.dumps(record))
    assert main([f"--workdir={tmp_path / 'run'}"]) == 0
    assert train_and_evaluate({}, tmp_path / "run") == train_and_evaluate(earlier, tmp_path / "unbroken")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
