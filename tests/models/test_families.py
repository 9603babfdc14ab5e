"""Every family of backbones, by its folder, beside what transformers or timm computes for the same files."""

import json
import shutil

import jax
import numpy as np
import pytest

import uda_jax
from tests.models.small_models import RECORD, TEXTS, write_model, write_photos
from tests.support import assert_reproduces, hub_weights_or_skip
from uda_jax import extract_features, train_and_evaluate
from uda_jax.data.augment import evaluation_view
from uda_jax.data.decode import decode
from uda_jax.inference.forward import Forward
from uda_jax.inference.model_file import flattened, read_model
from uda_jax.main import main
from uda_jax.models.architectures import BACKBONES, from_description
from uda_jax.models.backbones import build_backbone, initial_variables
from uda_jax.models.describing import describe
from uda_jax.models.layers import unit_length
from uda_jax.models.texts import embed_texts, part_with_texts
from uda_jax.settings.defaults import settings_of

full = pytest.mark.full
FAMILIES = list(json.loads(RECORD.read_text()))
IN_FLOAT32 = {"train.precision": "float32"}


@pytest.mark.parametrize("name", FAMILIES)
def test_features_equal_the_librarys_from_the_image_file_on(name, tmp_path, no_network):
    record = write_model(name, tmp_path / "model")
    features = extract_features(write_photos(tmp_path), str(tmp_path / "model"), config=IN_FLOAT32)
    np.testing.assert_allclose(features, record["features"], atol=1e-4)


@full
@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("name", FAMILIES)
def test_so_do_those_of_the_form_for_accelerators(name, tmp_path):
    record = write_model(name, tmp_path / "model")
    settings = settings_of({"model.backbone": tmp_path / "model"})
    pixels = np.stack([decode(path.read_bytes(), *settings.data.decoding) for path in write_photos(tmp_path)])
    encode = jax.jit(build_backbone(settings.model).apply, static_argnames="train")
    variables = initial_variables(settings.model, settings.data.image_size, seed=0)
    features = encode(variables, evaluation_view(pixels, settings.data), train=False).pooled
    np.testing.assert_allclose(features, record["features"], atol=1e-4)


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("name", ["transformers clip", "transformers siglip"])
def test_the_logits_of_texts_equal_the_librarys(name, tmp_path):
    record = write_model(name, tmp_path / "model")
    part = part_with_texts(settings_of({"model.backbone": tmp_path / "model"}).model)
    embeddings = embed_texts(part, [text.title() for text in TEXTS], lambda count: None, on_one_cpu=True)
    np.testing.assert_allclose(unit_length(np.array(record["features"])) @ embeddings.T, record["logits"], atol=1e-4)


@full
@pytest.mark.parametrize("name", [name for name, row in BACKBONES.items() if row.is_dense and "centre" not in name])
def test_a_short_name_builds_what_its_repository_describes(name):
    row = BACKBONES[name]
    described = from_description(describe(hub_weights_or_skip(row.weights)), row.weights)
    assert described.build() == row.build()
    assert (described.text_tower and described.text_tower()) == (row.text_tower and row.text_tower())
    assert (described.preprocessing == row.preprocessing) == (name != "dinov2_small")


@full
@pytest.mark.parametrize(
    "changes", [{"model__freeze_backbone": True}, {"model__lora_rank": 2}, {"method": "dcan+scda"}]
)
@pytest.mark.parametrize(
    "name",
    ["transformers clip", "timm dinov3 with swiglu", "timm siglip", "timm vit with mean pooling", "timm convnext v2"],
)
def test_it_trains_and_its_model_needs_no_folder(name, changes, make_config, folders, tmp_path):
    write_model(name, folder := tmp_path / "my_secret" / "model")
    config = make_config(model__backbone=str(folder), train__steps=2, model__gradient_checkpointing=True, **changes)
    config.data.image_size = config.model.weights = None
    train_and_evaluate(config, run := tmp_path / "run")
    model = settings_of(config).model
    before = flattened(initial_variables(model, 64, seed=0)["params"])
    shutil.rmtree(folder)

    forward = Forward(read_model(run, "last"))
    after = flattened(forward.weights["params"]["backbone"])
    changed = {path for path, array in before.items() if not np.array_equal(array, after[path])}
    assert bool(changed) == ("method" in changes)
    ups = [array.any() for path, array in after.items() if path.endswith("_lora/up/kernel")]
    assert (any(ups), all(ups)) == ("model__lora_rank" in changes, True)
    found = uda_jax.load(run).predict(folders[1])
    assert_reproduces(run, zip(found.paths, found.labels, found.confidence, strict=True))
    pixels = np.random.default_rng(0).integers(0, 256, (4, *[forward.data.stored_side] * 2, 3), np.uint8)
    assert np.ptp(jax.jit(forward.explained)(forward.weights, evaluation_view(pixels, forward.data))[1]) > 0

    assert main(["export", f"--workdir={run}", "--onnx", *["--adaptable"] * model.freeze_backbone]) == 0
    assert not [path for path in (run / "export").iterdir() if b"my_secret" in path.read_bytes()]
    flags = f"--input={folders[1]}", f"--output={tmp_path / 'adapted'}", "--config.train.report=False"
    assert main(["adapt", f"--workdir={run / 'export'}", *flags]) == 0
    assert Forward(read_model(tmp_path / "adapted")).data.decoding == forward.data.decoding
