"""Streamed data, balanced batches, and data of any size."""

import shutil
import threading

import jax
import numpy as np
import pytest

from tests.support import (
    assert_same_bits,
    before_each_call,
    read_checkpoint,
    read_metrics,
    read_predictions,
    tiny_config,
    write_class_folders,
)
from uda_jax import train_and_evaluate
from uda_jax.data import rows
from uda_jax.training import data_loader


@pytest.fixture
def calls(monkeypatch):
    """Those that runs have started. Shards and Grain's windows are small, so that there are several."""
    monkeypatch.setattr(rows, "_SHARD_ROWS", 8)
    monkeypatch.setattr(data_loader, "_KEYS_AT_ONCE", 2)
    with before_each_call((made := []).append):
        yield made


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"method": "scda"}, id="scda"),
        pytest.param({"method": "pfan", "pfan__literal": True, "model__freeze_backbone": True}, id="pfan-frozen"),
        pytest.param({"method": "pfan"}, id="pfan"),
        pytest.param({"method": "mstn", "data__balanced": True}, id="mstn-balanced"),
    ],
)
@pytest.mark.full
def test_a_streamed_run_equals_a_resident_one_and_either_resumes_as_the_other(make_config, tmp_path, calls, changes):
    changes = changes | {"train__steps": 9, "train__log_every": 2, "train__checkpoint_every": 4}
    expected = train_and_evaluate(make_config(**changes), tmp_path / "resident")
    assert all(call.replicated.resident for call in calls)
    shutil.copytree(tmp_path / "resident", tmp_path / "resumed", ignore=shutil.ignore_patterns("9", "result.json"))
    for name in ("streamed", "resumed"):
        calls.clear()
        assert train_and_evaluate(make_config(data__stream=True, **changes), tmp_path / name) == expected
        assert calls[0].steps.start == {"streamed": 0, "resumed": 8}[name]
        assert not any(call.replicated.resident for call in calls)
        assert_same_bits(read_checkpoint(tmp_path / name), read_checkpoint(tmp_path / "resident"))
        assert read_metrics(tmp_path / name) == read_metrics(tmp_path / "resident")
        assert read_predictions(tmp_path / name) == read_predictions(tmp_path / "resident")


@pytest.mark.parametrize("parallel", ["pmap", pytest.param("jit", marks=pytest.mark.full)])
@pytest.mark.full
def test_data_that_does_not_fit_streams_and_each_device_gets_only_its_rows(
    make_config, tmp_path, calls, monkeypatch, use_eight_devices, parallel
):
    config = make_config(method="pfan", parallel=parallel, train__log_every=0)
    train_and_evaluate(config, tmp_path / "one")
    calls.clear()
    use_eight_devices()
    monkeypatch.setattr(data_loader, "_steps_per_call", lambda settings, layout: 20)
    monkeypatch.setattr(data_loader, "_BYTES_ON_CPU", 60 * 18 * 18 * 3 - 1)
    monkeypatch.setattr(data_loader, "_SHARE_OF_DEVICE", 0)
    monkeypatch.setattr(data_loader, "_BYTES_PER_CALL", 2 * 16 * 18 * 18 * 3)
    train_and_evaluate(config, tmp_path / "eight")
    assert max(len(call.steps) for call in calls) == 2
    assert {shard.data.size for shard in calls[0].sharded.streamed[0].addressable_shards} == {2 * 18 * 18 * 3}
    expected = read_checkpoint(tmp_path / "one")
    for path, array in read_checkpoint(tmp_path / "eight").items():
        np.testing.assert_allclose(array, expected[path], rtol=1e-3, atol=1e-4, err_msg=path)


def test_reading_ahead_keeps_the_order_stays_close_and_passes_errors_on():
    loaded, second_is_done = [], threading.Event()

    def load(key):
        if key == 0:
            assert second_is_done.wait(30)
        loaded.append(key)
        second_is_done.set()
        return 1 / (3 - key)

    stream = data_loader.read_ahead(load, iter(range(10**12)))
    assert [next(stream) for _ in range(3)] == [1 / 3, 1 / 2, 1]
    with pytest.raises(ZeroDivisionError):
        next(stream)
    assert loaded[0] != 0
    assert len(loaded) < 12


@pytest.mark.parametrize(("balanced", "expected"), [(False, [7, 7, 1]), (True, [5, 5, 5])])
@pytest.mark.full
def test_balanced_sampling_evens_out_the_sources_classes(make_config, folders, tmp_path, calls, balanced, expected):
    for image in list(folders[0].glob("red/*"))[1:]:
        image.unlink()
    train_and_evaluate(make_config(data__balanced=balanced), tmp_path / "run")
    labels = np.concatenate(
        [np.asarray(call.replicated.source_labels)[call.replicated.indices[0, 0]] for call in calls]
    )
    assert np.bincount(labels[:45]).tolist() == [3 * count for count in expected]


@pytest.mark.full
@pytest.mark.parametrize("stream", [True, False])
def test_two_source_images_and_one_target_image_train(tmp_path, stream):
    source = write_class_folders(tmp_path / "source", per_class=1, seed=0, classes=["a", "b"])
    target = write_class_folders(tmp_path / "target", per_class=1, seed=1, classes=["x"])
    result = train_and_evaluate(tiny_config(source, target, method="pfan+scda", data__stream=stream), tmp_path / "run")
    assert (result["accuracy"], len(read_predictions(tmp_path / "run"))) == (None, 1)


@pytest.mark.full
def test_other_seeds_and_domains_of_other_sizes_run_the_same_program(folders, tmp_path, monkeypatch):
    programs, compile_it = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: programs.append(self.as_text()) or compile_it(self))
    for seed, domains in enumerate((folders, folders[::-1])):
        train_and_evaluate(tiny_config(*domains, seed=seed, model__freeze_backbone=True), tmp_path / f"run{seed}")
    first, second = programs
    assert first == second
