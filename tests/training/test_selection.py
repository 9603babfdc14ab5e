"""Which checkpoint a run keeps, and its comparison with `source_only`."""

import json
import math
import shutil
from unittest import mock

import numpy as np
import optax
import pytest

from tests.support import (
    assert_same_run,
    before_each_call,
    checkpoint_steps,
    interrupt_at,
    read_metrics,
    read_predictions,
)
from uda_jax import InputError, load, train_and_evaluate
from uda_jax.data.rows import rows_in_memory
from uda_jax.data.task import Labelled, Task
from uda_jax.evaluation.validation import VALIDATORS, Validator
from uda_jax.methods import Regulariser, Term, register
from uda_jax.tasks.transform import with_holdout
from uda_jax.training.loop import fit

full = pytest.mark.full


@pytest.fixture
def frozen(make_config):
    return lambda **changes: make_config(model__freeze_backbone=True, **changes)


def scripted(*scores):
    """The validator `bnm` gives these scores in turn."""
    return mock.patch.dict(VALIDATORS, bnm=Validator(mock.Mock(side_effect=scores)))


def test_the_best_score_is_kept_through_a_resume_and_used_everywhere(frozen, folders, tmp_path):
    config = frozen(train__validator="bnm", train__eval_every=1, train__checkpoint_every=1)
    scores = 0.5, 0.5, math.nan, 0.1, math.inf, 0.2
    with scripted(*scores):
        result = train_and_evaluate(config, tmp_path / "plain")
    assert result["selection"] == {"validator": "bnm", "step": 2, "score": 0.5}
    assert checkpoint_steps(tmp_path / "plain") == [5, 6]
    history = [line["target_accuracy"] for line in read_metrics(tmp_path / "plain")]
    assert result["accuracy"] == {"last": history[-1], "selected": history[1], "oracle": max(history)}

    written = [float(row["confidence"]) for row in read_predictions(tmp_path / "plain")]
    selected, last = load(tmp_path / "plain"), load(tmp_path / "plain", "last")
    assert (selected.step, last.step) == (2, 6)
    assert selected.predict(folders[1]).confidence == pytest.approx(written, abs=1e-5)
    assert last.predict(folders[1]).confidence != pytest.approx(written, abs=1e-3)

    with scripted(*scores):
        with interrupt_at(5):
            train_and_evaluate(config, tmp_path / "resumed")
        assert train_and_evaluate(config, tmp_path / "resumed") == result
    assert_same_run(tmp_path / "resumed", tmp_path / "plain")


@full
def test_only_the_chosen_validator_runs_on_a_bounded_sample(frozen, tmp_path):
    with scripted(1, 2):
        train_and_evaluate(
            frozen(train__validator="bnm", train__eval_every=3, train__validation_images=9), tmp_path / "run"
        )
        first, second = (call.args[0] for call in VALIDATORS["bnm"].score.call_args_list)
    assert (len(first.target.logits), len(first.source.logits), len(first.held_out.logits)) == (9, 9, 0)
    np.testing.assert_array_equal(first.source_labels, second.source_labels)
    assert [name for name in read_metrics(tmp_path / "run")[-1] if "validator" in name] == ["validator/bnm"]


@full
def test_all_validators_run_on_request_with_a_holdout_that_training_never_sees(frozen, tmp_path):
    with (
        mock.patch("uda_jax.run.fit", wraps=fit) as made,
        before_each_call(calls := mock.Mock()),
    ):
        result = train_and_evaluate(frozen(train__validator="dev", train__other_validators="All"), tmp_path / "run")
    line = read_metrics(tmp_path / "run")[-1]
    assert {name for name in line if "validator" in name} == {f"validator/{name}" for name in VALIDATORS}
    assert result["selection"]["score"] == line["validator/dev"]
    task, (batches,) = made.call_args.args[1], calls.call_args.args
    assert sorted(task.held_out.labels) == [0, 1, 2]
    trained_on, held_out = (
        {row.tobytes() for row in np.asarray(rows)}
        for rows in (batches.replicated.resident[0][: len(task.source.rows)], task.held_out.rows[:])
    )
    assert (len(trained_on), len(held_out - trained_on)) == (18, 3)


def test_a_holdout_that_cannot_be_had_is_refused(frozen, tmp_path):
    with pytest.raises(InputError, match=r"train\.holdout is 0"):
        train_and_evaluate(frozen(train__validator="dev", train__holdout=0.0), tmp_path / "run")
    with pytest.raises(InputError, match="Did you mean 'snd'"):
        train_and_evaluate(frozen(train__other_validators="im, sdn"), tmp_path / "run")
    rows = rows_in_memory(np.zeros((2, 1)))
    with pytest.raises(InputError, match="no class has an image to spare"):
        with_holdout(Task.of(Labelled(rows, np.arange(2)), rows, 2), 0.5, seed=0)


class Collapsing(Regulariser):
    def __call__(self, record):
        loss = optax.softmax_cross_entropy_with_integer_labels(record.target.logits, 0 * record.target_index).mean()
        return {"pull": Term(loss, 30 * (record.progress > 0.7))}


@full
def test_a_collapse_is_warned_of_and_an_earlier_checkpoint_kept(frozen, tmp_path, caplog):
    recipe = {"train__steps": 200, "train__eval_every": 20, "train__log_every": 0, "train__learning_rate": 0.05}
    with scripted(*range(10, 0, -1)):  # By default, a healthy run keeps its last step whatever the scores.
        healthy = train_and_evaluate(frozen(**recipe), tmp_path / "healthy")
    assert (healthy["warnings"], healthy["selection"]["step"]) == ([], 200)
    register("collapsing")(Collapsing)
    result = train_and_evaluate(frozen(method="collapsing", **recipe), tmp_path / "run")
    assert [warning["kind"] for warning in result["warnings"]] == ["collapse", "source_accuracy"]
    assert "collapsing onto few classes" in caplog.text
    assert result["selection"]["step"] <= 140
    assert result["accuracy"]["selected"] > 0.9 > 0.5 > result["accuracy"]["last"]


@full
def test_a_neighbours_baseline_is_reused_only_if_it_is_the_same_run(frozen, folders, tmp_path):
    runs = tmp_path / "runs"
    plain = train_and_evaluate(frozen(method="source_only"), runs / "plain")
    (runs / "foreign").mkdir()
    (runs / "foreign" / "config.json").write_text("{}")
    shutil.copytree(folders[1], tmp_path / "fewer")
    next((tmp_path / "fewer").glob("*/*")).unlink()

    def trains_a_baseline(name, **changes):
        train_and_evaluate(frozen(**changes), runs / name)
        with before_each_call(calls := mock.Mock()):
            result = train_and_evaluate(frozen(train__baseline=True, **changes), runs / name)
        assert result["gain"]["accuracy"] == pytest.approx(
            result["accuracy"]["selected"] - result["baseline_accuracy"]["selected"]
        )
        return calls.called

    assert not trains_a_baseline("scda")
    assert json.loads((runs / "scda" / "result.json").read_text())["baseline_accuracy"] == plain["accuracy"]
    shutil.rmtree(runs / "plain")
    assert not trains_a_baseline("other", scda__temperature=2.0)
    assert trains_a_baseline("seed", seed=1)
    assert trains_a_baseline("rate", train__learning_rate=0.5)
    assert trains_a_baseline("data", data__target=str(tmp_path / "fewer"))
