import math

import jax
import numpy as np
import pytest
from sklearn.datasets import load_sample_images

from tests.support import hub_weights_or_skip
from uda_jax.data.augment import evaluation_view
from uda_jax.data.settings import DataSettings
from uda_jax.models.architectures import BACKBONES
from uda_jax.models.backbones import ModelSettings, initial_variables

# For each of scikit-learn's two photos, the mean of timm's features and the strongest of them, by position.
# benchmarks/parity.py prints these.
TIMM = {
    "resnet18.a1_in1k": [
        (0.15848, {349: 1.543, 44: 1.4355, 64: 1.2222, 231: 1.1974, 439: 1.176, 171: 1.168}),
        (0.18141, {203: 2.1054, 65: 1.8875, 108: 1.6748, 347: 1.4666, 112: 1.3719, 73: 1.3529}),
    ],
    "resnet50.tv_in1k": [
        (0.46174, {163: 3.9647, 806: 3.57, 1307: 3.263, 1049: 2.9922, 1176: 2.6383, 1600: 2.6354}),
        (0.50829, {632: 4.0896, 1770: 3.7796, 329: 3.7562, 1879: 3.4832, 467: 3.3987, 584: 3.1069}),
    ],
    "resnet50.a1_in1k": [
        (0.04300, {1513: 1.8664, 738: 1.8467, 946: 1.2422, 1384: 1.2151, 2014: 1.0632, 678: 1.046}),
        (0.05693, {586: 1.9082, 931: 1.8273, 284: 1.8002, 1231: 1.4612, 838: 1.4304, 42: 1.4}),
    ],
}


@pytest.mark.parametrize("on_one_cpu", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("weights", TIMM)
def test_pretrained_features_equal_timms(weights, on_one_cpu):
    name = weights.partition(".")[0]
    variables = initial_variables(ModelSettings(name, hub_weights_or_skip(f"timm/{weights}")), 224, seed=0)
    photos = np.stack([photo[100:324, 200:424] for photo in load_sample_images().images])
    with jax.default_matmul_precision("highest"):
        encode = jax.jit(BACKBONES[name].build(on_one_cpu=on_one_cpu).apply, static_argnames="train")
        encoding = encode(variables, evaluation_view(photos, DataSettings()), train=False)
    for features, (mean, strongest) in zip(np.asarray(encoding.pooled), TIMM[weights], strict=True):
        assert features.mean() == pytest.approx(mean, abs=1e-4)
        assert {index: features[index] for index in strongest} == pytest.approx(strongest, abs=1e-3)


# torchvision's published counts, which include a classifier for 1000 classes.
@pytest.mark.parametrize(
    ("name", "parameters", "width"),
    [
        ("resnet18", 11_689_512, 512),
        ("resnet34", 21_797_672, 512),
        ("resnet50", 25_557_032, 2048),
        ("resnet101", 44_549_160, 2048),
        ("resnet152", 60_192_808, 2048),
    ],
)
def test_each_depth_has_torchvisions_size_and_computes_in_bfloat16(name, parameters, width):
    backbone = BACKBONES[name].build(dtype="bfloat16")
    images = np.zeros((2, 224, 224, 3), np.float32)
    encoding, variables = jax.eval_shape(lambda: backbone.init_with_output(jax.random.key(0), images, train=True))
    assert sum(math.prod(x.shape) for x in jax.tree.leaves(variables["params"])) + 1000 * (width + 1) == parameters
    assert (encoding.maps.shape, encoding.maps.dtype.name) == ((2, 7, 7, width), "bfloat16")
    assert {x.dtype.name for x in jax.tree.leaves((variables, encoding.pooled))} == {"float32"}
