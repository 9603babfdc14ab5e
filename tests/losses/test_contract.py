"""What every loss promises: masks, devices, transformations, precision and finite results."""

import doctest
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from uda_jax import losses, prototypes
from uda_jax.losses import _alignment, _divergence, _information, _reversal


def pdd(a, b, labels, mask, **options):
    # The masks differ, so that one cannot stand in for the other.
    target_mask = None if mask is None else mask & (labels != 2)
    intra, inter = losses.prediction_distribution_discrepancy(
        a, labels, b, source_mask=mask, target_mask=target_mask, **options
    )
    return intra + 2 * inter


def information(a, b, labels, mask, **options):
    return losses.mutual_information(a + b, mask=mask, **options)


def js(a, b, labels, mask, axis_name=None):
    total = losses.js_divergence(a, b, mask=mask, axis_name=axis_name).sum()
    return total if axis_name is None else jax.lax.psum(total, axis_name)


def alignment(a, b, labels, mask, **options):
    total = losses.prototype_alignment(a, b, mask=mask, **options)
    return total / 100 + losses.prototype_alignment(a, b, mask=mask, reduction="mean", **options)


def aligned_prototypes(a, b, labels, mask, **options):
    """All of `uda_jax.prototypes`: a round's start, then a step. Class 4 is absent."""
    source = prototypes.initialise(a, labels, 5, mask=mask, **options)
    selection = prototypes.select(b, source, 0.9, floor=0.5, mask=mask, **options)
    target = prototypes.initialise(b, selection.labels, 5, mask=selection.selected, **options)
    source = prototypes.update(source, a + b, labels, mask=mask, **options)
    target = prototypes.update(target, a - b, selection.labels, mask=selection.selected, **options)
    both = source.present & target.present
    return losses.prototype_alignment(source.centres, target.centres, mask=both, reduction="mean")


of_logits = pytest.mark.parametrize("loss", [pdd, information, js])
every_loss = pytest.mark.parametrize("loss", [pdd, information, js, alignment, aligned_prototypes])


def batch(rows=16, seed=0):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(2, rows, 4)).astype(np.float32) * 4
    return a, b, random.integers(0, 4, rows), random.random(rows) < 0.8


def value_and_gradients(loss, *arguments):
    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(*arguments)
    return [value, *gradients]


def assert_close(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=2e-5)


@every_loss
@pytest.mark.parametrize("padding", [np.nan, np.inf, -np.inf, 1e30, 3.0])
def test_a_padded_batch_gives_the_unpadded_result(loss, padding):
    a, b, labels, mask = batch()
    value, *gradients = value_and_gradients(loss, a[mask], b[mask], labels[mask], mask[mask])
    a[~mask] = b[~mask] = padding
    padded_value, *padded_gradients = value_and_gradients(loss, a, b, labels, mask)
    assert value > 0
    assert_close([padded_value, *(gradient[mask] for gradient in padded_gradients)], [value, *gradients])
    assert all(np.all(gradient[~mask] == 0) for gradient in padded_gradients)


def test_each_of_pdds_masks_removes_its_own_rows():
    a, b, labels, mask = batch()
    other = mask[::-1]
    masked = losses.prediction_distribution_discrepancy(a, labels, b, source_mask=mask, target_mask=other)
    assert_close(masked, losses.prediction_distribution_discrepancy(a[mask], labels[mask], b[other]))


@every_loss
@pytest.mark.parametrize("rows", [0, 5])
def test_an_empty_selection_gives_zero_and_no_gradient(loss, rows):
    a, b, labels, _ = batch(rows)
    assert all(np.all(x == 0) for x in value_and_gradients(loss, a, b, labels, np.zeros(rows, bool)))


@of_logits
@pytest.mark.parametrize("kind", ["saturated", "ruled out", "identical", "one class"])
def test_extreme_logits_give_finite_values_and_gradients(loss, kind):
    a, b, labels, _ = batch()
    if kind == "saturated":
        a, b = np.sign(a) * 1e4, np.sign(b) * 1e4
    elif kind == "ruled out":
        a[:, 0] = b[:, :2] = -np.inf
    elif kind == "identical":
        a = b = np.tile(a[0], (len(a), 1))
    else:
        a, b, labels = a[:, :1], b[:, :1], labels * 0
    assert all(np.all(np.isfinite(x)) for x in value_and_gradients(loss, a, b, labels, None))


def test_js_divergence_of_disjoint_predictions_is_log_2():
    logits = np.array([[1e4, -1e4], [-123.456, 777.7], [20, -20]], np.float32)
    np.testing.assert_allclose(losses.js_divergence(logits, -logits), np.log(2), rtol=1e-6)


@every_loss
def test_bfloat16_logits_are_computed_in_float32(loss):
    a, b, labels, mask = batch()
    a, b = jnp.asarray(a, jnp.bfloat16), jnp.zeros(b.shape, jnp.bfloat16)
    value = loss(a, b, labels, mask)
    assert value.dtype == jnp.float32
    assert value == loss(a.astype(jnp.float32), b.astype(jnp.float32), labels, mask)


@every_loss
def test_vmap_equals_a_loop(loss):
    batches = [batch(seed=seed) for seed in range(3)]
    stacked = map(np.stack, zip(*batches, strict=True))
    assert_close(jax.vmap(loss)(*stacked), [loss(*arguments) for arguments in batches])


@pytest.mark.parametrize("how", ["auto axes", "explicit axes", "shard_map", "pmap"])
@pytest.mark.parametrize(
    ("loss", "block_entries"),
    [
        (pdd, 64),
        *((loss, _divergence._BLOCK_ENTRIES) for loss in (pdd, information, js, alignment, aligned_prototypes)),
    ],
)
def test_a_batch_split_over_devices_gives_the_global_result(loss, how, block_entries, eight_devices, monkeypatch):
    arguments = batch()
    expected = value_and_gradients(loss, *arguments)
    monkeypatch.setattr(_divergence, "_BLOCK_ENTRIES", block_entries)

    def on_axis(*arguments):
        return loss(*arguments, axis_name="rows")

    if how == "pmap":
        shards = [x.reshape(8, -1, *x.shape[1:]) for x in arguments]
        values, gradients = jax.pmap(jax.value_and_grad(on_axis, (0, 1)), "rows")(*shards)
        # Each device differentiates its own copy of the loss, which is why parameters' gradients are averaged.
        assert_close([values, *(gradient.reshape(16, 4) / 8 for gradient in gradients)], expected)
        return
    mesh = jax.make_mesh((8,), ("rows",), axis_types=(AxisType.Auto if how == "auto axes" else AxisType.Explicit,))
    sharded = jax.device_put(arguments, NamedSharding(mesh, P("rows")))
    function = jax.shard_map(on_axis, mesh=mesh, in_specs=P("rows"), out_specs=P()) if how == "shard_map" else loss
    with jax.set_mesh(mesh):
        assert_close(value_and_gradients(lambda *arguments: function(*arguments), *sharded), expected)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("source_logits", lambda x, y: losses.prediction_distribution_discrepancy(x[0], y, x)),
        ("source_labels", lambda x, y: losses.prediction_distribution_discrepancy(x, x, x)),
        ("target_logits", lambda x, y: losses.prediction_distribution_discrepancy(x, y, x[:, :2])),
        ("source_mask", lambda x, y: losses.prediction_distribution_discrepancy(x, y, x, source_mask=y[1:])),
        ("target_mask", lambda x, y: losses.prediction_distribution_discrepancy(x, y, x, target_mask=y[1:])),
        ("temperature", lambda x, y: losses.prediction_distribution_discrepancy(x, y, x, temperature=0)),
        ("logits", lambda x, y: losses.mutual_information(x[None])),
        ("mask", lambda x, y: losses.mutual_information(x, mask=x)),
        ("logits_q", lambda x, y: losses.js_divergence(x, x[:1])),
        ("source_prototypes", lambda x, y: losses.prototype_alignment(x[0], x)),
        ("target_prototypes", lambda x, y: losses.prototype_alignment(x, x[:1])),
        ("reduction", lambda x, y: losses.prototype_alignment(x, x, reduction="max")),
        ("labels", lambda x, y: prototypes.initialise(x, y[1:], 4)),
        ("features", lambda x, y: prototypes.update(prototypes.initialise(x, y, 4), x[:, :2], y)),
        ("target_features", lambda x, y: prototypes.select(x[:, :2], prototypes.initialise(x, y, 4), 0.5)),
        ("threshold", lambda x, y: prototypes.select(x, prototypes.initialise(x, y, 4), y)),
    ],
)
def test_a_bad_argument_is_named(name, call):
    logits, _, labels, _ = batch()
    with pytest.raises(ValueError, match=f"^{name} must"):
        call(logits, labels)


def test_pdd_at_batch_1024_with_345_classes_needs_far_less_than_2_gb():
    logits, labels = jax.ShapeDtypeStruct((1024, 345), jnp.float32), jax.ShapeDtypeStruct((1024,), jnp.int32)
    compiled = jax.jit(jax.value_and_grad(pdd, (0, 1))).lower(logits, logits, labels, None).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5e9


def test_importing_the_losses_loads_nothing_heavier_than_jax():
    script = (
        "import sys, jax.numpy; before = set(sys.modules); from uda_jax import losses, prototypes, reverse_gradient;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {'jax'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["uda_jax"]


@pytest.mark.parametrize("module", [_alignment, _divergence, _information, _reversal, prototypes])
def test_the_examples_in_docstrings_run(module):
    results = doctest.testmod(module)
    assert results.attempted
    assert not results.failed
