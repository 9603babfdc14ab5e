import jax
import numpy as np
import pytest
from sklearn.datasets import load_sample_images

from benchmarks.parity import write_random_alexnet
from uda_jax import InputError, train_and_evaluate
from uda_jax.data.augment import evaluation_view
from uda_jax.data.settings import DataSettings
from uda_jax.models.architectures import BACKBONES
from uda_jax.models.backbones import ModelSettings, initial_variables

# By image size, for each of scikit-learn's two photos: the mean of torchvision's features and the strongest of them.
# benchmarks/parity.py prints these. At 150 pixels the adaptive pooling enlarges the maps.
TORCHVISION = {
    224: [
        (1.59091, {3127: 15.9714, 2083: 14.4372, 2645: 13.2084, 156: 12.7763, 3308: 12.64, 3803: 12.3893}),
        (1.50822, {2083: 14.1244, 279: 12.687, 3455: 12.6509, 156: 12.5768, 3803: 12.091, 3127: 11.9392}),
    ],
    150: [
        (1.78072, {2083: 16.4688, 3308: 15.8035, 3127: 15.651, 279: 14.578, 530: 14.4775, 3803: 13.5559}),
        (1.50062, {2083: 13.4819, 3127: 13.2269, 279: 13.1356, 156: 12.8891, 3803: 12.7833, 3226: 12.3781}),
    ],
}


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    path = tmp_path_factory.mktemp("alexnet") / "weights.safetensors"
    write_random_alexnet(str(path))
    yield initial_variables(ModelSettings("alexnet", str(path)), 224, seed=0)
    path.unlink()


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("side", TORCHVISION)
def test_features_equal_torchvisions_on_the_same_weights(variables, side):
    photos = np.stack([photo[100 : 100 + side, 200 : 200 + side] for photo in load_sample_images().images])
    encode = jax.jit(BACKBONES["alexnet"].build().apply, static_argnames="train")
    encoding = encode(variables, evaluation_view(photos, DataSettings(image_size=side)), train=False)
    for features, (mean, strongest) in zip(np.asarray(encoding.pooled), TORCHVISION[side], strict=True):
        assert features.mean() == pytest.approx(mean, abs=1e-4)
        assert {index: features[index] for index in strongest} == pytest.approx(strongest, abs=1e-3)


def test_without_weights_the_error_names_the_key(make_config, tmp_path):
    with pytest.raises(InputError, match=r"model\.weights"):
        train_and_evaluate(make_config(model__backbone="alexnet", data__image_size=64), tmp_path / "run")
