"""Runs that are stopped, killed, damaged or started twice."""

import errno
import json
import random
import re
import resource
import shutil
import signal
import time
import types

import orbax.checkpoint as ocp
import pytest

from tests.processes import logged_steps
from tests.support import (
    assert_same_bits,
    assert_same_run,
    checkpoint_steps,
    contents,
    interrupt_at,
    read_checkpoint,
    read_metrics,
    wait_until,
    when_step_begins,
)
from uda_jax import InputError, Preempted, TrainingError, train_and_evaluate
from uda_jax.runtime import checkpoints, lease, log


@pytest.mark.parametrize(
    ("number", "error"),
    [(signal.SIGTERM, Preempted), pytest.param(signal.SIGINT, KeyboardInterrupt, marks=pytest.mark.full)],
)
def test_a_signal_saves_the_step_under_way(make_config, tmp_path, number, error):
    config, handler = make_config(), signal.getsignal(number)
    with when_step_begins(2, lambda: signal.raise_signal(number)), pytest.raises(error, match="Saved at step 3"):
        train_and_evaluate(config, tmp_path / "run")
    assert (checkpoint_steps(tmp_path / "run"), signal.getsignal(number)) == ([3], handler)
    assert train_and_evaluate(config, tmp_path / "run") == train_and_evaluate(config, tmp_path / "unbroken")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.full
@pytest.mark.parametrize(("method", "kills"), [("scda", 20), ("pfan", 20)])
def test_a_run_that_is_killed_again_and_again_ends_in_the_bits_of_an_unbroken_one(
    make_config, launch, tmp_path, method, kills
):
    config = make_config(method=method, train__steps=10 * kills, train__checkpoint_every=2, train__eval_every=5)
    workdir, chance, saves_cut_off = tmp_path / "run", random.Random(0), 0

    def saving():
        return set(workdir.glob("checkpoints/*.orbax-checkpoint-tmp*"))

    for number in range(kills):
        before, goal = saving(), logged_steps(workdir) + chance.randint(1, 6)
        process = launch.one(config, workdir)
        if number % 5 == 2:  # While it prepares its data, opens the workdir or compiles.
            process.runs_until(lambda process=process: "Source:" in process.output)
        else:
            process.runs_until(lambda goal=goal: logged_steps(workdir) >= goal)
        if number % 2:
            process.runs_until(lambda before=before: saving() - before)
        time.sleep(chance.uniform(0, 0.005 if number % 2 else 0.05))
        process.kill()
        process.ends_with(-signal.SIGKILL)
        saves_cut_off += bool(saving() - before)
    assert saves_cut_off >= kills // 4
    for process in [launch.one(config, workdir), launch.one(config, tmp_path / "unbroken")]:
        process.ends_with(0)
    assert_same_run(workdir, tmp_path / "unbroken")
    assert [path.name for path in workdir.rglob(".*")] == [".uda-jax-checksums.json"]


@pytest.mark.full
def test_training_goes_on_while_a_checkpoint_is_written(make_config, tmp_path, monkeypatch):
    train_and_evaluate(make_config(train__checkpoint_every=3), tmp_path / "plain")
    write, later_steps = ocp.AsyncOptions, []

    def options_that_finish_late(post_finalization_callback, **others):
        def finish():
            wait_until(lambda: later_steps)
            post_finalization_callback()

        return write(post_finalization_callback=finish, **others)

    monkeypatch.setattr(ocp, "AsyncOptions", options_that_finish_late)
    with when_step_begins(5, lambda: later_steps.append(5)):
        train_and_evaluate(make_config(train__checkpoint_every=3), tmp_path / "run")
    assert_same_bits(read_checkpoint(tmp_path / "run", 3), read_checkpoint(tmp_path / "plain", 3))


@pytest.mark.parametrize(
    "damage",
    [
        "a flipped bit",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("a missing file", "an empty manifest")),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(make_config, tmp_path, caplog, damage):
    config, workdir = make_config(train__checkpoint_every=2), tmp_path / "run"
    train_and_evaluate(config, tmp_path / "unbroken")
    shutil.copytree(tmp_path / "unbroken", workdir)
    (workdir / "result.json").unlink()
    largest, content = max(contents(workdir / "checkpoints" / "6").items(), key=lambda item: len(item[1]))
    if damage == "a flipped bit":
        largest.write_bytes(content[:999] + bytes([content[999] ^ 1]) + content[1000:])
    elif damage == "a missing file":
        largest.unlink()
    else:
        (workdir / "checkpoints" / "6" / "manifest.json").write_text("")
    train_and_evaluate(config, workdir)
    assert "checkpoints/6 is damaged" in caplog.text
    assert_same_run(workdir, tmp_path / "unbroken")


@pytest.mark.full
@pytest.mark.parametrize(("manifest", "message"), [("", "no sound one"), ('{"format_version": 99}', "newer uda-jax")])
def test_checkpoints_that_cannot_be_used_are_left_as_they_are(make_config, tmp_path, manifest, message):
    config, workdir = make_config(train__checkpoint_every=2), tmp_path / "run"
    with interrupt_at(5):
        train_and_evaluate(config, workdir)
    for path in workdir.glob("checkpoints/*/manifest.json"):
        path.write_text(manifest)
    before = contents(workdir)
    with pytest.raises(InputError, match=message):
        train_and_evaluate(config, workdir)
    assert contents(workdir) == before


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # From Orbax's other, unfinished writes.
def test_a_write_that_fails_in_the_background_stops_the_run_and_keeps_the_last_checkpoint(
    make_config, tmp_path, caplog
):
    caplog.set_level("CRITICAL", "absl")  # Orbax's tracebacks would take pytest's own files over the limit.
    config, workdir = make_config(train__steps=10_000, train__checkpoint_every=2), tmp_path / "run"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk():
        wait_until((workdir / "checkpoints" / "2").exists)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    try:
        with when_step_begins(3, fill_the_disk), pytest.raises(TrainingError, match=f"in {workdir}/checkpoints .*kept"):
            train_and_evaluate(config, workdir)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint_steps(workdir) == [2]
    assert read_checkpoint(workdir)["step"] == 2


def test_a_log_that_cannot_be_written_stops_the_run_with_the_path(make_config, tmp_path, monkeypatch):
    def write(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(log.MetricWriter, "_append", write)
    with pytest.raises(TrainingError, match=rf"Cannot write to {tmp_path}/run \(No space left"):
        train_and_evaluate(make_config(), tmp_path / "run")


@pytest.mark.full
def test_other_versions_and_devices_give_a_warning(make_config, tmp_path, caplog):
    with interrupt_at(4):
        train_and_evaluate(make_config(train__checkpoint_every=2), tmp_path / "run")
    record = json.loads((tmp_path / "run" / "config.json").read_text())
    record["versions"]["flax"], record["devices"] = "0.1", ["TPU v5 lite"] * 4
    (tmp_path / "run" / "config.json").write_text(json.dumps(record))
    train_and_evaluate(make_config(), tmp_path / "run")
    assert re.search(r"Resuming, though flax was 0.1 and is now .*the hardware was 4 × TPU v5 lite", caplog.text)
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.full
@pytest.mark.usefixtures("quick_leases")
def test_a_second_run_on_a_live_workdir_is_refused_and_disturbs_nothing(make_config, tmp_path):
    def start_another():
        with pytest.raises(InputError, match=r"Another run is using .*run \(process \d+ on .*another --workdir"):
            train_and_evaluate(make_config(), tmp_path / "run")

    with when_step_begins(3, start_another):
        train_and_evaluate(make_config(), tmp_path / "run")
    train_and_evaluate(make_config(), tmp_path / "alone")
    assert_same_run(tmp_path / "run", tmp_path / "alone")


@pytest.mark.usefixtures("quick_leases")
@pytest.mark.full
def test_a_lock_that_outlives_its_run_blocks_nothing(make_config, tmp_path):
    (tmp_path / "run").mkdir()
    with lease.filelock.FileLock(tmp_path / "run" / ".lock"):  # As a network file system may keep it.
        assert train_and_evaluate(make_config(), tmp_path / "run")["steps"] == 6


def test_a_run_that_was_taken_for_dead_writes_no_more(make_config, tmp_path):
    lease = tmp_path / "run" / ".lease"
    with (
        when_step_begins(3, lambda: lease.write_text("another\n0\n")),
        pytest.raises(TrainingError, match="taken over"),
    ):
        train_and_evaluate(make_config(), tmp_path / "run")
    assert not (tmp_path / "run" / "checkpoints").exists()
    assert lease.read_text() == "another\n0\n"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_checkpoint_that_does_not_read_back_does_not_count(make_config, tmp_path, monkeypatch):
    def lose_the_arrays():
        wait_until((tmp_path / "run" / "checkpoints" / "2").exists)
        monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", finalize_and_lose_the_arrays)

    def finalize_and_lose_the_arrays(self, directory, finalize=ocp.StandardCheckpointHandler.finalize):
        finalize(self, directory)
        shutil.rmtree(directory / "ocdbt.process_0")

    with when_step_begins(3, lose_the_arrays), pytest.raises(TrainingError, match="step 4 could not be read back"):
        train_and_evaluate(make_config(train__checkpoint_every=2), tmp_path / "run")
    assert checkpoints.saved_steps(tmp_path / "run" / "checkpoints") == [2]


@pytest.mark.full
def test_a_run_that_gets_no_warning_loses_only_minutes(make_config, tmp_path, monkeypatch):
    config = make_config(train__steps=9, train__log_every=0)
    with monkeypatch.context() as patch:
        clock = types.SimpleNamespace(monotonic=lambda: 0)
        patch.setattr(checkpoints, "time", clock)
        with when_step_begins(3, lambda: setattr(clock, "monotonic", lambda: 301)), interrupt_at(7):
            train_and_evaluate(config, tmp_path / "run")
    assert checkpoint_steps(tmp_path / "run") == [4]
    config.train.checkpoint_minutes = 0.0
    for name in ("run", "unbroken"):
        train_and_evaluate(config, tmp_path / name)
    assert_same_bits(read_checkpoint(tmp_path / "run"), read_checkpoint(tmp_path / "unbroken"))
    assert checkpoint_steps(tmp_path / "unbroken") == [9]
