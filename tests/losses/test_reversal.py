import jax
import jax.numpy as jnp
import numpy as np
import pytest

from uda_jax import reverse_gradient


def test_it_is_a_custom_vjp_that_changes_no_value():
    assert isinstance(reverse_gradient, jax.custom_vjp)
    x = jnp.array([1e-30, -3.0, jnp.inf])
    np.testing.assert_array_equal(reverse_gradient(x, 0.3), x)


def test_the_default_scale_negates_the_gradient():
    assert jax.grad(lambda x: reverse_gradient(x) ** 2)(3.0) == -6


def test_every_leaf_of_a_pytree_is_reversed_and_keeps_its_type():
    def loss(tree, scale):
        reversed_tree = reverse_gradient({**tree, "count": jnp.arange(3)}, scale=scale)
        return reversed_tree["a"].sum() + 2 * reversed_tree["b"][0].astype(jnp.float32) * reversed_tree["count"][1]

    gradients = jax.jit(jax.grad(loss))({"a": jnp.ones(2), "b": [jnp.bfloat16(1)]}, jnp.float32(0.5))
    np.testing.assert_array_equal(gradients["a"], [-0.5, -0.5])
    assert gradients["b"][0] == -1
    assert gradients["b"][0].dtype == jnp.bfloat16


def test_the_scale_may_be_mapped_and_has_no_gradient():
    gradients = jax.vmap(jax.grad(reverse_gradient, (0, 1)), (None, 0))(1.0, jnp.array([0.0, 2.0]))
    np.testing.assert_array_equal(gradients, [[0, -2], [0, 0]])


def test_it_can_be_differentiated_twice():
    # The first derivative is -3 R(x)², in which x is again behind the reversal.
    assert jax.grad(jax.grad(lambda x: reverse_gradient(x) ** 3))(2.0) == 12


def test_it_works_under_shard_map(eight_devices):
    mesh, rows = jax.sharding.Mesh(eight_devices, ("rows",)), jax.sharding.PartitionSpec("rows")
    mapped = jax.shard_map(lambda x: reverse_gradient(x, 2.0), mesh=mesh, in_specs=rows, out_specs=rows)
    np.testing.assert_array_equal(jax.grad(lambda x: mapped(x).sum())(jnp.ones(8)), -2)


def test_a_scale_that_is_no_scalar_is_named():
    with pytest.raises(ValueError, match="scale must be a scalar"):
        jax.grad(lambda x: reverse_gradient(x, jnp.ones(2)))(1.0)
