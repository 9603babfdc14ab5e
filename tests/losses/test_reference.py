"""Values and gradients against other implementations.

losses.json was computed in float64 with the code of BIT-DA/SCDA (commit fcce149), thuml/Transfer-Learning-Library
(c4aa59e) and KevinMusgrave/pytorch-adapt (1366df7).
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax

from uda_jax import losses
from uda_jax.losses import _divergence

CASES = json.loads(Path(__file__).with_name("losses.json").read_text())["cases"]


def reference_cases():
    """Every case, and PDD's again in blocks. The first of each function is a quick test."""
    seen = set()
    for case in CASES:
        name = f"{case['function']}: {case['note'][:30]}"
        marks = [pytest.mark.full] * (case["function"] in seen)
        seen.add(case["function"])
        yield pytest.param(case, _divergence._BLOCK_ENTRIES, id=name, marks=marks)
        if case["function"] == "prediction_distribution_discrepancy":
            yield pytest.param(case, 150, id=f"{name}, in blocks", marks=marks)


@pytest.mark.parametrize(("case", "block_entries"), list(reference_cases()))
def test_value_and_gradient_equal_the_reference(case, block_entries, monkeypatch):
    monkeypatch.setattr(_divergence, "_BLOCK_ENTRIES", block_entries)
    indices = tuple(map(int, case["grads"]))

    def total(*arguments):
        value = jnp.asarray(getattr(losses, case["function"])(*arguments, **case["kwargs"]))
        return value.sum(), value

    gradients, value = jax.jit(jax.grad(total, indices, has_aux=True))(*map(jnp.asarray, case["args"]))
    np.testing.assert_allclose(value, case["value"], atol=1e-5, rtol=1e-4)
    for gradient, expected in zip(gradients, case["grads"].values(), strict=True):
        np.testing.assert_allclose(gradient, expected, rtol=0, atol=1e-6 + 1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("scale", [0.01, 1, 10, 100])
def test_js_divergence_equals_scipys(scale):
    p, q = np.random.default_rng(0).normal(size=(2, 20, 7)) * scale
    expected = jensenshannon(softmax(p, axis=1), softmax(q, axis=1), axis=1) ** 2
    np.testing.assert_allclose(jax.jit(losses.js_divergence)(p, q), expected, atol=2e-7, rtol=1e-5)


def test_js_divergence_has_the_gradient_of_its_formula():
    logits_p, logits_q = np.random.default_rng(0).normal(size=(2, 5, 7)) * 20
    p, q = softmax(logits_p, axis=1), softmax(logits_q, axis=1)
    gradients = jax.jit(jax.grad(lambda *logits: losses.js_divergence(*logits).sum(), (0, 1)))(logits_p, logits_q)
    for gradient, member in zip(gradients, (p, q), strict=True):
        slope = np.log(2 * member / (p + q)) / 2
        expected = member * (slope - np.sum(member * slope, axis=1, keepdims=True))
        np.testing.assert_allclose(gradient, expected, atol=1e-6)
