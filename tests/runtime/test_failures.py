"""Runs that fail during training, and the warning about a GPU that JAX does not use."""

import asyncio
import dataclasses
import gc
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.support import before_each_call, checkpoint_steps, read_checkpoint, read_metrics
from uda_jax import InputError, TrainingError, train_and_evaluate
from uda_jax.methods import Regulariser, Term, register
from uda_jax.runtime.failed_writes import report_failed_writes_once


@dataclasses.dataclass(frozen=True)
class FaultSettings:
    kind: str = "value"


class Fault(Regulariser):
    """Goes wrong in the sixth of ten steps."""

    Settings = FaultSettings

    def __call__(self, record):
        now, logit = record.progress > 0.45, record.source.logits[0, 0]
        if self.settings.kind == "gradient":  # The square root of 0 is finite, but its gradient is not.
            return {"bad": Term(jnp.sqrt(jnp.where(now, logit - jax.lax.stop_gradient(logit), 1.0)))}
        return {"bad": Term(jnp.where(now, jnp.nan, 0.0) * logit)}


@pytest.fixture(autouse=True)
def _register_fault():
    register("fault")(Fault)


@pytest.mark.parametrize("frozen", [False, True], ids=["a step a call", "many steps a call"])
def test_a_non_finite_loss_names_its_step_and_term_and_keeps_the_last_good_checkpoint(make_config, tmp_path, frozen):
    periods = {"train__steps": 10, "train__log_every": 4, "train__checkpoint_every": 4}
    with pytest.raises(TrainingError, match=r"step 6: fault/bad became non-finite.*checkpoints/4\."):
        train_and_evaluate(make_config(method="fault", model__freeze_backbone=frozen, **periods), tmp_path / "run")
    assert checkpoint_steps(tmp_path / "run") == [4]
    assert all(np.isfinite(array).all() for array in read_checkpoint(tmp_path / "run").values())
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [4]
    assert not (tmp_path / "run" / "result.json").exists()


def test_broken_weights_are_not_saved_though_the_loss_is_still_finite(make_config, tmp_path):
    config = make_config(method="fault", fault__kind="gradient", train__steps=10, train__checkpoint_every=3)
    with pytest.raises(TrainingError, match=r"step 6: the weights .*checkpoints/3\."):
        train_and_evaluate(config, tmp_path / "run")
    assert checkpoint_steps(tmp_path / "run") == [3]


@pytest.mark.full
def test_running_out_of_memory_names_the_settings_which_may_then_be_changed(make_config, tmp_path):
    # The runtime's own error, from an allocation that no machine can meet.
    with (
        before_each_call(lambda batches: jnp.ones((2**24, 2**24)).block_until_ready()),
        pytest.raises(TrainingError, match=r"out of memory.*train.batch_size \(now 16\).*data.image_size"),
    ):
        train_and_evaluate(make_config(train__batch_size=16), tmp_path / "run")
    assert train_and_evaluate(make_config(train__batch_size=8), tmp_path / "run")["steps"] == 6


def test_a_full_disk_is_not_taken_for_a_lack_of_memory(make_config, tmp_path, monkeypatch):
    def save(*arguments, **options):
        raise ValueError("RESOURCE_EXHAUSTED: No space left on device")

    monkeypatch.setattr(ocp.AsyncCheckpointer, "save", save)
    with pytest.raises(TrainingError, match=r"Cannot save a checkpoint in .*run/checkpoints.*No space left"):
        train_and_evaluate(make_config(), tmp_path / "run")


@pytest.mark.parametrize(("listing", "warns"), [("GPU 0: NVIDIA T4", True), ("No devices found.", False)])
def test_a_gpu_that_jax_does_not_use_gives_a_warning_before_any_work(
    make_config, tmp_path, monkeypatch, caplog, listing, warns
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setattr("glob.glob", lambda pattern: [])
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(InputError, match="does not exist"):
        train_and_evaluate(make_config(data__source=str(tmp_path / "nowhere")), tmp_path / "run")
    assert ("GPU that JAX is not using" in caplog.text and "cuda extra" in caplog.text) == warns


@pytest.mark.parametrize(("in_orbax", "is_logged"), [(True, False), (False, True)])
def test_an_error_that_no_task_retrieved_is_hidden_only_if_orbax_raised_it(caplog, tmp_path, in_orbax, is_logged):
    async def fail():
        (ocp.PyTreeCheckpointer().restore if in_orbax else open)(tmp_path / "absent")

    async def abandon():
        await asyncio.wait([asyncio.create_task(fail())])

    report_failed_writes_once()
    asyncio.run(abandon())
    gc.collect()
    assert ("Task exception was never retrieved" in caplog.text) == is_logged


@pytest.mark.full
def test_a_checkpoint_that_cannot_be_written_gives_one_error_and_no_traceback(make_config, tmp_path):
    settings = {key: value for key, value in make_config(train__log_every=0).to_dict().items() if key != "fault"}
    program = f"""
import resource, uda_jax
uda_jax.train_and_evaluate(config := {settings}, "warms_the_cache")
resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
try:
    uda_jax.train_and_evaluate(config, "run")
except uda_jax.TrainingError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "Cannot save a checkpoint" in done.stdout, done.stderr
    assert "Traceback" not in done.stderr
