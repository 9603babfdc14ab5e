"""Runs and exports that earlier releases stored. `stored/make_runs.py` made them, with those releases' own code."""

import json
import shutil

import numpy as np
import pytest

from tests.stored.make_runs import IN_VERSION_1, RUNS, flags_of
from tests.support import REPOSITORY, checkpoint_steps, download, read_metrics, upload
from uda_jax import InputError, load, train_and_evaluate
from uda_jax.main import main

full = pytest.mark.full
STORED = [*(("version1", name) for name in IN_VERSION_1), *(("version2", name) for name in RUNS)]


def runs(*quick, but=()):
    cases = [pytest.param(*run, marks=[] if run in quick else full) for run in STORED if run[1] not in but]
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture
def expected(release, name, tmp_path, monkeypatch):
    """Unpacks the release's runs into the current folder, and returns what the release computed for one."""
    shutil.unpack_archive(REPOSITORY / "tests" / "stored" / f"{release}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())[name]


@runs(*STORED)
def test_a_model_predicts_as_it_did(expected, name):
    np.testing.assert_allclose(load(name).predict("target").probabilities, expected["probabilities"], atol=1e-4)


@runs(("version1", "scda"), ("version2", "unknown"), but=["auto"])
def test_a_run_goes_on_as_it_would_have(expected, release, name, tmp_path, monkeypatch):
    monkeypatch.setattr("uda_jax.tasks.transform.find_unknown", None)  # The images that were left out are stored.
    with pytest.raises(InputError, match=r"train\.optimiser was sgd and is now adamw"):
        train_and_evaluate({"train.optimiser": "adamw"}, name)
    assert main([*flags_of(name), f"--workdir={name}", "--config.train.extra_steps=2"]) == 0
    assert main([f"--workdir={name}", "--config.train.extra_steps=4"]) == 0
    losses = [line["loss"] for line in read_metrics(tmp_path / name)]
    # The first two methods have been corrected since, and a run goes on with today's form. In the third run, rounding
    # decides the ninth step, which the release itself takes differently on another CPU.
    same = {("version1", "pfan"): 6, ("version2", "etd"): 6, ("version2", "pfan"): 8}.get((release, name), 10)
    assert (len(losses), losses[:same]) == (10, pytest.approx(expected["losses"][:same], abs=1e-3))
    assert checkpoint_steps(tmp_path / name) == [9, 10]


@full
@pytest.mark.parametrize(("release", "name"), [("version1", "adda")])
def test_a_checkpoint_of_version_1_goes_on_in_a_bucket(expected, name, bucket, tmp_path):
    for folder in (tmp_path / name / "checkpoints").iterdir():  # The first release marked an upload in this way.
        (folder / "commit_success.txt").write_text("[]")
    train_and_evaluate({"train.extra_steps": 4}, workdir := upload(tmp_path / name, f"{bucket}/run"))
    losses = [line["loss"] for line in read_metrics(download(workdir, tmp_path / "copy"))]
    assert losses == pytest.approx(expected["losses"], abs=1e-3)


@runs(("version1", "consensus"), ("version2", "auto"), but=["adda", "pfan", "unknown", "etd"])
def test_a_run_and_its_export_are_adapted(expected, name):
    for number, origin in enumerate([name, f"{name}/export"]):
        flags = [f"--workdir={origin}", "--input=target", f"--output={number}", "--config.train.report=False"]
        assert main(["adapt", *flags]) == 0
        assert load(str(number)).classes == load(name).classes


@runs(but=["adda", "pfan", "unknown", "etd"])
def test_a_finished_run_is_shown_reported_and_exported(expected, name, capsys):
    assert main([f"--workdir={name}"]) == 0
    assert "Target accuracy" in capsys.readouterr().out
    assert main(["report", name]) == main(["export", name, "--output=again"]) == 0
