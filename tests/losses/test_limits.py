"""What particular losses do far from ordinary inputs, where being finite is not enough."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.losses import formulas
from tests.losses.cases import LOSSES, batch
from uda_jax import losses

# Cases that the contract's tests have already compiled.
COMPILED = {case.id: case.value_and_gradients for case in LOSSES}


def test_js_divergence_of_disjoint_predictions_is_log_2():
    logits = np.array([[1e4, -1e4], [-123.456, 777.7], [20, -20]], np.float32)
    np.testing.assert_allclose(jax.jit(losses.js_divergence)(logits, -logits), np.log(2), rtol=1e-6)


@jax.jit
@jax.value_and_grad
def mdd_on_the_target(gap, offset):
    main, certain = jnp.array([[1.0, 0.0]]), jnp.array([[1.0, 0.0]]) * gap
    return losses.margin_disparity_discrepancy(main, main, main, certain, margin=0, offset=offset)


@pytest.mark.parametrize(
    ("gap", "offset", "value", "slope"),
    [
        (20.0, 1e-6, 13.81345, 0.002057),
        (2e4, 1e-6, 13.81551, 0),
        (20.0, 0.0, 20, 1),
        (2e4, 0.0, 2e4, 1),
        (-20.0, 0.5, 0, 0),
    ],
)
def test_mdds_offset_bounds_the_cost_of_agreeing_on_the_target(gap, offset, value, slope):
    np.testing.assert_allclose(mdd_on_the_target(gap, offset), (value, slope), rtol=1e-4)


@pytest.mark.parametrize("name", ["maximum_mean_discrepancy", "correlation_alignment", "discriminative_clustering"])
def test_features_far_from_the_origin_lose_no_precision(name):
    arrays = batch()
    near = {key: np.round(arrays[key] * 64) / 64 for key in ("source", "target")}  # Still exact after the shift.
    far = {key: rows + 1e4 for key, rows in near.items()}
    np.testing.assert_allclose(COMPILED[name](arrays | far)["value"], COMPILED[name](arrays | near)["value"], rtol=1e-4)


@pytest.mark.parametrize("name", ["maximum_mean_discrepancy", "correlation_alignment"])
def test_one_row_is_too_few_to_compare_distributions(name):
    results = COMPILED[name](batch() | {"target_mask": np.arange(16) == 3})
    assert not any(np.any(values) for values in results.values())


def test_the_mmd_of_identical_rows_has_no_gradient_from_rounding():
    rows = np.tile(batch()["source"][0], (16, 1))
    results = COMPILED["maximum_mean_discrepancy"](batch() | {"source": rows, "target": rows})
    assert max(np.abs(values).max() for values in results.values()) < 1e-5


def test_the_nuclear_norm_of_identical_rows_has_the_gradient_of_their_one_singular_value():
    arrays = batch()
    mask, row = arrays["source_mask"], arrays["source"][0]
    gradient = np.asarray(COMPILED["batch_nuclear_norm"](arrays | {"source": np.tile(row, (16, 1))})["source"])
    p = formulas.softmax(row)
    expected = p * (p - p @ p) / np.linalg.norm(p) / mask.sum() ** 1.5
    np.testing.assert_allclose(gradient, mask[:, None] * expected, atol=1e-6)


@pytest.mark.full
@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y, labels, subsets: sum(losses.prediction_distribution_discrepancy(x, labels, y)),
        losses.correction_discrepancy,
    ],
    ids=["pdd", "correction"],
)
def test_batch_1024_with_345_classes_needs_less_than_half_a_gigabyte(loss):
    logits, labels = jax.ShapeDtypeStruct((1024, 345), jnp.float32), jax.ShapeDtypeStruct((1024,), jnp.int32)
    subsets = jax.ShapeDtypeStruct((345, 1024), bool)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(logits, logits, labels, subsets).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5e9
