"""`model.backbone=FILE.onnx`."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import uda_jax
from tests.support import assert_reproduces
from uda_jax import InputError, extract_features, train_and_evaluate
from uda_jax.main import main

KERNEL = np.random.default_rng(0).standard_normal((6, 3, 4, 4), np.float32)


def write_graph(path, batch="batch", inputs=("images",)):
    """A convolution of images with 16 pixels, whose weights lie in a file of their own, as PyTorch exports them."""
    given = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch, 3, 16, 16]) for name in inputs]
    maps = helper.make_tensor_value_info("maps", onnx.TensorProto.FLOAT, [batch, 6, 4, 4])
    node = helper.make_node("Conv", ["images", "kernel"], ["maps"], strides=[4, 4])
    graph = helper.make_graph([node], "test", given, [maps], [numpy_helper.from_array(KERNEL, "kernel")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return str(path)


@pytest.mark.parametrize("batch", ["batch", 1, 3])
def test_its_features_follow_the_graph_and_the_statistics_beside_it(tmp_path, batch):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5}))
    pixels = np.random.default_rng(1).integers(0, 256, (5, 16, 16, 3), np.uint8)
    patches = ((pixels / 255 - [0.1, 0.2, 0.3]) / 0.5).reshape(5, 4, 4, 4, 4, 3)
    expected = np.einsum("niyjxc,ocyx->no", patches, KERNEL) / 16
    np.testing.assert_allclose(extract_features(pixels, write_graph(tmp_path / "net.onnx", batch)), expected, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("joined", ["", "+small_cnn"])
def test_a_finished_run_needs_the_file_no_more(make_config, folders, tmp_path, capsys, monkeypatch, joined):
    config = make_config(model__backbone=write_graph(tmp_path / "net.onnx") + joined, model__freeze_backbone=True)
    config.model.weights = None
    train_and_evaluate(config, run := tmp_path / "run")
    for path in tmp_path.glob("net.onnx*"):
        path.unlink()
    monkeypatch.setattr("uda_jax.models.onnx_backbone._sessions", {})
    found = uda_jax.load(run).predict(folders[1])
    assert_reproduces(run, zip(found.paths, found.labels, found.confidence, strict=True))
    assert main(["report", str(run)]) == 0
    assert main(["adapt", str(run), f"--input={folders[1]}", f"--output={tmp_path / 'adapted'}"]) == 0
    assert main(["export", str(run)]) == 2
    assert "ONNX backbone cannot be exported" in capsys.readouterr().err


@pytest.mark.full
def test_an_export_of_ours_is_a_backbone(moved):
    assert main(["export", str(moved), "--onnx"]) == 0
    expected = uda_jax.load(moved).predict("photos").features
    np.testing.assert_allclose(extract_features("photos", str(moved / "export" / "model.onnx")), expected, atol=1e-3)


def test_what_cannot_work_is_refused(make_config, tmp_path):
    (tmp_path / "text.onnx").write_text("This is no model.")
    for file, frozen, message in [
        (write_graph(tmp_path / "net.onnx"), False, "cannot be trained"),
        (write_graph(tmp_path / "two.onnx", inputs=("images", "texts")), True, "it takes images .* texts"),
        (tmp_path / "text.onnx", True, "Cannot read"),
        ("missing.onnx", True, "There is no file or folder ./missing.onnx"),
    ]:
        with pytest.raises(InputError, match=message):
            train_and_evaluate(make_config(model__backbone=str(file), model__freeze_backbone=frozen), tmp_path / "run")
