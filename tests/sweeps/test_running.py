"""Which runs a sweep starts, where, and what it does when they go wrong."""

import csv
import http.server
import json
import os
import signal

import pytest
from jax._src import clusters, hardware_utils

from tests.processes import logged_steps
from tests.support import assert_same_run, serving
from uda_jax import InputError
from uda_jax.runtime import cluster
from uda_jax.runtime.workdir import Workdir
from uda_jax.sweeps import machines
from uda_jax.tasks.fingerprints import of_files

TWO_BY_TWO = "--tasks", "amazon:webcam", "dslr:amazon", "--seeds=0,1"
FIRST, SECOND = "scda/amazon-webcam-seed0", "scda/dslr-amazon-seed0"


def test_a_sweep_says_its_size_first_skips_what_is_done_and_can_grow(sweep):
    assert sweep(*TWO_BY_TWO, "--table_only").started == []
    assert sweep.out.startswith("4 runs: 2 tasks × 1 method × 2 seeds. Finished: 0.\n")
    assert not sweep.folder.exists()
    assert len(sweep(*TWO_BY_TWO).started) == 4
    assert sweep("--tasks=Amazon:WEBCAM,dslr:amazon", "--seeds", "1", "0", "1", "--methods=SCDA").started == []
    assert sweep("--seeds=1,2").started == ["scda/amazon-webcam-seed2"]


def test_failed_runs_cost_no_others_and_are_tried_again(sweep):
    sweep.script(FIRST, "print('Error: The loss is not finite.'); sys.exit(1)")
    sweep.script(SECOND, "import os; os.kill(os.getpid(), 9)")
    assert len(sweep(*TWO_BY_TWO, "--jobs=2", exit_code=1).started) == 4
    assert "amazon -> webcam, seed 0: The loss is not finite. See " in sweep.err
    assert "dslr -> amazon, seed 0: Killed" in sweep.err
    assert "not finite" in (sweep.folder / "runs" / f"{FIRST}.log").read_text()
    assert sweep.table[1] == ["scda", *["50.0 (1 of 2)"] * 3]
    for name in (FIRST, SECOND):
        sweep.script(name, "")
    assert sweep(*TWO_BY_TWO).started == [FIRST, SECOND]


def test_a_crash_is_reported_by_its_exception_and_not_by_the_notes_below_it(sweep):
    footer = "--------------------\\nFor simplicity, JAX has removed its internal frames."
    crash = f"error = TypeError('mul got incompatible shapes.\\nSee more.')\nerror.add_note('{footer}')\n"
    sweep.script(FIRST, f"{crash}try:\n    1 / 0\nexcept Exception:\n    raise error")
    assert "seed 0: TypeError: mul got incompatible shapes. See /" in sweep("--seeds=0", exit_code=1).err


def test_an_edited_table_is_kept(sweep):
    sweep("--seeds=0")
    sweep("--seeds=0,1")
    (sweep.folder / "table.tex").write_text("With my caption.")
    assert sweep("--seeds=0,1,2", exit_code=2).started == []
    assert (sweep.folder / "table.tex").read_text() == "With my caption."


def test_a_fault_that_all_runs_share_ends_the_sweep_early(sweep):
    for seed in range(9):
        sweep.script(f"scda/amazon-webcam-seed{seed}", "print('Error: There is no data.'); sys.exit(2)")
    assert len(sweep("--seeds=0,1,2,3,4,5,6,7,8", exit_code=2).started) == 5
    assert "There is no data." in sweep.err


@pytest.mark.parametrize("stop", ["sys.exit(75)", "os.kill(os.getppid(), 15); time.sleep(30)"])
def test_a_preemption_lets_the_other_runs_save_and_starts_no_more(sweep, stop):
    sweep.script(
        FIRST,
        "import signal, time\n"
        "signal.signal(15, lambda *_: (time.sleep(0.2), (root / 'saved').touch(), sys.exit(75)))\n"
        "(root / 'ready').touch(); time.sleep(30)",
    )
    sweep.script(SECOND, f"import os, time\nwhile not (root / 'ready').exists(): time.sleep(0.01)\n{stop}")
    assert sorted(sweep(*TWO_BY_TWO, "--jobs=2", exit_code=75).started) == [FIRST, SECOND]
    assert (sweep.root / "saved").exists()


@pytest.mark.parametrize("change", ["train.steps=5", "model.weights=none", "train.precision=bfloat16"])
def test_runs_with_other_settings_never_share_a_table(sweep, change):
    sweep("--seeds=0", "--config.data.root=here")
    assert sweep("--seeds=0", "--config.data.root=there").started == []
    assert sweep("--seeds=0,1", f"--config.{change}", exit_code=2).started == []
    assert f"{change.partition('=')[0]} was " in sweep.err


def test_machines_and_their_slurm_tasks_share_the_runs_without_overlap(sweep, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    shares = []
    for index, task in ((1, 0), (0, 1), (0, 0), (1, 1)):
        monkeypatch.setenv("SLURM_PROCID", str(task))
        shares.append(len(sweep("--seeds=0,1,2,3,4", f"--index={index}", "--count=2").started))
        assert ("Missing runs" in sweep.out) == (len(shares) < 4)
    assert shares == [1, 1, 2, 1]
    assert "SLURM_STEP_NUM_TASKS" not in machines.slots(None)[0]


def test_each_host_of_a_pod_takes_a_share_and_each_chip_a_run(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setattr(cluster, "_on_tpu_that_may_be_a_pod", lambda: True)
    monkeypatch.setattr(machines, "num_tpu_chips", lambda: 4)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", ",".join("abcdefgh"))
    monkeypatch.setenv("TPU_WORKER_ID", "3")
    assert machines.share_of_runs(None, None) == (3, 8)
    slots = machines.slots(None)
    assert [slot["TPU_VISIBLE_CHIPS"] for slot in slots] == list("0123")
    assert len({slot["TPU_PROCESS_ADDRESSES"] for slot in slots}) == 4
    with pytest.raises(InputError, match="a TPU chip takes one run"):
        machines.slots(5)


def test_each_gpu_takes_a_run_and_a_slurm_task_only_its_own(monkeypatch):
    def gpus(jobs):
        return [slot["CUDA_VISIBLE_DEVICES"] for slot in machines.slots(jobs)]

    monkeypatch.setattr(machines, "num_tpu_chips", lambda: 0)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": "2,5"})
    assert (gpus(None), gpus(3)) == (["2", "5"], ["2", "5", "2"])
    os.environ.update(SLURM_STEP_NUM_TASKS="4", SLURM_LOCALID="1")
    assert gpus(None) == ["5"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods scda sdca", "Did you mean 'scda'"),
        ("--methods scda dcan --config.model.freeze_backbone=True", "dcan needs the backbone's feature maps"),
        ("--methods=,", "has no value"),
        ("--tasks=amazon:webcm", "Did you mean 'webcam'"),
        ("--tasks=amazon", "Give SOURCE:TARGET"),
        ("--seeds=0,x", "seed is 'x'"),
        ("--seeds=0,-1", "seed is -1"),
        ("--seeds=0 --config.seed=1", "Use --seeds"),
        ("--vary=scda.temperature", "Give a key and its values"),
        ("--vary=scda.temperatur=1", "Did you mean 'scda.temperature'"),
        ("--vary=scda.temperature=1,0", "scda.temperature is 0"),
        ("--vary=pfan.temperature=1,2", "none of the sweep's methods has it"),
        ("--vary=seed=1,2", "follows from the sweep's seeds"),
        pytest.param(
            "--vary " + " ".join(f"train.{key}={','.join(map(str, range(2, 99)))}" for key in ("steps", "batch_size")),
            "limit",
            id="too many",
        ),
        ("--choose=oracle", "Unknown validator"),
        ("--checkpoint=oracle", "Unknown --checkpoint"),
        ("--index=2 --count=2", "from 0"),
        ("--index=0", "both"),
        ("--jobs=0", "--jobs is 0"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_run(sweep, flags, message):
    assert message in sweep(*flags.split(), exit_code=2).err
    assert not sweep.folder.exists()


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (None, "Return a dictionary"),
        ({"method": ["scda"]}, "Did you mean 'methods'"),
        ({"seeds": 3}, "has 3 for seeds"),
        ({"methods": {"mine": "scda"}}, "for methods"),
        ({"methods": {"mine": {"scda.weight": 1}}}, "Unknown config key"),
        ({"vary": {"scda.temperature": []}}, "for vary"),
        ({"tasks": [("amazon",)]}, "Cannot read the task"),
        ({"published": "table3"}, "Unknown published table"),
    ],
)
def test_a_wrong_file_is_refused_before_any_run(sweep, sweep_file, definition, message):
    assert message in sweep(sweep_file(definition), exit_code=2).err


@pytest.mark.full
def test_a_real_sweep_that_is_preempted_ends_as_single_runs_do(launch, make_config, tmp_path):
    config, folder = make_config(train__steps=150, train__eval_every=0), tmp_path / "sweep"
    del config.scda["temperature"]
    flags = "sweep", "--vary=scda.temperature=1,10", "--jobs=2"
    process = launch.one(config, folder, *flags)
    process.runs_until(lambda: any(map(logged_steps, folder.glob("runs/*/*/"))))
    process.send_signal(signal.SIGTERM)
    process.ends_with(75)
    assert list(folder.glob("runs/*/*/checkpoints/*"))
    assert "class_ami chooses scda, scda.temperature=" in launch.one(config, folder, *flags).ends_with(0)

    with (folder / "runs.csv").open() as file:
        run, _ = csv.DictReader(file)
    launch.one(
        config, tmp_path / "single", "--config.scda.temperature=1", "--config.train.other_validators=class_ami"
    ).ends_with(0)
    assert float(run["selected"]) == json.loads((tmp_path / "single/result.json").read_text())["accuracy"]["selected"]
    assert_same_run(folder / run["folder"], tmp_path / "single")


def test_tasks_whose_data_do_not_fit_the_disk_together_take_turns(sweep):
    for name in (f"{method}/{task}-seed0" for method in ("scda", "dann") for task in ("amazon-webcam", "dslr-amazon")):
        sweep.script(
            name,
            "import time\n"
            "mine = root / f'using {workdir.name} {workdir.parent.name}'; mine.touch(); time.sleep(0.5)\n"
            "crowded = any(workdir.name not in other.name for other in root.glob('using *')); mine.unlink()\n"
            "if crowded: print('Error: The data needs 9.0 GB more in /disk, where 1.0 GB is free.'); sys.exit(2)",
        )
    started = sweep(*TWO_BY_TWO[:3], "--seeds=0", "--methods=scda,dann", "--jobs=3").started
    assert len(started) > 4
    assert "Missing runs" not in sweep.out


def test_the_runs_of_one_task_follow_each_other(sweep):
    started = sweep(*TWO_BY_TWO[:3], "--seeds=0", "--methods=scda,dann").started
    assert [name.split("/")[1] for name in started] == ["amazon-webcam-seed0"] * 2 + ["dslr-amazon-seed0"] * 2


def test_a_tpu_vm_finds_its_place_as_jax_does(monkeypatch):
    attributes = {"agent-worker-number": "2", "worker-network-endpoints": "a:1:10.0.0.1,b:2:10.0.0.2,c:3:10.0.0.3"}

    class MetadataServer(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.headers["Metadata-Flavor"] == "Google"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                attributes.get(self.path.removeprefix("/computeMetadata/v1/instance/attributes/"), "").encode()
            )

    monkeypatch.setattr(cluster, "_on_tpu_that_may_be_a_pod", lambda: True)
    with serving(MetadataServer) as url:
        monkeypatch.setenv("GCE_METADATA_IP", url.removeprefix("http://").rstrip("/"))
        theirs = clusters.GceTpuCluster.get_process_id(), clusters.GceTpuCluster.get_process_count()
        assert cluster.place_in_cluster() == theirs == (2, 3)


def test_the_chips_that_jax_knows_are_counted(tmp_path, monkeypatch):
    known = [f"1AE0:{number[2:].upper()}" for number in hardware_utils._TPU_PCI_DEVICE_IDS]
    for name in [
        *known,
        "1AE0:0042",
        "10DE:0063",
    ]:  # The last two are Google's network card and another vendor's device.
        (tmp_path / name).mkdir()
        (tmp_path / name / "uevent").write_text(f"DRIVER=any\nPCI_ID={name}\nPCI_SLOT_NAME=0\n")
    monkeypatch.setattr(cluster, "PCI_DEVICES", tmp_path)
    assert cluster.num_tpu_chips() == len(known)


@pytest.mark.parametrize("key", ["model.weights", "data.class_descriptions"])
def test_runs_are_refused_once_a_file_that_they_read_is_saved_again_with_other_content(sweep, tmp_path, key):
    (file := tmp_path / "mine.safetensors").write_text("First.")
    flags = "--seeds=0", f"--config.{key}={file}"
    workdir = Workdir(sweep(*flags).folder / "runs" / FIRST)
    workdir.write_config(workdir.stored_values, of_files(key, str(file)))
    assert sweep(*flags).started == []
    file.write_text("Second.")
    assert f"the content of {key} has changed" in sweep(*flags, exit_code=2).err
