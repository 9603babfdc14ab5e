"""Workdirs that were written by the code of an earlier release."""

import io
import json
import os
import subprocess
import sys
import tarfile

import pytest

from tests.support import REPOSITORY, checkpoint_steps, download, read_metrics
from uda_jax import InputError, load, train_and_evaluate
from uda_jax.main import main

FIRST_RELEASE = "07da9e0"

pytestmark = pytest.mark.full


@pytest.fixture
def run_first_release(launch, tmp_path):
    archive = subprocess.run(
        ["git", "archive", FIRST_RELEASE, "uda_jax", "configs"], cwd=REPOSITORY, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"needs the git history back to {FIRST_RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path / "release", filter="data")
    (folder / "configs").rename(folder / "uda_jax" / "configs")

    def run(config, workdir):
        config = config.to_dict()
        del config["fixmatch"], config["train"]["checkpoint_minutes"], config["consensus"]["class_names"]
        del config["data"]["class_descriptions"], config["model"]["lora_rank"], config["shot"]
        del config["etd"], config["dann"]["layer"], config["mstn"]["layer"]
        later = {"decay", "layer", "fixed_labels", "round_mean", "summed_alignment", "selected_batches"}
        later |= {"ramped_discriminator", "bare_bottleneck"}
        config["pfan"] = {key: value for key, value in config["pfan"].items() if key not in later}
        config["data"] = {key: value for key, value in config["data"].items() if value}
        launch.one(config, workdir, PYTHONPATH=str(folder)).ends_with(0)

    return run


@pytest.mark.parametrize(("method", "in_bucket"), [("adda", False), ("pfan", True)])
def test_a_checkpoint_of_version_1_goes_on_as_it_would_have(
    make_config, run_first_release, tmp_path, request, method, in_bucket
):
    changes = {"method": method, "train__checkpoint_every": 2, "train__eval_every": 1, "train__validator": "entropy"}
    workdir = f"{request.getfixturevalue('bucket')}/run" if in_bucket else tmp_path / "run"
    run_first_release(make_config(**changes), workdir)
    run_first_release(make_config(train__extra_steps=4, **changes), tmp_path / "expected")

    with pytest.raises(InputError, match=r"train\.optimiser was sgd and is now adamw"):
        train_and_evaluate(make_config(train__optimiser="adamw", **changes), workdir)
    result = train_and_evaluate(make_config(train__extra_steps=4, **changes), workdir)
    workdir = download(workdir, tmp_path / "copy") if in_bucket else workdir
    assert read_metrics(workdir) == [pytest.approx(line, abs=1e-4) for line in read_metrics(tmp_path / "expected")]
    assert result["selection"] == pytest.approx(
        json.loads((tmp_path / "expected" / "result.json").read_text())["selection"], abs=1e-4
    )
    assert checkpoint_steps(workdir) == [8, 10]


@pytest.mark.parametrize(("method", "frozen"), [("consensus", True), ("mdd", False)])
def test_a_run_and_an_export_of_version_1_can_be_adapted(
    make_config, run_first_release, folders, tmp_path, method, frozen
):
    run_first_release(make_config(method=method, model__freeze_backbone=frozen, train__steps=100), tmp_path / "run")
    export = [sys.executable, "-m", "uda_jax.main", "export", "--workdir=../run", "--output=../export"]
    subprocess.run(export, check=True, cwd=tmp_path / "release", env=os.environ | {"PYTHONPATH": "."})
    for name in ("run", "export"):
        flags = [f"--workdir={tmp_path / name}", f"--input={folders[1]}", f"--output={tmp_path / name}2"]
        assert main(["adapt", *flags, "--config.train.steps=200", "--config.train.report=False"]) == 0
        assert load(f"{tmp_path / name}2").predict(folders[1]).labels == sorted(["blue", "green", "red"] * 13)
