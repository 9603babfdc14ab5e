"""Examples that can be checked on paper. tests/losses/test_contract.py covers masks, devices and transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from uda_jax import losses, prototypes

# Class 0 has the prototype (2, 0), class 1 has (0, 5), and class 2 has none.
SOURCE = np.array([[1.0, 0], [3, 0], [0, 5]]), np.array([0, 0, 1])
# Pythagorean triples, whose cosines with the axes are plain fractions.
TARGET = np.array([[24.0, 7], [4, 3], [12, 5], [3, 4], [0, 2], [-3, -4]])


def source_prototypes():
    return prototypes.initialise(*SOURCE, num_classes=3)


def test_a_prototype_is_its_classs_mean():
    source = source_prototypes()
    assert_array_equal(source.centres, [[2, 0], [0, 5], [0, 0]])
    assert_array_equal(source.present, [True, True, False])
    assert not source.counts.any()


def test_the_threshold_rises_towards_0_99():
    # 1 / (1 + e^-0.8), 1 / (1 + e^-1.6) and 1 / (1 + e^-2.4), less 0.01.
    assert_allclose(prototypes.threshold(np.array([0, 1, 2, 99])), [0.679974, 0.822018, 0.906827, 0.99], atol=1e-6)
    assert prototypes.threshold(7, growth=0) == pytest.approx(0.49)


def test_a_target_row_takes_the_nearest_class_by_angle_and_is_selected_by_that_cosine():
    selection = prototypes.select(TARGET, source_prototypes(), threshold=0.9)
    # The last row points away from both prototypes, and would be nearest to the absent class's zero vector.
    assert_array_equal(selection.labels, [0, 0, 0, 1, 1, 0])
    assert_allclose(selection.similarities, [24 / 25, 4 / 5, 12 / 13, 4 / 5, 1, -3 / 5], atol=1e-6)
    assert_array_equal(selection.selected, [1, 0, 1, 0, 1, 0])
    assert_array_equal(prototypes.select(TARGET, source_prototypes(), threshold=1).selected, [0, 0, 0, 0, 1, 0])


@pytest.mark.parametrize(
    ("floor", "selected"),
    [(0, [0, 0, 0, 0, 0, 0]), (0.1, [1, 0, 0, 0, 1, 0]), (0.5, [1, 0, 1, 0, 1, 0]), (0.6, [1, 1, 1, 1, 1, 0])],
)
def test_the_floor_takes_a_share_of_each_class_most_similar_first(floor, selected):
    assert_array_equal(prototypes.select(TARGET, source_prototypes(), threshold=2, floor=floor).selected, selected)


@pytest.mark.parametrize("seed", range(3))
def test_the_floor_equals_sorting_each_class(seed):
    features = np.random.default_rng(seed).normal(size=(200, 3))
    source = prototypes.initialise(features[:7], np.arange(7), 7)
    for tenths in range(11):
        labels, similarities, selected = map(np.asarray, prototypes.select(features, source, 2, floor=tenths / 10))
        for label in range(7):
            ranked = np.flatnonzero(labels == label)[np.argsort(-similarities[labels == label])]
            assert_array_equal(selected[ranked], np.arange(len(ranked)) < -(-tenths * len(ranked) // 10))


def test_two_updates_follow_equations_7_and_8():
    start = prototypes.initialise(np.array([[5.0, 0], [0, 1]]), np.array([0, 1]), 3)
    first = prototypes.update(start, np.array([[2.0, 4], [4, 4], [7, 7]]), np.array([0, 0, 2]))
    # Class 0: the local prototype is (3, 4), so ρ = 0.6 and c = 0.36 (3, 4) + 0.64 (5, 0).
    # Class 1 is absent and stays. Class 2 had no prototype, and takes the local one.
    assert_allclose(first.centres, [[4.28, 1.44], [0, 1], [7, 7]], atol=1e-6)
    assert_array_equal(first.counts, [1, 0, 1])
    assert first.present.all()

    second = prototypes.update(first, np.array([[5.0, -4], [4, 3]]), np.array([0, 1]))
    # Class 0: the running mean is (4, 0). Class 1 has its first local prototype, so it counts in full, and ρ = 0.6.
    share = 4.28**2 / (4.28**2 + 1.44**2)
    assert_allclose(second.running_means, [[4, 0], [4, 3], [7, 7]], atol=1e-6)
    assert_allclose(second.centres, [[4.28 - 0.28 * share, 1.44 * (1 - share)], [1.44, 1.72], [7, 7]], atol=1e-6)
    assert_array_equal(second.counts, [2, 1, 1])


@pytest.mark.parametrize("steps_before", [0, 3, 40])
def test_with_a_decay_the_gradient_is_as_strong_late_in_a_round_as_at_its_start(steps_before):
    rows, labels = jnp.array([[2.0, 0]]), np.array([0])
    update = jax.jit(lambda state, rows: prototypes.update(state, rows, labels, decay=0.7))
    state = prototypes.initialise(rows, labels, 1)
    for _ in range(steps_before):
        state = update(state, rows)
    assert_allclose(jax.grad(lambda rows: update(state, rows).centres[0, 0])(rows), [[0.3, 0]], atol=1e-6)


def test_with_a_decay_an_absent_class_stays_and_a_new_one_takes_its_local_prototype():
    start = prototypes.initialise(np.array([[5.0, 0], [0, 1]]), np.array([0, 1]), 3)
    updated = prototypes.update(start, np.array([[15.0, 0], [7, 7]]), np.array([0, 2]), decay=0.7)
    assert_allclose(updated.centres, [[8, 0], [0, 1], [7, 7]], atol=1e-5)


def test_only_this_steps_features_carry_a_gradient_which_fades_as_one_over_the_count():
    def last_centre(batches):
        state = prototypes.initialise(batches[0], np.array([0]), 1)
        for batch in batches[1:]:
            state = prototypes.update(state, batch, np.array([0]))
        return state.centres[0, 0]

    gradient = jax.grad(last_centre)(jnp.tile(jnp.array([[2.0, 0]]), (5, 1, 1)))
    assert_allclose(gradient[:, 0], [[0, 0]] * 4 + [[1 / 4, 0]], atol=1e-6)


def test_the_alignment_is_the_squared_distance_over_the_classes_that_count():
    source, target = np.array([[0.0, 0], [1, 1], [9, 9]]), np.array([[3.0, 4], [1, 2], [0, 0]])
    mask = np.array([True, True, False])
    assert losses.prototype_alignment(source, target) == 25 + 1 + 162
    assert losses.prototype_alignment(source, target, mask=mask) == 26
    assert losses.prototype_alignment(source, target, mask=mask, reduction="mean") == 26 / 4
    gradient = jax.grad(losses.prototype_alignment)(source, target, mask=mask)
    assert_array_equal(gradient, [[-6, -8], [0, -2], [0, 0]])


@pytest.mark.parametrize("scale", [0, 1e-30, 1], ids=["zero features", "tiny features", "empty selection"])
def test_absent_classes_and_an_empty_selection_give_no_nan(scale):
    def loss(source_features, target_features):
        source = prototypes.initialise(source_features, SOURCE[1], 3)
        labels, similarities, selected = prototypes.select(target_features, source, threshold=2 if scale == 1 else -1)
        target = prototypes.initialise(target_features, labels, 3, mask=selected)
        source = prototypes.update(source, source_features, SOURCE[1])
        target = prototypes.update(target, target_features, labels, mask=selected)
        both = source.present & target.present
        alignment = losses.prototype_alignment(source.centres, target.centres, mask=both, reduction="mean")
        return alignment + similarities.sum(), (alignment, source, target)

    gradients, results = jax.grad(loss, (0, 1), has_aux=True)(SOURCE[0] * scale, TARGET * scale)
    assert results[0] == 0
    assert all(np.isfinite(array).all() for array in jax.tree.leaves((gradients, results)))


def test_without_any_source_prototype_nothing_is_selected():
    nothing = prototypes.initialise(*SOURCE, num_classes=3, mask=np.zeros(3, bool))
    assert not prototypes.select(TARGET, nothing, threshold=-1, floor=1).selected.any()
