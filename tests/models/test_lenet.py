import functools
import math

import flax.linen as nn
import jax
import numpy as np
import pytest

from uda_jax import InputError, train_and_evaluate
from uda_jax.models.architectures import BACKBONES


def by_library_layers(params, images):
    maps = images @ np.array([[0.299], [0.587], [0.114]], np.float32)
    for name, channels in (("conv1", 20), ("conv2", 50)):
        maps = nn.Conv(channels, (5, 5), padding="VALID").apply({"params": params[name]}, maps)
        maps = nn.relu(nn.max_pool(maps, (2, 2), (2, 2)))
    return nn.relu(maps.reshape(len(maps), -1) @ params["fc1"]["kernel"] + params["fc1"]["bias"])


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize(("side", "on_one_cpu"), [(28, False), (28, True), (19, True), (16, True), (38, True)])
def test_the_convolution_and_the_pooling_equal_flaxs_in_value_and_gradient(side, on_one_cpu):
    images = np.random.default_rng(0).normal(size=(3, side, side, 3)).astype(np.float32)
    lenet = BACKBONES["lenet_plain"].build(on_one_cpu=on_one_cpu)
    params = jax.tree.map(lambda x: x + 0.01, jax.jit(lenet.init)(jax.random.key(0), images, train=True)["params"])
    if side == 28:
        assert sum(math.prod(x.shape) for x in jax.tree.leaves(params)) == 520 + 25_050 + 400_500

    def results(features):
        return jax.tree.leaves(jax.jit(jax.value_and_grad(lambda params: (features(params) ** 2).mean()))(params))

    ours = results(lambda params: lenet.apply({"params": params}, images, train=True).pooled)
    for found, expected in zip(ours, results(lambda params: by_library_layers(params, images)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


IMAGES = np.random.default_rng(0).normal(size=(8, 20, 20, 3)).astype(np.float32) * 4
IS_TARGET = np.arange(8) % 2 == 1


@pytest.fixture(scope="module")
def variables():
    return jax.jit(lambda key: BACKBONES["lenet_digits"].build().init(key, IMAGES, train=False))(jax.random.key(0))


def trained_on(variables, images, is_target, **options):
    lenet = BACKBONES["lenet_digits"].build(**options)
    encoding, mutated = lenet.apply(variables, images, is_target, train=True, method="in_domains", mutable=True)
    return encoding.pooled, mutated["batch_stats"]


def assert_close(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, expected)


@pytest.mark.usefixtures("full_precision")
def test_the_digits_lenet_ignores_brightness_contrast_and_the_inks_sign(variables):
    def features(images, **options):
        lenet = BACKBONES["lenet_digits"].build(**options)
        return jax.jit(functools.partial(lenet.apply, train=False))(variables, images).pooled

    expected = features(IMAGES)
    assert np.abs(expected[0] - expected[1]).max() > 0.1
    np.testing.assert_allclose(features(3 - 2 * IMAGES, on_one_cpu=True), expected, atol=0.02)
    assert np.isfinite(features(np.ones_like(IMAGES))).all()


@pytest.mark.usefixtures("full_precision")
def test_each_domain_has_its_own_batch_statistics_and_the_targets_are_kept(variables):
    run = jax.jit(functools.partial(trained_on, variables))
    features, kept = run(IMAGES, IS_TARGET)
    (source, of_source), (target, of_target) = (run(IMAGES[number::2], IS_TARGET[number::2]) for number in (0, 1))
    assert_close((features[::2], features[1::2], kept), (source, target, of_target))
    assert np.abs(of_source["bn2"]["mean"] - of_target["bn2"]["mean"]).max() > 1e-3
    assert_close(of_source, run(IMAGES[::2], IS_TARGET[1::2])[1])  # Without target images, the source's are kept.


@pytest.mark.usefixtures("full_precision")
def test_the_domains_statistics_cover_the_batches_of_all_devices(variables):
    on_each = jax.vmap(functools.partial(trained_on, variables, axis_name="devices"), axis_name="devices")
    features, _ = jax.jit(on_each)(IMAGES.reshape(2, 4, 20, 20, 3), IS_TARGET.reshape(2, 4))
    assert_close(features.reshape(8, -1), jax.jit(trained_on)(variables, IMAGES, IS_TARGET)[0])


@pytest.mark.parametrize(("backbone", "side"), [("lenet", 15), ("lenet", 224), ("alexnet", 62)])
def test_an_image_size_that_the_backbone_cannot_take_is_refused(make_config, tmp_path, backbone, side):
    with pytest.raises(InputError, match=f"data.image_size is {side}, but {backbone} takes"):
        train_and_evaluate(make_config(model__backbone=backbone, data__image_size=side), tmp_path / "run")
