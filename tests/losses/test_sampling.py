"""Estimates from a sample of pairs."""

import functools

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

from tests.losses.cases import PAIRWISE, batch, padded, total, value_and_gradients
from uda_jax import losses
from uda_jax.losses import sampling

DRAWS = 2000
each_case = pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=case.id, marks=[pytest.mark.full] * ("prediction" not in case.id)) for case in PAIRWISE],
)


@functools.cache
def estimates(case):
    """The value and the gradients for each of many keys, from only a few pairs."""

    def estimate(arrays, key):
        return value_and_gradients(lambda arrays: total(case.call(arrays, key=key, num_pairs=8)), arrays)

    return jax.jit(lambda arrays: jax.vmap(estimate, (None, 0))(arrays, jax.random.split(jax.random.key(0), DRAWS)))


@each_case
def test_the_value_and_the_gradients_are_unbiased(case):
    arrays = padded(batch(), np.nan)
    drawn = jax.device_get(estimates(case)(arrays))
    assert drawn["value"].std() > 0
    for key, expected in case.value_and_gradients(arrays).items():
        standard_error = drawn[key].std(axis=0) / np.sqrt(DRAWS)
        assert np.all(np.abs(drawn[key].mean(axis=0) - expected) <= 4.5 * standard_error + 1e-6), key


@each_case
def test_an_empty_selection_gives_zero_and_no_gradient(case):
    arrays = batch() | {"source_mask": np.zeros(16, bool), "target_mask": np.zeros(16, bool)}
    assert not any(np.any(values) for values in estimates(case)(arrays).values())


@pytest.mark.full
@each_case
def test_a_batch_with_no_rows_gives_zero(case):
    assert total(case.call(batch(rows=0), key=jax.random.key(0))) == 0


@pytest.mark.parametrize("distinct", [pytest.param(False, marks=pytest.mark.full), True])
def test_every_pair_of_a_groups_members_is_equally_likely(distinct):
    rows = [[0, 31, 32, 99], [5, 64, 65, 70, 98]]  # In several chunks, of which the last is not full.
    members, groups = np.array([np.isin(np.arange(100), each) for each in rows]), np.arange(10_000) % 2
    draw = jax.jit(functools.partial(sampling.draw_pairs, distinct=distinct))
    pairs = np.transpose(draw(jax.random.key(0), members, groups))
    for group, each in enumerate(rows):
        found, counts = np.unique(pairs[groups == group], axis=0, return_counts=True)
        assert found.tolist() == [[i, j] for i in each for j in each if i != j or not distinct]
        assert chisquare(counts).pvalue > 1e-3


def test_each_group_gets_its_share_of_the_sample():
    groups = jax.jit(sampling.draw_groups, static_argnums=2)(jax.random.key(0), np.array([0.0, 3, 0, 1, 0]), 100)
    assert np.bincount(groups, minlength=5).tolist() == [0, 75, 0, 25, 0]


@pytest.mark.full
def test_pdd_counts_more_pairs_than_int32_holds():
    rows = np.array([[9.0, 0.0], [4.0, 0.0], [6.0, 0.0]], np.float32)
    source, target = np.tile(rows[:2], (2**16, 1)), np.tile(rows[2:], (2**17, 1))
    found = losses.prediction_distribution_discrepancy(source, np.zeros(2**17, int), target, key=jax.random.key(0))
    js = 100 * losses.js_divergence(rows[[0, 0, 1]] / 10, rows[[1, 2, 2]] / 10)
    np.testing.assert_allclose(found, (js[0] / 2, (js[1] + js[2]) / 2), rtol=0.05)
