"""DANN and MSTN, and the discriminator that they share with PFAN."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.methods.support import LABELS, Bench, class_means
from uda_jax.methods import Outputs, Record
from uda_jax.methods.adversarial import Discriminator

pytestmark = pytest.mark.usefixtures("full_precision")

SOURCE, TARGET = np.random.default_rng(0).normal(size=(2, 12, 5)).astype(np.float32)


def domain_loss(params, source, target, reversal=1.0, mask=None):
    record = Record(Outputs(source, None), Outputs(target, None), *[None] * 7)
    if params is None:
        return Discriminator(8).init(jax.random.key(0), record, reversal, method="loss")["params"]
    return Discriminator(8).apply({"params": params}, record, reversal, mask, method="loss", mutable="batch_stats")[0]


@pytest.fixture(scope="module")
def params():
    return domain_loss(None, SOURCE, TARGET)


def test_a_discriminator_at_chance_has_a_loss_of_log_2(params):
    silent = params | {"output": jax.tree.map(np.zeros_like, params["output"])}
    assert domain_loss(silent, SOURCE, TARGET[:5]) == pytest.approx(np.log(2))


def test_a_step_lowers_the_loss_by_the_discriminator_and_raises_it_by_the_features(params):
    before = domain_loss(params, SOURCE, TARGET)
    gradients, weaker = (jax.grad(domain_loss, (0, 1, 2))(params, SOURCE, TARGET, scale) for scale in (1.0, 0.25))
    stepped = jax.tree.map(lambda value, gradient: value - 0.1 * gradient, (params, SOURCE, TARGET), gradients)
    assert domain_loss(stepped[0], SOURCE, TARGET) < before < domain_loss(params, *stepped[1:])
    assert_allclose(weaker[1], gradients[1] / 4, atol=1e-7)
    assert_allclose(weaker[0]["dense1"]["kernel"], gradients[0]["dense1"]["kernel"], atol=1e-7)


def test_masked_target_rows_reach_neither_the_loss_nor_batch_norm(params):
    mask = np.arange(12) < 5
    assert_allclose(domain_loss(params, SOURCE, TARGET, mask=mask), domain_loss(params, SOURCE, TARGET[:5]), rtol=1e-5)


@pytest.mark.parametrize(("step", "adapts"), [(0, False), (50, True)])
def test_danns_ramp_holds_back_the_features_and_not_the_discriminator(step, adapts):
    with_domain, without = (Bench("dann", step, model__bottleneck=4, dann__domain_weight=w) for w in (1.0, 0.0))
    metrics = with_domain.step()
    without.step()
    assert metrics["loss"] == pytest.approx(metrics["cross_entropy"] + metrics["domain"])

    def differs(layer, part):
        return not np.allclose(*(each.params[layer][part]["kernel"] for each in (with_domain, without)), atol=1e-7)

    assert differs("discriminator", "output")
    assert differs("bottleneck", "dense") == adapts


@pytest.mark.parametrize("decay_absent", [False, True])
def test_mstn_aligns_moving_centres_of_the_labels_and_of_its_own_predictions(decay_absent):
    bench = Bench("mstn", mstn__decay_absent=decay_absent)
    classifier = bench.params["classifier"]
    predicted = np.argmax(bench.target @ classifier["kernel"] + classifier["bias"], axis=1)
    source, target = 0.3 * class_means(bench.source, LABELS), 0.3 * class_means(bench.target, predicted)
    metrics = bench.step()
    assert metrics["alignment"] == pytest.approx(np.mean((source - target) ** 2), rel=1e-4)
    others = 0.2 * metrics["domain"] + np.tanh(2.5) * metrics["alignment"]
    assert metrics["loss"] == pytest.approx(metrics["cross_entropy"] + others)

    bench.step(slice(0, 2))  # Class 2 is absent.
    expected = [*(0.7 * source[:2] + 0.3 * bench.source[:2]), source[2] * (0.7 if decay_absent else 1)]
    assert_allclose(bench.kept["source"], expected, atol=1e-6)
