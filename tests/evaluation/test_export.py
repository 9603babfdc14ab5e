import importlib.util
import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from tests.support import assert_reproduces
from uda_jax import train_and_evaluate
from uda_jax.main import main

full = pytest.mark.full


def run_the_cards_example(folder, files):
    """Runs the model card's example in a process that can import neither this package nor Flax."""
    example = re.search(r"```python\n(.*?)```", (folder / "MODEL_CARD.md").read_text(), re.DOTALL)[1]
    program = f"import sys; sys.modules.update(uda_jax=None, flax=None)\n{example}"
    output = subprocess.check_output([sys.executable, "-c", program, *files], cwd=folder, text=True)
    return [line.split("\t") for line in output.splitlines()]


def test_the_artefact_runs_alone_at_any_batch_size(moved, tmp_path, no_network):
    assert main(["export", "--workdir=run"]) == 0
    assert_reproduces(moved, run_the_cards_example(moved / "export", sorted(tmp_path.glob("photos/*/*"))))
    exported = jax.export.deserialize(bytearray((moved / "export" / "model.jax").read_bytes()))
    assert exported.call(np.zeros((1, 18, 18, 3), np.uint8))["features"].shape == (1, 16)


@full
@pytest.mark.parametrize("resize", ["crop", "pad"])
def test_the_example_prepares_images_as_the_run_did(make_config, folders, tmp_path, resize):
    train_and_evaluate(make_config(data__resize=resize), tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), f"--output={tmp_path / 'out'}"]) == 0
    assert_reproduces(tmp_path / "run", run_the_cards_example(tmp_path / "out", sorted(folders[1].glob("*/*"))))


@full
def test_the_weights_and_their_metadata_are_enough_to_rebuild_the_network(moved, tmp_path):
    assert main(["export", "--workdir=run"]) == 0
    weights = safetensors.numpy.load_file(moved / "export" / "weights.safetensors")
    with safetensors.safe_open(moved / "export" / "weights.safetensors", "numpy") as file:
        description = {name: json.loads(text) for name, text in file.metadata().items()}
    assert description == json.loads((moved / "export" / "model.json").read_text())

    def normalised(rows, layer):
        mean, variance = (weights.pop(f"batch_stats/{layer}/{name}") for name in ("mean", "var"))
        rows = (rows - mean) / np.sqrt(variance + 1e-5) * weights.pop(f"params/{layer}/scale")
        return np.maximum(rows + weights.pop(f"params/{layer}/bias"), 0)

    def dense(rows, layer):
        return rows @ weights.pop(f"params/{layer}/kernel") + weights.pop(f"params/{layer}/bias")

    files, steps = sorted(tmp_path.glob("photos/*/*")), description["preprocessing"]
    side, margin = steps["resize_to"], (steps["resize_to"] - steps["centre_crop_to"]) // 2
    maps = np.stack([Image.open(file).resize((side, side), Image.BILINEAR) for file in files])
    maps = (maps[:, margin:-margin, margin:-margin] / steps["divide_by"] - steps["mean"]) / steps["std"]
    for number in (1, 2):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(maps, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2)
        )
        maps = np.einsum("byxcij,ijcd->byxd", windows, weights.pop(f"params/backbone/conv{number}/kernel"))
        half = maps.shape[1] // 2
        maps = normalised(maps, f"backbone/bn{number}").reshape(len(files), half, 2, half, 2, -1).max(axis=(2, 4))
    features = normalised(dense(maps.reshape(len(files), -1), "pfan/bottleneck/dense"), "pfan/bottleneck/norm")
    rows = np.asarray(jax.nn.softmax(dense(features, "pfan/classifier") / description["settings"]["pfan.temperature"]))
    assert not weights
    assert_reproduces(
        moved, [(f, description["classes"][row.argmax()], row.max()) for f, row in zip(files, rows, strict=True)]
    )


@full
@pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="needs the onnx extra")
@pytest.mark.parametrize(
    ("method", "backbone", "frozen"),
    [("scda", "resnet18", True), ("pfan", "lenet", False), ("dcan", "small_cnn", False)],
)
def test_onnx_reproduces_the_predictions(make_config, folders, tmp_path, method, backbone, frozen):
    import onnxruntime

    config = make_config(method=method, model__backbone=backbone, model__weights="none", model__freeze_backbone=frozen)
    result, files = train_and_evaluate(config, tmp_path / "run"), sorted(folders[1].glob("*/*"))
    subprocess.run([sys.executable, "-m", "uda_jax.main", "export", tmp_path / "run", "--onnx"], check=True)
    session = onnxruntime.InferenceSession(tmp_path / "run" / "export" / "model.onnx")
    pixels = np.stack([Image.open(file).resize((18, 18), Image.BILINEAR) for file in files])
    (rows,) = session.run(["probabilities"], {"pixels": pixels})
    assert_reproduces(
        tmp_path / "run", [(f, result["classes"][row.argmax()], row.max()) for f, row in zip(files, rows, strict=True)]
    )


def test_onnx_without_its_converter_names_the_extra(moved, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    assert main(["export", "--workdir=run", "--onnx"]) == 2
    assert ".[onnx]" in capsys.readouterr().err
    assert not (moved / "export").exists()
