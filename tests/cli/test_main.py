"""The command line, and whole runs as a user starts them."""

import http.server
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import OFFICE31, REPOSITORY, hub_weights_or_skip, needs_office31, serving
from uda_jax.main import main


def run_command(*arguments, cwd, **environment):
    command = [sys.executable, "-m", "uda_jax.main", *arguments]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | {"XLA_FLAGS": ""} | environment, capture_output=True, text=True
    )


@pytest.fixture
def flags(folders):
    sizes = ["--config.model.backbone=small_cnn", "--config.data.image_size=16", "--config.train.steps", "4"]
    sizes += ["--config.train.report=False", "--config.method=scda"]
    return ["--config=custom", f"--config.data.source={folders[0]}", f"--config.data.target={folders[1]}", *sizes]


def test_help_shows_our_flags_only_and_loads_no_jax(tmp_path):
    run = run_command("--help", cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    assert run.returncode == 0
    ours = {"help", "config", "workdir", "version", "devices", "coordinator_address", "num_processes", "process_id"}
    ours |= {"input", "output", "checkpoint", "top_k", "min_confidence", "features", "scores", "skip_unreadable"}
    ours |= {"tasks", "methods", "seeds", "vary", "choose", "index", "count", "jobs", "table_only"}
    ours |= {"figures", "onnx", "adaptable", "recall"}
    assert set(re.findall(r"--([a-z_]+)", run.stdout)) == ours
    assert re.search(r"\| +uda_jax$", run.stderr, re.MULTILINE)
    assert not re.search(r"\| +jax$", run.stderr, re.MULTILINE)


def test_the_same_command_again_prints_the_result(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *flags, "--config.model.freeze_backbone"]) == 0
    first = capsys.readouterr()
    assert "4/4" in first.err
    assert "left" in first.err
    result = json.loads((tmp_path / "runs" / "custom-scda-source-target-seed0" / "result.json").read_text())
    assert f"{result['accuracy']['last']:.1%}" in first.out

    assert main([*flags, "--config.model.freeze_backbone=true"]) == 0
    second = capsys.readouterr()
    assert second.out == first.out
    assert "is finished" in second.err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.data.source=", "data.source is not set"),
        ("--config.data.target=nowhere", "does not exist"),
        ("--config.data.target=s3://bucket/images", "starts with gs://"),
        ("--devices=cpu-8", "is for: compile"),
        ("predict", "Put the command first"),
        ("--process_id=0", "Give all three"),
        ("--config.data.dataset=office31", "Choose from: amazon, dslr, webcam"),
        ("--train.steps=3", "Did you mean '--config.train.steps'"),
        ("--workdri=x", "Did you mean '--workdir'"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_no_workdir(flags, tmp_path, monkeypatch, capsys, flag, message):
    monkeypatch.chdir(tmp_path)
    assert main([*flags, flag]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_a_mistyped_command_and_a_run_without_a_config_are_explained(tmp_path, capsys):
    assert main(["predcit"]) == main([]) == main([f"--workdir={tmp_path}"]) == 2
    assert re.search(
        "Did you mean 'predict'.*required: COMMAND.*train needs --config", capsys.readouterr().err, re.DOTALL
    )


def test_a_run_that_diverges_exits_with_1(flags, tmp_path, capsys):
    assert main([*flags, f"--workdir={tmp_path / 'run'}", "--config.train.learning_rate=1e30"]) == 1
    assert re.search(r"Error: Training stopped at step \d.*non-finite", capsys.readouterr().err)


@pytest.mark.full
def test_unreachable_weights_give_a_short_error(flags, tmp_path):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

    with serving(Refusing) as hub:
        environment = {"HF_ENDPOINT": hub.rstrip("/"), "HF_HOME": str(tmp_path / "hub")}
        environment["HF_HUB_CACHE"] = environment["HF_HOME"]
        run = run_command(*flags, "--config.model.backbone=resnet18", cwd=tmp_path, **environment)
    assert run.returncode == 2
    assert re.search(r"refuses access to timm/resnet18.a1_in1k.*\n  model.weights=FILE.safetensors", run.stderr)
    assert "Traceback" not in run.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.full
def test_a_platform_that_jax_lacks_gives_a_short_error(flags, tmp_path):
    run = run_command(*flags, cwd=tmp_path, JAX_PLATFORMS="cuda", CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 2
    assert re.search(r"Error: JAX cannot start.*JAX_PLATFORMS=cpu", run.stderr)


@pytest.mark.full
def test_the_quickstart_adapts_without_the_network(tmp_path):
    run = run_command(f"--config={REPOSITORY / 'configs' / 'quickstart.py'}", cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert run.returncode == 0, run.stderr
    before, after = (float(re.search(rf"{when} adaptation.* ([\d.]+)%", run.stdout)[1]) for when in ("before", "after"))
    assert after > before + 10
    assert "Warning" not in run.stderr
    assert list(tmp_path.glob("runs/*/report.html"))


@pytest.mark.full
def test_fixmatch_adapts_to_tinted_digits_through_its_own_term(tmp_path):
    def accuracy(weight):
        flags = ["--config.method=fixmatch", f"--config.fixmatch.weight={weight}", "--config.train.baseline=False"]
        run = run_command(
            "--config=quickstart", f"--workdir={weight}", "--config.train.report=False", *flags, cwd=tmp_path
        )
        return float(re.search(r"Target accuracy.* ([\d.]+)%", run.stdout)[1])

    assert accuracy(1) > accuracy(0) + 5


@needs_office31
@pytest.mark.full
def test_scda_beats_source_only_on_real_photos(tmp_path):
    settings = {
        "data.root": OFFICE31,
        "model.weights": hub_weights_or_skip("timm/resnet50.a1_in1k"),
        "model.freeze_backbone": True,
        "train.steps": 3000,
        "train.baseline": True,
    }
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    run = run_command("--config=scda_office31", "--workdir=run", *flags, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert result["accuracy"]["last"] > max(0.88, result["baseline_accuracy"]["last"] + 0.05)


@pytest.mark.full
def test_an_installed_copy_runs_a_shipped_config_outside_the_checkout(flags, tmp_path):
    litter = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "*.safetensors", "*.jpg")
    shutil.copytree(REPOSITORY, tmp_path / "checkout", ignore=litter)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*install, f"--target={tmp_path / 'site'}", tmp_path / "checkout"], check=True)
    sources = {path.relative_to(REPOSITORY) for path in REPOSITORY.glob("uda_jax/**/*.py")}
    sources |= {"uda_jax" / path.relative_to(REPOSITORY) for path in REPOSITORY.glob("configs/**/*.py")}
    assert {path.relative_to(tmp_path / "site") for path in tmp_path.glob("site/uda_jax/**/*.py")} == sources
    for name in ("sweeps/published.csv", "report/report.html.jinja", "inference/model_card.md.jinja"):
        assert (tmp_path / "site/uda_jax" / name).exists()

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([tmp_path / "site" / "bin" / "uda-jax", *flags], cwd=tmp_path, env=environment, check=True)
    assert list(tmp_path.glob("runs/*/result.json"))
