"""Backbones of a user's own."""

import re
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx, traverse_util

import uda_jax
from tests.support import REPOSITORY, read_predictions
from uda_jax import InputError, models, train_and_evaluate
from uda_jax.data.augment import evaluation_view
from uda_jax.data.settings import DataSettings
from uda_jax.inference.model_file import read_model
from uda_jax.main import main
from uda_jax.models.architectures import BACKBONES

CONFIG = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/backbones.md").read_text(), re.DOTALL)[0]


class Colours(nn.Module):
    width: int = 3
    fault: str = ""

    @nn.compact
    def __call__(self, images, *, train):
        if self.fault == "collection":
            self.variable("counts", "calls", lambda: 0.0)
        features = nn.Dense(self.width)(images.mean(axis=(1, 2)))
        return (features, features) if self.fault == "pair" else features


WEIGHTS = {"params": {"Dense_0": {"kernel": 3 * np.eye(3), "bias": np.zeros(3)}}}


@pytest.fixture(autouse=True)
def _forget_registered_backbones():
    with mock.patch.dict(BACKBONES):
        yield


@pytest.mark.full
def test_the_example_trains_reports_predicts_and_is_not_resumed_after_an_edit(folders, tmp_path, capsys):
    file, workdir = tmp_path / "mine.py", f"--workdir={tmp_path / 'run'}"
    settings = {"data.dataset": "custom", "data.source": folders[0], "data.target": folders[1], "train.steps": 2}
    flags = [f"--config={file}", workdir, *(f"--config.{key}={value}" for key, value in settings.items())]
    flags += ["--config.train.baseline=False", "--config.train.report=True"]
    file.write_text(CONFIG)
    assert main(flags) == 0
    assert "Where the model looks" in (tmp_path / "run/report.html").read_text()

    del BACKBONES["mine"]
    assert main(["predict", workdir, f"--input={folders[1]}"]) == 2
    assert "backbone is your own, mine. Pass the --config" in capsys.readouterr().err
    assert main(["predict", workdir, f"--input={folders[1]}", f"--config={file}"]) == 0

    for old, new in (("nn.relu", "nn.tanh"), ("width=32", "width=31")):
        file.write_text(CONFIG.replace(old, new))
        assert main(flags) == 2
        assert "the definitions of the backbone differ" in capsys.readouterr().err


def test_a_frozen_backbone_uses_the_variables_that_it_was_registered_with(make_config, folders, tmp_path):
    models.register("colours", Colours(), WEIGHTS)
    config = make_config(model__backbone="colours", model__freeze_backbone=True, model__bottleneck=0)
    train_and_evaluate(config, tmp_path / "run")
    arrays = safetensors.numpy.load_file(tmp_path / "run" / "model.safetensors")
    stored = traverse_util.unflatten_dict(arrays, sep="/")["frozen"]
    assert jax.tree.all(jax.tree.map(np.array_equal, stored["params"]["network"], WEIGHTS["params"]))
    red = read_predictions(tmp_path / "run")[-1]["path"]
    assert uda_jax.load(tmp_path / "run").predict(red).features.argmax() == 0


class InNnx(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List(
            [nnx.Conv(3, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)]
        )

    def __call__(self, images):
        for layer in self.layers:
            images = layer(images)
        return images


def test_an_nnx_module_starts_from_its_weights_and_trains_a_copy(make_config, tmp_path):
    models.register("mine", module := InNnx(nnx.Rngs(0)))
    pixels = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    features = uda_jax.extract_features(pixels, "mine", config={"data.image_size": 16, "data.crop": "none"})
    train_and_evaluate(
        make_config(model__backbone="mine", model__freeze_backbone=False, train__backbone_rate=1.0), tmp_path / "run"
    )
    module.eval()
    expected = module(evaluation_view(pixels, DataSettings(image_size=16))).mean(axis=(1, 2))
    np.testing.assert_allclose(features, expected, atol=1e-5)
    trained = {kind: its["backbone"]["network"] for kind, its in read_model(tmp_path / "run", "last").variables.items()}
    assert not np.allclose(trained["params"]["layers.0.kernel"], module.layers[0].kernel[...])
    assert trained["batch_stats"]["layers.1.mean"].all()


@pytest.mark.parametrize(
    ("arguments", "changes", "message"),
    [
        (("Mine", Colours()), {}, "cannot be named"),
        (("mine", Colours), {}, "must be an instance"),
        (("mine", Colours(), WEIGHTS["params"]), {}, 'with "params"'),
        (("mine", Colours(width=4), WEIGHTS), {}, "do not fit its module at params/Dense_0/bias"),
        (("mine", nnx.Dropout(0.5), WEIGHTS), {}, "holds its own weights"),
        (("mine", nn.Dense(3)), {}, r"must take \(images, \*, train\)"),
        (("mine", Colours(fault="pair")), {}, "must return one array"),
        (("mine", Colours(fault="collection")), {}, "has the collection counts"),
        (("mine", Colours()), {"parallel": "pmap"}, "Set parallel=jit"),
    ],
)
def test_a_backbone_that_cannot_work_is_refused(make_config, tmp_path, arguments, changes, message):
    def run():
        models.register(*arguments)
        train_and_evaluate(make_config(model__backbone="mine", **changes), tmp_path / "run")

    with pytest.raises(InputError, match=message):
        run()
