"""The forms for a CPU against XLA's own."""

import jax
import numpy as np
import pytest

from uda_jax.models.convolutions import convolve, convolve_on_cpu, max_pool, max_pool_on_cpu


def assert_same_value_and_gradients(ours, reference, *inputs):
    cotangent = np.random.default_rng(1).standard_normal(jax.eval_shape(reference, *inputs).shape, np.float32)

    def results(function):
        value, backward = jax.vjp(function, *inputs)
        return function(*inputs), value, *backward(cotangent)

    for found, expected in zip(*jax.jit(lambda: (results(ours), results(reference)))(), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max(), rtol=0)


@pytest.mark.parametrize(
    ("shape", "size", "stride"),
    [
        ((2, 7, 10, 128), 3, 1),
        ((1, 8, 6, 5), 3, 1),
        ((3, 1, 2, 5), 3, 1),
        ((2, 3, 4, 5), 3, 2),
        ((2, 7, 8, 5), 3, 2),
        ((2, 7, 8, 5), 1, 2),
        ((1, 9, 12, 3), 7, 2),
    ],
)
def test_convolutions_agree(shape, size, stride):
    random = np.random.default_rng(0)
    maps, kernel = (random.standard_normal(each, np.float32) for each in (shape, (size, size, shape[-1], 4)))
    assert_same_value_and_gradients(
        lambda *inputs: convolve_on_cpu(*inputs, stride), lambda *inputs: convolve(*inputs, stride), maps, kernel
    )


def test_pooling_agrees_even_on_ties():
    maps = np.random.default_rng(0).integers(0, 4, (2, 7, 8, 3)).astype(np.float32)
    assert_same_value_and_gradients(max_pool_on_cpu, max_pool, maps)
