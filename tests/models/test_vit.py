import functools

import jax
import numpy as np
import pytest
from sklearn.datasets import load_sample_images

import uda_jax
from tests.support import (
    assert_reproduces,
    assert_same_run_but_for_rounding,
    hub_weights_or_skip,
    read_checkpoint,
)
from uda_jax import InputError, train_and_evaluate
from uda_jax.data.augment import evaluation_view
from uda_jax.data.settings import DataSettings
from uda_jax.inference.forward import Forward
from uda_jax.inference.model_file import flattened, read_model
from uda_jax.main import main
from uda_jax.models.architectures import BACKBONES
from uda_jax.models.backbones import ModelSettings, initial_variables
from uda_jax.models.layers import unit_length
from uda_jax.models.texts import embed_texts
from uda_jax.models.transformer import BlockForm

# For each of scikit-learn's two photos, the mean of the transformers library's features and the strongest of them.
REFERENCE = {
    "dinov2_small": [
        (-0.01325, {88: 7.5544, 373: 6.8039, 29: 6.486, 340: 6.4612, 325: 5.8055, 61: 5.6748}),
        (0.01608, {22: 8.5555, 73: 8.237, 334: 8.2081, 365: 7.4255, 135: 6.5211, 18: 6.0712}),
    ],
    "dinov2_base": [
        (-0.01033, {280: 6.2943, 147: 5.0165, 441: 5.0011, 516: 4.7369, 317: 4.722, 383: 4.4984}),
        (-0.00454, {4: 6.842, 661: 5.2792, 385: 4.7432, 28: 4.7245, 571: 4.7195, 64: 4.6942}),
    ],
    "siglip_base": [
        (0.03602, {78: 5.2323, 759: 4.9285, 153: 3.9079, 650: 3.0913, 301: 3.055, 523: 2.7399}),
        (0.05014, {78: 7.114, 759: 6.8236, 153: 4.2346, 301: 3.966, 650: 3.8863, 535: 1.8085}),
    ],
    "vit_b16": [
        (-0.01974, {416: 4.889, 577: 3.0165, 240: 2.9614, 668: 2.6114, 553: 2.4823, 634: 2.3837}),
        (-0.01962, {416: 4.3616, 260: 2.6921, 240: 2.663, 40: 2.5914, 663: 2.5794, 555: 2.5445}),
    ],
}


@pytest.fixture
def tiny(monkeypatch, make_config):
    """Makes a config with a DINOv2 of three narrow blocks."""
    real = BACKBONES["dinov2_small"]
    build = functools.partial(
        real.build, width=8, form=BlockForm(heads=2, layer_scale=True), depth=3, patch=4, trained_grid=5
    )
    changes = {"weights": "none", "sides": range(4, 99, 4)}
    monkeypatch.setitem(BACKBONES, "dinov2_small", real._replace(build=build, **changes))
    return functools.partial(make_config, model__backbone="dinov2_small", train__steps=2)


def features_of_the_photos(name, **options):
    variables = initial_variables(ModelSettings(name, hub_weights_or_skip(BACKBONES[name].weights)), 224, seed=0)
    photos = np.stack([photo[100:324, 200:424] for photo in load_sample_images().images])
    encode = jax.jit(BACKBONES[name].build(**options).apply, static_argnames="train")
    return np.asarray(encode(variables, evaluation_view(photos, DataSettings()), train=False).pooled)


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize(
    ("name", "on_one_cpu"),
    [("dinov2_small", True), *(pytest.param(name, False, marks=pytest.mark.full) for name in REFERENCE)],
)
def test_pretrained_features_equal_the_references(name, on_one_cpu):
    for features, (mean, strongest) in zip(
        features_of_the_photos(name, on_one_cpu=on_one_cpu), REFERENCE[name], strict=True
    ):
        assert features.mean() == pytest.approx(mean, abs=1e-4)
        assert {index: features[index] for index in strongest} == pytest.approx(strongest, abs=1e-3)


@pytest.mark.full
@pytest.mark.usefixtures("full_precision")
def test_siglips_logits_equal_those_of_transformers():
    texts = ["this is a photo of a temple", "A Desk-Lamp, (LED); 40 W!", "  crème   brûlée_2 ", "very " * 70 + "long"]
    features = unit_length(features_of_the_photos("siglip_base", on_one_cpu=True))
    model = ModelSettings("siglip_base", BACKBONES["siglip_base"].weights)
    expected = [[9.495, -7.683, -7.971, 1.353], [-0.502, -5.522, -1.049, 3.707]]
    np.testing.assert_allclose(features @ embed_texts(model, texts, lambda count: None).T, expected, atol=2e-3)


@pytest.mark.parametrize(("name", "width", "grid"), [("vit_b16", 768, 7), ("dinov2_base", 768, 8)])
def test_in_bfloat16_the_weights_and_features_stay_float32(name, width, grid):
    backbone, images = BACKBONES[name].build(dtype="bfloat16"), np.zeros((2, 112, 112, 3), np.float32)
    encoding, variables = jax.eval_shape(lambda: backbone.init_with_output(jax.random.key(0), images, train=True))
    assert (encoding.pooled.shape, encoding.maps.shape) == ((2, width), (2, grid, grid, width))
    assert {x.dtype.name for x in jax.tree.leaves((variables, encoding.pooled))} == {"float32"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("backbone", "frozen"),
    [
        ("dinov2_small", {"patches", "cls_token", "position_embeddings", "block0"}),
        ("resnet18", {"conv1", "bn1", "layer1.0"}),
    ],
)
def test_frozen_blocks_keep_their_bits_and_all_others_train(tiny, tmp_path, backbone, frozen):
    config = tiny(model__backbone=backbone, model__weights="none", model__frozen_blocks=1, train__backbone_rate=1.0)
    train_and_evaluate(config, tmp_path / "run")
    before = initial_variables(ModelSettings(backbone), 16, seed=0)["params"]
    after = read_model(tmp_path / "run", "last").variables["params"]["backbone"]
    assert {name for name in before if jax.tree.all(jax.tree.map(np.array_equal, before[name], after[name]))} == frozen


@pytest.mark.full
def test_with_a_lora_rank_only_the_low_rank_layers_train(tiny, folders, tmp_path):
    train_and_evaluate(tiny(model__lora_rank=2), tmp_path / "run")
    before = flattened(initial_variables(ModelSettings("dinov2_small"), 16, seed=0)["params"])
    after = flattened(read_model(tmp_path / "run", "last").variables["params"]["backbone"])
    assert all(np.array_equal(array, after[path]) for path, array in before.items())
    ups = [array for path, array in after.items() if path.endswith("_lora/up/kernel")]
    assert (len(ups), all(array.any() for array in ups)) == (3 * 6, True)
    found = uda_jax.load(tmp_path / "run").predict(folders[1])
    assert_reproduces(tmp_path / "run", zip(found.paths, found.labels, found.confidence, strict=True))


@pytest.mark.full
@pytest.mark.parametrize("method", ["dcan+scda", "tada"])
def test_methods_act_inside_it_alike_on_eight_devices_and_with_checkpointing(tiny, tmp_path, use_eight_devices, method):
    # At random weights all class tokens are nearly alike, and the bottleneck's batch norm would magnify rounding.
    tiny = functools.partial(tiny, method=method, model__bottleneck=0)
    train_and_evaluate(tiny(), tmp_path / "one")
    use_eight_devices()
    train_and_evaluate(tiny(model__gradient_checkpointing=True), tmp_path / "eight")
    assert_same_run_but_for_rounding(tmp_path / "eight", tmp_path / "one")
    if method == "dcan+scda":
        assert read_checkpoint(tmp_path / "one")["params/dcan/gates/block0.expand"].any()


@pytest.mark.full
@pytest.mark.parametrize("frozen", [True, False])
def test_a_finished_run_predicts_exports_and_has_activation_maps(tiny, folders, tmp_path, frozen):
    train_and_evaluate(tiny(model__freeze_backbone=frozen), tmp_path / "run")
    found = uda_jax.load(tmp_path / "run").predict(folders[1])
    assert_reproduces(tmp_path / "run", zip(found.paths, found.labels, found.confidence, strict=True))
    assert main(["export", f"--workdir={tmp_path / 'run'}"]) == 0
    forward = Forward(read_model(tmp_path / "run"))
    pixels = np.random.default_rng(0).integers(0, 256, (4, 18, 18, 3), np.uint8)
    _, maps = jax.jit(forward.explained)(forward.weights, evaluation_view(pixels, forward.data))
    assert maps.shape == (4, 4, 4)
    assert np.ptp(maps) > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__backbone": "dinov2_small", "data__image_size": 8}, "takes 14 to 1024"),
        ({"model__backbone": "vit_b16", "model__frozen_blocks": 13}, "vit_b16 has 12 that can be frozen"),
        ({"model__frozen_blocks": 1}, "small_cnn has 0 that can be frozen"),
    ],
)
def test_what_a_backbone_cannot_take_is_refused(make_config, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train_and_evaluate(make_config(**changes), tmp_path / "run")
