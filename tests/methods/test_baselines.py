"""What is particular to each of the methods that the papers compare with."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from tests.methods.support import LABELS, Bench
from tests.support import read_checkpoint
from uda_jax import losses, train_and_evaluate
from uda_jax.methods import DomainOutputs, Outputs
from uda_jax.methods.network import _encode
from uda_jax.training.rounds import _update_method

pytestmark = pytest.mark.usefixtures("full_precision")
full = pytest.mark.full


def logits_of(bench, rows):
    return rows @ bench.params["classifier"]["kernel"] + bench.params["classifier"]["bias"]


@full
@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("mcc", lambda s, t, zs, zt: losses.minimum_class_confusion(zt)),
        ("ddc", lambda s, t, zs, zt: 0.25 * np.sum((s.mean(0) - t.mean(0)) ** 2)),
        ("dan", lambda s, t, zs, zt: losses.maximum_mean_discrepancy(s, t)),
        ("jan", lambda s, t, zs, zt: losses.joint_maximum_mean_discrepancy(s, zs, t, zt)),
        ("coral", lambda s, t, zs, zt: 10 * np.sum((np.cov(s.T) - np.cov(t.T)) ** 2) / (4 * 5**2)),
        ("bsp", lambda s, t, zs, zt: 2e-4 * (np.linalg.norm(s, 2) ** 2 + np.linalg.norm(t, 2) ** 2)),
        ("bnm", lambda s, t, zs, zt: -np.linalg.svd(softmax(zt, axis=1), compute_uv=False).mean()),
    ],
)
def test_a_regulariser_adds_its_formula_to_the_cross_entropy(method, expected):
    bench = Bench(method)
    added = expected(bench.source, bench.target, logits_of(bench, bench.source), logits_of(bench, bench.target))
    metrics = bench.step()
    assert metrics["loss"] - metrics["cross_entropy"] == pytest.approx(float(added), rel=1e-3)


@full
def test_cdan_takes_the_randomised_map_only_for_many_classes_and_never_trains_it():
    full_map, randomised = (Bench("cdan", cdan__largest_map=size) for size in (15, 14))
    assert [len(method.params["discriminator"]["dense1"]["kernel"]) for method in (full_map, randomised)] == [15, 1024]
    before = randomised.kept
    randomised.step()
    jax.tree.map(np.testing.assert_array_equal, randomised.kept, before)
    assert before["feature_projection"].std() == pytest.approx(1, abs=0.05)


@full
def test_dcans_gates_start_as_no_change_and_then_tell_the_domains_apart():
    dcan, plain = (Bench(method, images=True, train__learning_rate=0.5) for method in ("dcan", "source_only"))

    def pooled(bench, is_target):
        arguments = bench.source / 255, np.full(24, is_target)
        return bench.state.apply_fn(bench.state.variables, *arguments, train=False, method=_encode).pooled

    plain.state = plain.state.replace(params=plain.state.params | {"backbone": dcan.state.params["backbone"]})
    assert_allclose(pooled(dcan, True), pooled(plain, True), atol=1e-6)
    for _ in range(10):
        dcan.step()
    assert np.abs(pooled(dcan, True) - pooled(dcan, False)).max() > 1e-4


@full
def test_dcan_can_freeze_the_backbones_batch_norm():
    bench = Bench("dcan", images=True, dcan__freeze_norm=True)
    before = jax.device_get(bench.state.variables)
    bench.step()
    for name in ("params", "batch_stats"):
        jax.tree.map(assert_allclose, bench.state.variables[name]["backbone"]["bn1"], before[name]["backbone"]["bn1"])
    assert np.any(bench.state.params["backbone"]["conv1"]["kernel"] != before["params"]["backbone"]["conv1"]["kernel"])


@full
def test_adda_keeps_the_source_encoder_and_the_head_as_the_first_stage_left_them(make_config, tmp_path):
    train_and_evaluate(make_config(method="adda", train__checkpoint_every=3), tmp_path / "run")
    first, last = (read_checkpoint(tmp_path / "run", step) for step in (3, 6))
    for path in (path for path in first if path.startswith(("params/", "batch_stats/"))):
        collection, layer = path.replace("/adda/", "/").split("/", 1)
        if layer.startswith(("backbone", "bottleneck")):
            part, rest = layer.split("/", 1)
            np.testing.assert_array_equal(
                last[f"method_state/adda/source_encoder/{part}/{collection}/{rest}"], first[path]
            )
        if path.endswith("kernel"):
            assert np.array_equal(first[path], last[path]) == layer.startswith("classifier"), path


@full
def test_att_labels_an_image_if_the_labellers_agree_and_one_is_sure():
    bench = Bench("att")
    first, second = np.zeros((2, 24, 3), np.float32)
    first[:4, 1], second[:4, 1] = [9, 1, 1, 9], [1, 9, 1, -9]
    outputs = DomainOutputs(0, None, LABELS, Outputs(None, None, extras=[first, second]))
    bench.state = _update_method(bench.state, bench.stage, outputs)
    assert bench.kept["labels"].tolist() == [1, 1] + [-1] * 22


@full
def test_cats_teacher_averages_each_images_own_predictions():
    bench = Bench("cat", train__learning_rate=0.5)
    first = softmax(logits_of(bench, bench.target), axis=1)
    bench.step()
    second = softmax(logits_of(bench, bench.target), axis=1)
    bench.step([0, 1, 1])
    expected = np.concatenate([0.6 * 0.4 * first[:2] + 0.4 * second[:2], 0.4 * first[2:]])
    assert_allclose(bench.kept["teacher"], expected, atol=1e-6)


@full
def test_rtns_residual_serves_the_source_alone():
    bench = Bench("rtn")
    before = bench.state.predict(bench.target).logits, bench.step()
    bench = Bench("rtn")
    bench.state.params["rtn"]["residual_out"]["bias"] += np.array([5, 0, 0], np.float32)
    assert_allclose(bench.state.predict(bench.target).logits, before[0])
    after = bench.step()
    assert {name for name in after if after[name] != before[1][name]} == {"loss", "cross_entropy"}
