import jax.numpy as jnp
import numpy as np
import pytest

from uda_jax.methods import Recipe


@pytest.mark.parametrize("step", [0, 1000, 19_999])
def test_the_default_rates_are_the_authors_at_full_length(step):
    backbone, new_layers = Recipe().optimisers()
    rate = 0.01 * (1 + 0.001 * step) ** -0.75
    assert new_layers.rate(step / Recipe().steps) == pytest.approx(rate)
    assert backbone.rate(step / Recipe().steps) == pytest.approx(rate / 10)


def test_each_parameter_has_one_optimiser():
    selections = [
        [optimiser.selects(path) for optimiser in Recipe().optimisers()]
        for path in ("backbone/conv1/kernel", "source_only/classifier/bias")
    ]
    assert selections == [[True, False], [False, True]]


@pytest.mark.parametrize("nesterov", [True, False])
def test_the_direction_is_pytorchs_sgd(nesterov):
    direction = Recipe(nesterov=nesterov).optimisers()[0].direction
    weight, buffer = jnp.array(2.0), 0.0
    state = direction.init(weight)
    for gradient in (1.0, -3.0, 0.5):
        update, state = direction.update(jnp.array(gradient), state, weight)
        decayed = gradient + 1e-3 * weight
        buffer = 0.9 * buffer + decayed
        np.testing.assert_allclose(update, decayed + 0.9 * buffer if nesterov else buffer, rtol=1e-6)


def test_relative_adam_moves_each_of_the_backbones_arrays_by_its_own_size():
    backbone, _ = Recipe(backbone_optimiser="relative_adam").optimisers()
    weights = {"small": jnp.full(2, 0.01), "large": jnp.full(2, 3.0)}
    gradients = {"small": jnp.array([500.0, -20.0]), "large": jnp.array([0.1, 7.0])}
    update, _ = backbone.direction.update(gradients, backbone.direction.init(weights), weights)
    np.testing.assert_allclose([update["small"], update["large"]], [[0.01, -0.01], [3, 3]], rtol=1e-4)
