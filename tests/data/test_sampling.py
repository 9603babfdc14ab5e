import numpy as np
import pytest

from uda_jax.data.sampling import SOURCE, TARGET, BalancedBatches, batch_indices


@pytest.mark.parametrize("size", [1, 3, 8, 50])
def test_every_pass_sees_each_image_once(size):
    passes = batch_indices(0, SOURCE, size, 8, range(size)).reshape(8, size)
    np.testing.assert_array_equal(np.sort(passes), np.tile(np.arange(size), (8, 1)))


def test_a_steps_batch_does_not_depend_on_the_steps_asked_for_with_it():
    together = batch_indices(0, SOURCE, 13, 8, range(20))
    for step in reversed(range(20)):
        np.testing.assert_array_equal(batch_indices(0, SOURCE, 13, 8, range(step, step + 1))[0], together[step])


def test_seeds_domains_and_passes_each_have_their_own_order():
    orders = [batch_indices(seed, domain, 50, 50, range(2)) for seed in (0, 1) for domain in (SOURCE, TARGET)]
    assert len(np.unique(np.concatenate(orders), axis=0)) == 8


def test_balanced_batches_hold_each_class_equally_often_and_reach_every_image():
    labels = np.random.default_rng(0).permutation([0] * 40 + [2] * 3 + [5])
    batches = BalancedBatches(labels)
    together = batches.indices(0, 8, range(300))
    np.testing.assert_array_equal(np.sort(labels[together].reshape(-1, 3)), np.tile([0, 2, 5], (800, 1)))
    assert set(together.ravel()) == set(range(44))
    assert len({tuple(classes) for classes in labels[together].reshape(-1, 3)}) == 6
    for step in (299, 17, 1):
        np.testing.assert_array_equal(batches.indices(0, 8, range(step, step + 1))[0], together[step])
    assert (batches.indices(1, 8, range(300)) != together).any()
