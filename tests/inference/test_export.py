import csv
import io
import json
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from PIL import Image

from tests.support import REPOSITORY, assert_reproduces, contents, read_predictions, small_cnn_weights
from uda_jax import load, train_and_evaluate
from uda_jax.inference.onnx_graph import to_onnx
from uda_jax.main import main
from uda_jax.models.architectures import BACKBONES

full = pytest.mark.full


def run_the_cards_example(folder, files, without="flax"):
    """Runs the model card's first example in a process that can import neither this package nor `without`."""
    example = re.search(r"```python\n(.*?)```", (folder / "MODEL_CARD.md").read_text(), re.DOTALL)[1]
    program = f"import sys; sys.modules.update(uda_jax=None, {without}=None)\n{example}"
    output = subprocess.check_output([sys.executable, "-c", program, *files], cwd=folder, text=True)
    return [line.split("\t") for line in output.splitlines()]


def test_the_artefact_runs_alone_at_any_batch_size(moved, tmp_path, no_network):
    assert main(["export", "--workdir=run"]) == 0
    assert_reproduces(moved, run_the_cards_example(moved / "export", sorted(tmp_path.glob("photos/*/*"))))
    exported = jax.export.deserialize(bytearray((moved / "export" / "model.jax").read_bytes()))
    description = json.loads((moved / "export" / "model.json").read_text())
    assert description["preprocessing"] == {"resize": "squash", "resize_to": 18, "filter": "bilinear"}
    assert description["inputs"] == {"pixels": {"shape": ["batch", 18, 18, 3], "dtype": "uint8"}}
    outputs = exported.call(np.zeros((1, 18, 18, 3), np.uint8))
    found = {name: {"shape": ["batch", *rows.shape[1:]], "dtype": rows.dtype.name} for name, rows in outputs.items()}
    assert found == description["outputs"]
    assert outputs["features"].shape == (1, 16)


def test_an_export_labels_as_predict_does_with_the_same_recall(moved, tmp_path, capsys):
    def predicted(*flags):
        assert main(["predict", "--input=photos", *flags]) == 0
        return [row["label"].lstrip("'") for row in csv.DictReader(io.StringIO(capsys.readouterr().out))]

    plain, lowered = predicted("--workdir=run"), predicted("--workdir=run", "--recall==CMD:0.9999")
    assert {new for old, new in zip(plain, lowered, strict=True) if new != old} == {"=cmd"}
    assert main(["export", "--workdir=run", "--output=out", "--recall==cmd:99.99%"]) == 0
    capsys.readouterr()
    shutil.rmtree(moved)
    assert list(json.loads((tmp_path / "out" / "model.json").read_text())["thresholds"]) == ["=cmd"]
    assert "This is a guess" in (tmp_path / "out" / "MODEL_CARD.md").read_text()
    found = load("out").predict("photos")
    assert found.labels == predicted("--workdir=out") == lowered
    assert not found.drift["detected"]
    assert [row[1] for row in run_the_cards_example(tmp_path / "out", found.paths)] == lowered


@full
@pytest.mark.parametrize("resize", ["crop", "pad"])
def test_the_example_prepares_images_as_the_run_did(make_config, folders, tmp_path, resize):
    train_and_evaluate(make_config(data__resize=resize), tmp_path / "run")
    assert main(["export", str(tmp_path / "run"), f"--output={tmp_path / 'out'}"]) == 0
    assert_reproduces(tmp_path / "run", run_the_cards_example(tmp_path / "out", sorted(folders[1].glob("*/*"))))


@full
def test_the_weights_and_their_metadata_are_enough_to_rebuild_the_network(moved, tmp_path):
    assert main(["export", "--workdir=run", "--adaptable"]) == 0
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

    files, steps = sorted(tmp_path.glob("photos/*/*")), description["preprocessing"] | description["built_in"]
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
    assert {path.partition("/")[0] for path in weights} == {"head", "memory", "scores"}
    # Calibration changes the confidence, but not the label.
    labels = {row["path"].rpartition("/")[2]: row["label"].lstrip("'") for row in read_predictions(moved)}
    assert [description["classes"][row.argmax()] for row in rows] == [labels[file.name] for file in files]


def test_the_onnx_example_runs_without_jax(moved, tmp_path):
    assert main(["export", "--workdir=run", "--onnx"]) == 0
    assert_reproduces(moved, run_the_cards_example(moved / "export", sorted(tmp_path.glob("photos/*/*")), "jax"))


def test_an_export_names_no_path_and_all_that_trained_it(make_config, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").mkdir()
    safetensors.numpy.save_file(small_cnn_weights(0), "secret/model.safetensors")
    targets = [(folders[1] / name).rename(tmp_path / f"secret_{name}") for name in ("red", "blue")]
    (tmp_path / "labels.txt").write_text("".join(f"{file} red\n" for file in sorted(targets[0].iterdir())[:4]))
    data = {"data__target": "secret_red,secret_blue", "data__target_labelled": "labels.txt", "model__weights": "secret"}
    train_and_evaluate(make_config(**data), "run")
    assert main(["export", "run", "--onnx"]) == 0
    for path, content in contents(tmp_path / "run" / "export").items():
        assert not [
            text for text in (tmp_path, REPOSITORY, sys.prefix, "secret", "model.py") if str(text).encode() in content
        ], path
    card = (tmp_path / "run" / "export" / "MODEL_CARD.md").read_text()
    for part in ("Labelled images: 21 ", "Labelled target images: 4 ", "Target 2 alone", f"JAX {jax.__version__}."):
        assert part in card
    assert json.loads((tmp_path / "run" / "export" / "model.json").read_text())["jax_version"] == jax.__version__
    assert jax.config.jax_traceback_in_locations_limit > 0

    # TensorRT accepts uint8 only as the input of a cast.
    graph = onnx.load(tmp_path / "run" / "export" / "model.onnx").graph
    assert graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert [node.op_type for node in graph.node if "pixels" in node.input] == ["Cast"]


def assert_onnx_equals_jax(function, shape):
    pixels = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    session = onnxruntime.InferenceSession(to_onnx(function, "pixels", jax.ShapeDtypeStruct(shape, np.uint8)))
    for name, expected in jax.jit(function)(pixels).items():
        for count in (1, 3):
            (found,) = session.run([name], {"pixels": pixels[:count]})
            np.testing.assert_allclose(found, expected[:count], atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "dinov2_small" else full) for name in BACKBONES if name != "none"]
)
def test_every_backbone_converts_to_onnx(name):
    options = {"depth": 2} if BACKBONES[name].is_dense else {"depths": (1, 2, 1, 1)} if "resnet" in name else {}
    backbone, side, random = BACKBONES[name].build(**options), 64 if name == "alexnet" else 32, np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: backbone.init(jax.random.key(0), np.zeros((1, side, side, 3)), train=False))

    def drawn(array):
        if array.ndim == 1:
            return random.uniform(0.5, 1, array.shape).astype(np.float32)
        return random.standard_normal(array.shape, np.float32) * float(np.prod(array.shape[:-1])) ** -0.5

    variables = jax.tree.map(drawn, shapes)
    assert_onnx_equals_jax(lambda x: {"y": backbone.apply(variables, x / 255, train=False).pooled}, (side, side, 3))


def test_an_operation_that_onnx_is_not_given_is_named():
    with pytest.raises(NotImplementedError, match="sort"):
        to_onnx(lambda x: {"y": jax.lax.sort(x)}, "x", jax.ShapeDtypeStruct((4,), np.float32))


@full
@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("auto", {"model__freeze_backbone": True, "data__unknown_classes": True}),
        *((method, {}) for method in ("dcan", "tada", "att", "mcd", "symnets", "gvb", "rtn", "mdd", "adda")),
    ],
)
def test_onnx_reproduces_the_predictions(make_config, folders, tmp_path, method, changes):
    train_and_evaluate(make_config(method=method, **changes), run := tmp_path / "run")
    assert main(["export", str(run), "--onnx"]) == 0
    assert_reproduces(run, run_the_cards_example(run / "export", sorted(folders[1].glob("*/*")), "jax"), 1e-3)


def test_onnx_without_its_converter_names_the_extra(moved, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert main(["export", "--workdir=run", "--onnx"]) == 2
    assert ".[onnx]" in capsys.readouterr().err
    assert not (moved / "export").exists()
