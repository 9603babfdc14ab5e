"""What holds for every method."""

import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from tests.support import (
    CLASSES,
    METHOD_NAMES,
    assert_reproduces,
    assert_same_bits,
    assert_same_run,
    assert_same_run_but_for_rounding,
    checkpoint_steps,
    interrupt_at,
    read_checkpoint,
    read_metrics,
)
from uda_jax import load, train_and_evaluate
from uda_jax.evaluation.finished_run import open_finished
from uda_jax.main import main
from uda_jax.report.measures import Subject

PAIRS = ["cdan+scda", "mdd+scda", "mcc+scda", "dcan+scda", "pfan+scda", "adda+bnm"]
# These methods are also tested with a frozen backbone, because their state or stages depend on the backbone.
FROZEN = ["scda", "pfan", "adda", "consensus", "auto+mcc"]


def choices(*, quick):
    cases = [(name, False) for name in [*METHOD_NAMES, *PAIRS]] + [(name, True) for name in FROZEN]
    return pytest.mark.parametrize(
        ("method", "frozen"),
        [
            pytest.param(*case, id=case[0] + "-frozen" * case[1], marks=[] if case in quick else pytest.mark.full)
            for case in cases
        ],
    )


@choices(quick=[("scda", False)])
def test_it_learns_the_classes_in_bfloat16(make_config, tmp_path, method, frozen):
    # These domains do not differ. test_adaptation.py shows that each method adapts.
    recipe = {"train__steps": 60, "train__learning_rate": 0.02, "train__precision": "bfloat16", "train__log_every": 0}
    result = train_and_evaluate(make_config(method=method, model__freeze_backbone=frozen, **recipe), tmp_path / "run")
    assert result["accuracy"]["last"] > 0.9
    kinds = {array.dtype.name for array in read_checkpoint(tmp_path / "run").values()}
    assert kinds - {"bool", "int32", "uint32"} == {"float32"}


def assert_it_predicts_exports_and_explains(workdir, target):
    predictions = load(workdir).predict(target)
    assert_reproduces(workdir, zip(predictions.paths, predictions.labels, predictions.confidence, strict=True))
    assert main(["export", str(workdir)]) == 0
    exported = jax.export.deserialize(bytearray((workdir / "export" / "model.jax").read_bytes()))
    pixels = np.stack([Image.open(path).resize((18, 18), Image.BILINEAR) for path in predictions.paths])
    np.testing.assert_allclose(exported.call(pixels)["probabilities"], predictions.probabilities, atol=1e-4)
    assert np.isfinite(Subject(open_finished(workdir), "", "").probed.maps).all()


@choices(quick=[])
def test_it_resumes_exactly_ignores_target_labels_and_agrees_on_eight_devices(
    make_config, folders, tmp_path, use_eight_devices, method, frozen
):
    def run(name, **changes):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        periods = {"train__steps": 8, "train__checkpoint_every": 5, "train__eval_every": 3}
        # At their full weights, these two double a rounding error with each step of so small a network.
        gentle = {"dcan__alignment_weight": 0.15, "mcd__weight": 1.0}
        config = make_config(method=method, model__freeze_backbone=frozen, **periods, **gentle, **changes)
        return train_and_evaluate(config, tmp_path / "runs" / name)

    runs, expected = tmp_path / "runs", run("plain")
    assert read_metrics(runs / "plain")[-1]["loss"] != read_metrics(runs / "plain")[0]["loss"]

    with interrupt_at(7):
        run("resumed")
    assert checkpoint_steps(runs / "resumed") == [5]
    with (runs / "resumed" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8, "lo')
    assert run("resumed") == expected
    assert_same_run(runs / "resumed", runs / "plain")

    random = np.random.default_rng(0)
    for image in sorted(folders[1].glob("*/*")):
        for folder in (tmp_path / "shuffled" / random.choice(CLASSES), tmp_path / "unlabelled"):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(image, folder)
    for name in ("shuffled", "unlabelled"):
        assert (run(name, data__target=str(tmp_path / name))["accuracy"] is None) == (name == "unlabelled")
        assert_same_bits(read_checkpoint(runs / name), read_checkpoint(runs / "plain"))
        assert json.loads((runs / name / "result.json").read_text())["selection"] == expected["selection"]

    assert_it_predicts_exports_and_explains(runs / "plain", folders[1])

    use_eight_devices()
    for parallel in ("jit", "pmap", "fsdp") if method in FROZEN else ("jit", "pmap"):
        run(parallel, parallel=parallel)
        assert_same_run_but_for_rounding(runs / parallel, runs / "plain")


@pytest.mark.full
def test_source_only_never_sees_the_target(make_config, folders, tmp_path):
    train_and_evaluate(make_config(method="source_only"), tmp_path / "first")
    train_and_evaluate(make_config(method="source_only", data__target=str(folders[0])), tmp_path / "second")
    assert_same_bits(read_checkpoint(tmp_path / "first"), read_checkpoint(tmp_path / "second"))


@pytest.mark.full
def test_the_seed_changes_the_result(make_config, tmp_path):
    for seed in (0, 1):
        train_and_evaluate(make_config(seed=seed), tmp_path / str(seed))
    assert read_metrics(tmp_path / "0")[0]["loss"] != read_metrics(tmp_path / "1")[0]["loss"]
