import math

import flax.linen as nn
import jax
import numpy as np
import pytest

from uda_jax import InputError, train_and_evaluate
from uda_jax.models.backbones import BACKBONES


def by_library_layers(params, images):
    maps = images @ np.array([[0.299], [0.587], [0.114]], np.float32)
    for name, channels in (("conv1", 20), ("conv2", 50)):
        maps = nn.Conv(channels, (5, 5), padding="VALID").apply({"params": params[name]}, maps)
        maps = nn.relu(nn.max_pool(maps, (2, 2), (2, 2)))
    return nn.relu(maps.reshape(len(maps), -1) @ params["fc1"]["kernel"] + params["fc1"]["bias"])


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("side", [28, 19])
def test_the_banded_convolution_and_the_pooling_equal_flaxs_in_value_and_gradient(side):
    images = np.random.default_rng(0).normal(size=(3, side, side, 3)).astype(np.float32)
    lenet = BACKBONES["lenet_plain"].build()
    params = jax.tree.map(lambda x: x + 0.01, jax.jit(lenet.init)(jax.random.key(0), images, train=True)["params"])
    if side == 28:
        assert sum(math.prod(x.shape) for x in jax.tree.leaves(params)) == 520 + 25_050 + 400_500

    def results(features):
        return jax.tree.leaves(jax.jit(jax.value_and_grad(lambda params: (features(params) ** 2).mean()))(params))

    ours = results(lambda params: lenet.apply({"params": params}, images, train=True).pooled)
    for found, expected in zip(ours, results(lambda params: by_library_layers(params, images)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(("backbone", "side"), [("lenet", 15), ("lenet", 224), ("alexnet", 62)])
def test_an_image_size_that_the_backbone_cannot_take_is_refused(make_config, tmp_path, backbone, side):
    with pytest.raises(InputError, match=f"data.image_size is {side}, but {backbone} takes"):
        train_and_evaluate(make_config(model__backbone=backbone, data__image_size=side), tmp_path / "run")
