import json
import os
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests.support import hub_weights_or_skip, small_cnn_weights
from uda_jax import InputError
from uda_jax.models.backbones import ModelSettings, initial_variables


def load(path):
    return initial_variables(ModelSettings("small_cnn", str(path)), 16, seed=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_local_file_in_pytorchs_layout_loads_as_float32(tmp_path, dtype):
    stored = {name: array.astype(dtype) for name, array in small_cnn_weights(seed=0).items()}
    safetensors.numpy.save_file(stored, tmp_path / "w.safetensors")
    variables = load(tmp_path / "w.safetensors")
    kernel = variables["params"]["conv2"]["kernel"]
    assert kernel.dtype == np.float32
    assert kernel[0, 2, 5, 30] == stored["conv2.weight"][30, 5, 0, 2]
    assert variables["batch_stats"]["bn1"]["var"][3] == stored["bn1.running_var"][3]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"bn2.bias": None}, "bn2.bias is missing"),
        ({"bn2.bias": np.zeros(7)}, "bn2.bias has another shape"),
        ({"conv3.weight": np.zeros(7)}, "conv3.weight is left over"),
    ],
)
def test_weights_of_another_network_are_refused(tmp_path, change, problem):
    stored = {name: array for name, array in (small_cnn_weights(seed=0) | change).items() if array is not None}
    safetensors.numpy.save_file(stored, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=f"does not fit model.backbone=small_cnn.*{problem}"):
        load(tmp_path / "w.safetensors")


def test_a_file_that_is_missing_or_no_safetensors_is_refused(tmp_path):
    with pytest.raises(InputError, match="There is no file"):
        load(tmp_path / "w.safetensors")
    np.save(tmp_path / "w.npy", np.zeros(3))
    with pytest.raises(InputError, match="not a readable safetensors file"):
        load(tmp_path / "w.npy")


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.model.backbone.", "0."])
def test_a_wrapper_a_new_head_and_a_folder_change_nothing(tmp_path, prefix):
    weights, head = small_cnn_weights(seed=0), np.zeros(3)
    safetensors.numpy.save_file(weights, tmp_path / "w.safetensors")
    wrapped = {prefix + name: array for name, array in (weights | {"fc.1.weight": head, "head.fc.bias": head}).items()}
    (folder := tmp_path / "download").mkdir()
    safetensors.numpy.save_file(wrapped | {"criterion.weight": head}, folder / "best.safetensors")
    np.testing.assert_equal(load(folder), load(tmp_path / "w.safetensors"))


def test_two_networks_in_one_file_and_pickles_without_pytorch_are_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    both = {f"{role}.{name}": array for role in ("student", "teacher") for name, array in small_cnn_weights(0).items()}
    safetensors.numpy.save_file(both, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=r"several such networks, under student., teacher."):
        load(tmp_path)
    (tmp_path / "w.safetensors").unlink()
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK\3\4" + bytes(20))
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(InputError, match=r"install PyTorch 2\.6 or newer"):
            load(path)


def test_shards_are_read_as_one_file(tmp_path):
    weights, index = small_cnn_weights(seed=0), tmp_path / "sharded" / "model.safetensors.index.json"
    safetensors.numpy.save_file(weights, tmp_path / "w.safetensors")
    shard_of = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(weights)}
    index.parent.mkdir()
    for shard in set(shard_of.values()):
        safetensors.numpy.save_file(
            {name: weights[name] for name in weights if shard_of[name] == shard}, index.parent / shard
        )
    index.write_text(json.dumps({"weight_map": shard_of}))
    np.testing.assert_equal(load(index.parent), load(tmp_path / "w.safetensors"))
    index.write_text(json.dumps({"weight_map": dict.fromkeys(weights, "../w.safetensors")}))
    with pytest.raises(InputError, match="does not list files that lie beside it"):
        load(index.parent)


def test_a_checkpoint_of_pytorch_loads_but_cannot_run_code(tmp_path):
    torch, weights = pytest.importorskip("torch"), small_cnn_weights(seed=0)
    safetensors.numpy.save_file(weights, tmp_path / "w.safetensors")
    state = {f"module.{name}": torch.tensor(array) for name, array in weights.items()}
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "w.pth")
    np.testing.assert_equal(load(tmp_path / "w.pth"), load(tmp_path / "w.safetensors"))

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save(state | {"extra": MakesAFolder()}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="safe loader cannot read"):
        load(tmp_path / "w.pth")
    assert not (tmp_path / "made").exists()


@pytest.mark.full
def test_microsofts_resnet_equals_the_timm_weights_that_it_was_converted_from():
    names = map(hub_weights_or_skip, ("microsoft/resnet-50", "timm/resnet50.a1_in1k"))
    np.testing.assert_equal(*(initial_variables(ModelSettings("resnet50", name), 32, seed=0) for name in names))
