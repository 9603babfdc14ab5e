"""Two real processes, each with its own home folder."""

import importlib.util
import json
import re
import signal
import time

import jax
import pytest
from etils import epath

from tests.processes import NUMBERED_BACKWARDS, logged_steps
from tests.support import (
    REPOSITORY,
    assert_reproduces,
    assert_same_bits,
    assert_same_run,
    assert_same_run_but_for_rounding,
    checkpoint_steps,
    free_port,
    read_checkpoint,
    read_metrics,
    read_predictions,
)
from uda_jax import InputError, load, train_and_evaluate
from uda_jax.runtime import cluster

full = pytest.mark.full

# Prints how many rows each read from the cache takes.
COUNT_READS = """
from uda_jax.data.rows import Rows
read = Rows.__getitem__
Rows.__getitem__ = lambda *given: sys.stdout.write(f"<read {len(rows := read(*given))}>") and rows
"""
# A run that is slow enough to be stopped half way, on any machine.
SLOWLY = """
import time
from uda_jax.training import loop
compile_steps = loop.compile_train_steps
loop.compile_train_steps = lambda *given: lambda *inputs, run=compile_steps(*given): time.sleep(0.1) or run(*inputs)
"""


def succeed(hosts):
    return [host.ends_with(0) for host in hosts]


@full
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("parallel", ["jit", "pmap", "fsdp"])
@pytest.mark.parametrize("method", ["scda", "pfan"])
def test_two_hosts_with_four_devices_each_match_one_device(make_config, launch, tmp_path, method, parallel, stream):
    config = make_config(method=method, parallel=parallel, data__stream=stream)
    hosts = launch.two_hosts(config, tmp_path / "two", before=COUNT_READS + NUMBERED_BACKWARDS)
    second, first = succeed(hosts)
    train_and_evaluate(make_config(method=method), tmp_path / "one")
    assert_same_run_but_for_rounding(tmp_path / "two", tmp_path / "one")
    assert "8 × cpu in 2 hosts" in first
    assert ["Target accuracy" in output for output in (first, second)] == [True, False]
    assert list(tmp_path.glob("cache/v1/pixels/*/rows.npy"))
    assert not list(tmp_path.glob("home*/.cache/uda_jax"))
    if stream:  # One image of each domain for each of its own 4 devices: in 6 steps, and to compile each stage.
        assert second.count("<read 1>") == 2 * 4 * (6 + {"scda": 1, "pfan": 2}[method])


@full
def test_two_hosts_go_back_to_an_earlier_checkpoint_and_one_writes_the_report(make_config, folders, launch, tmp_path):
    falling = (
        "from uda_jax.evaluation.validation import *; s = [1, 2, 3]; VALIDATORS['bnm'] = Validator(lambda _: s.pop())"
    )
    config = make_config(method="pfan", train__validator="bnm", train__eval_every=2, train__report=True)
    succeed(launch.two_hosts(config, tmp_path / "run", devices=1, before=falling))
    model = load(tmp_path / "run")
    predictions = model.predict(folders[1])
    assert model.step == 2
    assert_reproduces(tmp_path / "run", zip(predictions.paths, predictions.labels, predictions.confidence, strict=True))
    assert all((tmp_path / "run" / name).exists() for name in ("report.html", "label.html"))


@full
def test_no_host_polls_the_preemption_service_after_it_is_shut_down(make_config, launch, tmp_path):
    slow_exit = """
import atexit, time
from jax._src.distributed import global_state
atexit.register(lambda: global_state.preemption_sync_manager.shutdown() or time.sleep(1))
"""
    succeed(launch.two_hosts(make_config(), tmp_path / "run", devices=1, before=slow_exit))


@full
def test_each_host_extracts_its_share_of_the_features(make_config, launch, tmp_path):
    config = make_config(model__freeze_backbone=True)
    outputs = succeed(launch.two_hosts(config, tmp_path / "two", devices=1))
    assert [re.findall(r"share of the features: 100%.* (\d+)/", output)[-1] for output in outputs] == ["39", "21"]
    assert "Features of" not in "".join(outputs)
    train_and_evaluate(config, tmp_path / "one")
    assert_same_run_but_for_rounding(tmp_path / "two", tmp_path / "one")


@full
def test_two_hosts_share_frozen_features_and_a_workdir_through_a_bucket(make_config, launch, tmp_path, bucket):
    config = make_config(model__freeze_backbone=True, train__baseline=True)
    launch.one(config, tmp_path / "prepared", "data", host=2, UDA_JAX_CACHE=f"{bucket}/cache").ends_with(0)
    outputs = succeed(launch.two_hosts(config, f"{bucket}/run", UDA_JAX_CACHE=f"{bucket}/cache"))
    assert "Features of" not in "".join(outputs)
    expected = train_and_evaluate(config, tmp_path / "one")
    expected["selection"]["score"] = pytest.approx(expected["selection"]["score"], rel=1e-4)
    assert json.loads(epath.Path(bucket, "run", "result.json").read_text()) == expected
    assert "is finished" in succeed(launch.two_hosts(config, f"{bucket}/run", UDA_JAX_CACHE=f"{bucket}/cache"))[0]


@full
@pytest.mark.parametrize(
    ("workdir", "options", "message"),
    [
        ("run", {}, r"The workdir .*home1/run is not the one that host 0 sees.*--workdir"),
        (
            "../run",
            {"UDA_JAX_CACHE": None},
            r"The cache .*home1/.* is not the one that host 0 sees.*UDA_JAX_CACHE",
        ),
        ("../run", {"second": ["--config.seed=1"]}, "Hosts 0 and 1 differ in seed"),
        ("../run", {"second": ["--config.sede=1"]}, "Unknown config key 'sede'"),
    ],
)
def test_hosts_that_do_not_share_a_run_are_all_refused(make_config, launch, tmp_path, workdir, options, message):
    for host in launch.two_hosts(make_config(), workdir, devices=1, **options):
        assert re.search(message, host.ends_with(2))
    assert not list(tmp_path.glob("**/run"))


@full
def test_a_host_waits_for_a_slow_primary_host_for_longer_than_any_timeout(make_config, launch, tmp_path):
    slow_data = """
import time
from uda_jax import run
from uda_jax.runtime import cluster
cluster.HEARTBEAT_SECONDS, describe = 10, run.describe_run
run.describe_run = lambda *given: time.sleep(40) or describe(*given)  # Gloo waits 30 seconds for a peer to connect.
"""
    succeed(launch.two_hosts(make_config(), tmp_path / "run", devices=1, before=slow_data))


@full
@pytest.mark.parametrize(("number", "host", "exit_code"), [(signal.SIGTERM, 1, 75), (signal.SIGINT, 0, 130)])
def test_a_signal_to_one_host_stops_both_at_one_step(make_config, launch, tmp_path, number, host, exit_code):
    config, workdir = make_config(method="pfan", train__steps=30), tmp_path / "run"
    hosts = launch.two_hosts(config, workdir, devices=1, before=SLOWLY)
    hosts[0].runs_until(lambda: logged_steps(workdir) >= 3)
    hosts[host].send_signal(number)
    (step,) = {int(re.search(r"Saved at step (\d+)", each.ends_with(exit_code))[1]) for each in hosts}
    assert checkpoint_steps(workdir) == [step] == [read_metrics(workdir)[-1]["step"]]
    assert step < 30
    succeed(launch.two_hosts(config, workdir, devices=1))
    succeed(launch.two_hosts(config, tmp_path / "unbroken", devices=1))
    assert_same_run(workdir, tmp_path / "unbroken")


@full
def test_sigterm_to_one_host_ends_both_while_the_data_is_prepared(make_config, launch, tmp_path):
    endless = """
import time
from uda_jax import run
run.describe_run = lambda *given: print("Busy", flush=True) or time.sleep(200)
"""
    hosts = launch.two_hosts(make_config(), tmp_path / "run", devices=1, before=endless)
    hosts[0].runs_until(lambda: "Busy" in hosts[0].output)
    hosts[1].terminate()
    assert all("Preempted" in host.ends_with(75) for host in hosts)


@full
@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "gone silent"])
def test_losing_one_host_ends_the_other_and_both_resume(make_config, launch, tmp_path, lost, number):
    config, workdir = make_config(train__steps=30, train__checkpoint_every=2), tmp_path / "run"
    impatiently = "from uda_jax.runtime import cluster; cluster.HEARTBEAT_SECONDS = 15"
    hosts = launch.two_hosts(config, workdir, devices=1, before=SLOWLY + impatiently)
    hosts[0].runs_until(lambda: (workdir / "checkpoints" / "4" / "manifest.json").exists())
    hosts[lost].send_signal(number)
    assert hosts[1 - lost].wait(60) in (75, -signal.SIGABRT)  # The second is JAX's own way to end a process.
    launch.close()
    assert "Resuming from step" in succeed(launch.two_hosts(config, workdir, devices=1))[0]
    succeed(launch.two_hosts(config, tmp_path / "unbroken", devices=1))
    assert_same_run(workdir, tmp_path / "unbroken")


@full
def test_domainnets_config_is_killed_and_resumes_on_hosts_that_jax_numbers_backwards(launch, tmp_path):
    spec = importlib.util.spec_from_file_location("domainnet_scale", REPOSITORY / "benchmarks" / "domainnet_scale.py")
    spec.loader.exec_module(benchmark := importlib.util.module_from_spec(spec))
    benchmark.write_stand_in(tmp_path, 2 * 345)
    # The shipped config, ResNet-101 included, but for its weights, its steps and the size of its images.
    data = {"root": str(tmp_path), "source": "real", "target": "quickdraw", "image_size": 32}
    config = {"data": data, "model": {"weights": "none"}, "train": {"steps": 6, "checkpoint_every": 2}}

    def start(name):
        flags = "--config=scda_domainnet", "--config.train.report=False"
        return launch.two_hosts(config, tmp_path / name, *flags, devices=1, before=NUMBERED_BACKWARDS, XLA_FLAGS=None)

    start("run")[1].runs_until((tmp_path / "run" / "checkpoints" / "2" / "manifest.json").exists)
    launch.close()
    assert not (tmp_path / "run" / "result.json").exists()
    assert "Resuming from step" in succeed(start("run"))[1]
    succeed(start("unbroken"))
    # The logs are not compared, because a logged loss is the mean since the line before or since the resume.
    assert_same_bits(read_checkpoint(tmp_path / "run"), read_checkpoint(tmp_path / "unbroken"))
    assert read_predictions(tmp_path / "run") == read_predictions(tmp_path / "unbroken")
    resumed, unbroken = (json.loads((tmp_path / name / "result.json").read_text()) for name in ("run", "unbroken"))
    assert (resumed, len(resumed["classes"])) == (unbroken, 345)


@full
@pytest.mark.parametrize("process_id", [0, 1])
@pytest.mark.parametrize(("ending", "exit_code"), [("Waited 6 seconds for all 2 processes", 2), ("Preempted", 75)])
def test_a_host_that_is_alone_says_what_it_waits_for(make_config, launch, tmp_path, process_id, ending, exit_code):
    flags = f"--coordinator_address=127.0.0.1:{free_port()}", "--num_processes=2", f"--process_id={process_id}"
    sooner = "from uda_jax.runtime import cluster; cluster.FIRST_NOTICE_SECONDS, cluster.JOINING_SECONDS = 1, 6"
    alone = launch.one(make_config(), tmp_path / "run", *flags, before=sooner)
    alone.runs_until(lambda: "Waiting for all 2 processes to join 127.0.0.1" in alone.output)
    if exit_code == 75:
        alone.terminate()
    assert ending in alone.ends_with(exit_code)


def test_one_worker_of_a_pod_says_within_a_minute_how_to_start_the_others(monkeypatch, caplog, no_network):
    assert cluster.FIRST_NOTICE_SECONDS < 60
    monkeypatch.setattr(cluster, "FIRST_NOTICE_SECONDS", 0.01)
    monkeypatch.setattr(cluster, "_on_tpu_that_may_be_a_pod", lambda: True)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments, **options: time.sleep(0.5))
    with caplog.at_level("INFO", "uda_jax"):
        cluster.join(None, None, None)
    assert re.search(r"Waiting for the other workers of this TPU.*--worker=all", caplog.text)


@full
def test_a_cluster_of_one_host_uses_the_disk_that_it_is_given(make_config, launch, tmp_path):
    flags = f"--coordinator_address=127.0.0.1:{free_port()}", "--num_processes=1", "--process_id=0"
    launch.one(make_config(), tmp_path / "run", "data", *flags).ends_with(0)
    assert list(tmp_path.glob("cache/v1/pixels/*/rows.npy"))
    assert not list(tmp_path.glob("home0/.cache/uda_jax"))


@full
def test_a_run_goes_on_with_another_number_of_hosts(make_config, launch, tmp_path):
    config, workdir = make_config(train__steps=12), tmp_path / "run"
    alone = launch.one(config, workdir, before=SLOWLY)
    alone.runs_until(lambda: logged_steps(workdir) >= 2)
    alone.terminate()
    alone.ends_with(75)
    output, _ = succeed(launch.two_hosts(config, workdir))
    assert "the hardware was 1 × cpu and is now 8 × cpu; the number of hosts was 1 and is now 2" in output
    train_and_evaluate(config, tmp_path / "one")
    assert_same_run_but_for_rounding(workdir, tmp_path / "one")


@full
def test_slurm_tasks_find_each_other(make_config, launch, tmp_path):
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {"SLURM_LOCALID": "0", "SLURM_STEP_NUM_NODES": "2", "JAX_COORDINATOR_PORT": str(free_port())}
    hosts = [launch.one(make_config(), tmp_path / "run", host=host, SLURM_PROCID=str(host), **step) for host in (0, 1)]
    assert "2 × cpu in 2 hosts" in succeed(hosts)[0]


@pytest.mark.parametrize(
    ("on_tpu", "environment", "joins"),
    [
        (False, {}, False),
        (False, {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "OMPI_MCA_orte_hnp_uri": "x"}, False),
        (False, {"SLURM_STEP_NUM_TASKS": "2"}, True),
        (True, {}, True),
        (True, {"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        (True, {"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        (True, {"TPU_SKIP_MDS_QUERY": "1"}, False),
        (True, {"JAX_PLATFORMS": "cpu"}, False),
    ],
)
def test_only_a_process_that_was_started_in_a_cluster_looks_for_one(
    monkeypatch, no_network, on_tpu, environment, joins
):
    joined = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *arguments, **options: joined.append(options))
    monkeypatch.setattr(cluster, "num_tpu_chips", lambda: 4 * on_tpu)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "libtpu")
    for name in ("JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY", "TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    cluster.join(None, None, None)
    assert bool(joined) == joins


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("host:1", 2, None), "all three"), (("host", 2, 0), "HOST:PORT"), (("host:1", 2, 2), "from 0")],
)
def test_flags_that_name_no_cluster_are_refused_at_once(no_network, flags, message):
    with pytest.raises(InputError, match=message):
        cluster.join(*flags)
