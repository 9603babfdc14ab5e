"""`uda-jax check` passes where all is well, and each of its checks can fail."""

import re

import jax
import pytest

from tests.processes import NUMBERED_BACKWARDS
from tests.support import contents
from uda_jax import losses
from uda_jax.cli import check as self_check
from uda_jax.main import main
from uda_jax.models import transformer
from uda_jax.runtime import checkpoints
from uda_jax.training import sharding

SMALL_BACKBONE = "from uda_jax.cli import check; check._TIMED_BACKBONE = 'small_cnn'"
CHECKS = (
    "_losses_match",
    "_a_transformer_runs",
    "_a_run_adapts",
    "_jit_and_pmap_agree",
    "_a_checkpoint_resumes",
    "_speed",
)


@pytest.fixture
def check_only(monkeypatch, capsys, tmp_path, no_network):
    """Returns the exit code and each row's result."""

    def check(*names):
        for other in set(CHECKS) - set(names):
            monkeypatch.setattr(self_check, other, lambda *given: self_check._Finding(None, "Left out"))
        exit_code = main(["check", f"--workdir={tmp_path / 'new'}"])
        assert not (tmp_path / "new").exists()
        return exit_code, re.findall(r"\| (passed|\*\*FAILED)", capsys.readouterr().out)

    return check


@pytest.mark.full
def test_two_hosts_pass_and_leave_the_workdir_as_it_was(launch, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.json").write_text("A run of the user's.")
    before = contents(tmp_path / "run")
    # Two processes on one CPU take minutes over the quickstart, so the next test checks the gain.
    shorter = "check._LEAST_GAIN, whole = -1, check._quickstart; "
    shorter += "check._quickstart = lambda it: whole({'train.steps': 4} | it)"
    options = {"devices": 2, "before": f"{NUMBERED_BACKWARDS}{SMALL_BACKBONE}; {shorter}"}
    quiet, table = (host.ends_with(0) for host in launch.two_hosts(None, tmp_path / "run", "check", **options))
    assert "4 × cpu in 2 hosts" in table
    assert re.findall(r"\| (passed|measured) \|", table) == ["passed"] * 6 + ["measured"]
    assert "passed" not in quiet
    assert (contents(tmp_path / "run"), len(list((tmp_path / "run").iterdir()))) == (before, 1)


@pytest.mark.full
def test_one_host_passes_without_a_workdir(launch):
    assert launch.one(None, "", "check", before=SMALL_BACKBONE, XLA_FLAGS=None).ends_with(0).count("| passed |") == 6


@pytest.mark.parametrize(
    ("factor", "results"), [(1, ["passed"] * 2), (1.01, ["**FAILED", "passed"]), (None, ["**FAILED"] * 2)]
)
def test_a_wrong_loss_fails(check_only, monkeypatch, factor, results):
    cases, right = self_check.reference_cases(), losses.mutual_information
    monkeypatch.setattr(
        self_check, "reference_cases", lambda: [case for case in cases if case["function"] == right.__name__][:1]
    )
    monkeypatch.setattr(losses, "mutual_information", lambda logits: (factor or float("nan")) * right(logits))
    assert check_only("_losses_match") == (int(factor != 1), results)


@pytest.mark.parametrize(("factor", "result"), [(1, "passed"), pytest.param(2, "**FAILED", marks=pytest.mark.full)])
def test_attention_that_is_wrong_in_bfloat16_fails(check_only, monkeypatch, factor, result):
    right = transformer._attention
    monkeypatch.setattr(
        transformer,
        "_attention",
        lambda *inputs, causal: right(*inputs) * (factor if inputs[0].dtype == "bfloat16" else 1),
    )
    assert check_only("_a_transformer_runs") == (int(factor != 1), [result])


@pytest.mark.full
def test_a_run_that_does_not_adapt_fails(check_only, monkeypatch):
    quickstart, idle = self_check._quickstart, {"scda.pdd_weight": 0, "scda.mi_weight": 0, "train.steps": 2}
    monkeypatch.setattr(self_check, "_quickstart", lambda changes: quickstart(changes | idle))
    assert check_only("_a_run_adapts") == (1, ["**FAILED"])


@pytest.mark.full
def test_gradients_that_pmap_sums_in_place_of_averaging_fail(check_only, monkeypatch, use_eight_devices):
    use_eight_devices()
    monkeypatch.setattr(
        sharding.Parallelism, "mean_gradients", lambda self, gradients: jax.lax.psum(gradients, self.axis_name or ())
    )
    assert check_only("_jit_and_pmap_agree", "_a_checkpoint_resumes") == (1, ["**FAILED", "passed"])


@pytest.mark.full
def test_a_checkpoint_that_loses_the_momentum_fails(check_only, monkeypatch):
    save = checkpoints.Checkpoints.save

    def forgetfully(self, step, state, *others):
        save(self, step, state.replace(opt_state=jax.tree.map(lambda array: 0 * array, state.opt_state)), *others)

    monkeypatch.setattr(checkpoints.Checkpoints, "save", forgetfully)
    assert check_only("_a_checkpoint_resumes") == (1, ["**FAILED"])


def test_an_error_in_one_check_is_a_row_of_the_table(check_only, monkeypatch):
    monkeypatch.setattr(self_check, "_speed", lambda: 1 / 0)
    assert check_only("_speed") == (1, ["**FAILED"])
