"""Values and gradients against other implementations."""

import jax
import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax

from uda_jax import losses
from uda_jax.losses import blocks, reference


def reference_cases():
    """Every case, and PDD's again in blocks. The first of each function is a quick test."""
    seen = set()
    for case in reference.reference_cases():
        name = f"{case['function']}: {case['note'][:30]}"
        marks = [pytest.mark.full] * (case["function"] in seen)
        seen.add(case["function"])
        yield pytest.param(case, blocks._CPU_BLOCK_ENTRIES, id=name, marks=marks)
        if case["function"] == "prediction_distribution_discrepancy":
            yield pytest.param(case, 150, id=f"{name}, in blocks", marks=marks)


@pytest.mark.parametrize(("case", "block_entries"), list(reference_cases()))
def test_value_and_gradient_equal_the_reference(case, block_entries, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ENTRIES", block_entries)
    value, gradients = reference.value_and_gradients(case)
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


@pytest.mark.parametrize("block_entries", [150, 2**27])
def test_pdd_is_the_same_in_an_accelerators_blocks(monkeypatch, block_entries):
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ENTRIES", 1)
    monkeypatch.setattr(blocks, "_ACCELERATOR_BLOCK_ENTRIES", block_entries)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, cpu, default: default(*arguments))
    case = reference.reference_cases()[0]
    value, gradients = reference.value_and_gradients(case)
    np.testing.assert_allclose(value, case["value"], rtol=1e-4)
    np.testing.assert_allclose(gradients[0], case["grads"]["0"], atol=1e-5)
