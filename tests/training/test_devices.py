import re
import shutil

import jax
import numpy as np
import pytest

from tests.support import (
    assert_same_run_but_for_rounding,
    before_each_call,
    interrupt_at,
    read_checkpoint,
    read_metrics,
)
from uda_jax import InputError, train_and_evaluate
from uda_jax.training import data_loader


@pytest.fixture
def programs(monkeypatch):
    """The training steps that runs have compiled."""
    made, compile_it = [], jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: made.append(compile_it(self)) or made[-1])
    return made


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    return lambda: monkeypatch.setattr(data_loader, "_steps_per_call", lambda settings, layout: 4)


@pytest.mark.parametrize(
    ("method", "parallel"),
    [
        ("scda", "jit"),
        ("pfan", "pmap"),
        *(
            pytest.param(*rest, marks=pytest.mark.full)
            for rest in [("scda", "pmap"), ("pfan", "jit"), ("pfan", "fsdp")]
        ),
    ],
)
@pytest.mark.full
def test_nothing_compiles_once_each_kind_of_work_has_run(
    make_config, tmp_path, programs, use_eight_devices, as_on_an_accelerator, method, parallel
):
    use_eight_devices()
    as_on_an_accelerator()
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    periods = {"train__log_every": 7, "train__eval_every": 5, "train__checkpoint_every": 11}
    rounds = {"pfan__pretraining": 0.1, "pfan__rounds": 4, "pfan__literal": True}  # Whose batches follow the selection.
    try:
        config = make_config(method=method, parallel=parallel, train__steps=40, **periods, **rounds)
        with before_each_call(lambda batches: events.append(batches.steps)):
            train_and_evaluate(config, tmp_path / "run")
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)

    calls = [event for event in events if isinstance(event, range)]
    assert {len(call) for call in calls} == {1, 2, 3, 4}
    assert [step for call in calls for step in call] == list(range(40))
    assert len(programs) == {"scda": 1, "pfan": 2}[method]  # One for each stage.
    assert any(isinstance(event, str) for event in events[: events.index(calls[0])])
    assert events.count("jit(begin_round_on_devices)") == {"scda": 0, "pfan": 1}[method]
    # By step 14 the last stage has evaluated, saved, and logged the mean over several calls.
    warmed_up = events.index(next(call for call in calls if call.start == 14))
    assert not [event for event in events[warmed_up : events.index(calls[-1])] if isinstance(event, str)]


@pytest.mark.full
@pytest.mark.parametrize("parallel", ["jit", "pmap"])
def test_many_steps_a_call_equal_one_at_a_time(
    make_config, tmp_path, use_eight_devices, as_on_an_accelerator, parallel
):
    train_and_evaluate(make_config(), tmp_path / "single")
    use_eight_devices()
    as_on_an_accelerator()
    train_and_evaluate(make_config(parallel=parallel, train__log_every=0), tmp_path / "many")
    (many,) = read_metrics(tmp_path / "many")
    assert many["loss"] == pytest.approx(
        np.mean([line["loss"] for line in read_metrics(tmp_path / "single")]), abs=1e-5
    )
    expected = read_checkpoint(tmp_path / "single")
    for path, array in read_checkpoint(tmp_path / "many").items():
        np.testing.assert_allclose(array, expected[path], rtol=1e-3, atol=1e-4, err_msg=path)


@pytest.mark.full
@pytest.mark.parametrize("parallel", ["jit", "pmap"])
def test_devices_share_the_backbones_work_and_exchange_no_images(
    make_config, tmp_path, programs, use_eight_devices, parallel
):
    sizes = {"train__steps": 1, "train__batch_size": 32, "model__bottleneck": 0}
    train_and_evaluate(make_config(**sizes), tmp_path / "one")
    use_eight_devices()
    train_and_evaluate(make_config(parallel=parallel, **sizes), tmp_path / "eight")
    one, eight = programs
    assert eight.cost_analysis()["flops"] < one.cost_analysis()["flops"] / 6
    moved = re.findall(r"= (.*?) (?:all-gather|all-to-all|collective-permute)\(", eight.as_text())
    assert moved
    assert not [shape for shape in moved if re.search(r"\[\d+,\d+,\d+,\d+", shape)]
    assert eight.memory_analysis().alias_size_in_bytes > 0  # The state is donated.


@pytest.mark.full
def test_a_run_resumes_on_other_devices(make_config, tmp_path, use_eight_devices):
    train_and_evaluate(make_config(train__checkpoint_every=3), tmp_path / "run")
    expected = read_metrics(tmp_path / "run")
    (tmp_path / "run" / "result.json").unlink()
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "6")
    use_eight_devices()
    train_and_evaluate(make_config(parallel="pmap"), tmp_path / "run")
    assert read_metrics(tmp_path / "run") == [pytest.approx(line, rel=1e-4, abs=1e-5) for line in expected]


@pytest.mark.full
def test_a_resnet_has_one_loss_on_one_device_and_on_eight(make_config, tmp_path, use_eight_devices):
    resnet = {"model__backbone": "resnet18", "model__weights": "none", "data__image_size": 32, "train__steps": 2}
    train_and_evaluate(make_config(**resnet), tmp_path / "one")
    use_eight_devices()
    for parallel in ("jit", "pmap"):
        train_and_evaluate(make_config(parallel=parallel, **resnet), tmp_path / parallel)
        expected = [pytest.approx(line["loss"], rel=2e-3) for line in read_metrics(tmp_path / "one")]
        assert [line["loss"] for line in read_metrics(tmp_path / parallel)] == expected


def test_a_batch_that_the_devices_do_not_divide_is_refused(make_config, tmp_path, use_eight_devices):
    use_eight_devices()
    with pytest.raises(InputError, match=r"train.batch_size is 12.* 8 devices.* 8 or 16"):
        train_and_evaluate(make_config(train__batch_size=12), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.full
@pytest.mark.parametrize("stream", [False, True])
def test_fsdp_gives_each_device_a_part_of_the_state_and_resumes_on_other_devices(
    make_config, tmp_path, programs, use_eight_devices, stream
):
    wide = {"method": "pfan", "model__bottleneck": 512, "train__checkpoint_every": 2, "data__stream": stream}
    with interrupt_at(3):
        train_and_evaluate(make_config(**wide), tmp_path / "run")
    train_and_evaluate(make_config(**wide), tmp_path / "one")
    whole = programs[-1].memory_analysis().output_size_in_bytes
    use_eight_devices()
    with interrupt_at(5):
        train_and_evaluate(make_config(parallel="fsdp", **wide), tmp_path / "run")
    assert programs[-1].memory_analysis().output_size_in_bytes < whole / 3
    train_and_evaluate(make_config(parallel="pmap", **wide), tmp_path / "run")
    assert_same_run_but_for_rounding(tmp_path / "run", tmp_path / "one")
