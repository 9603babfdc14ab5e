"""Maps give what their flattened rows give, and blocks give what one pass gives, in little memory."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import losses_on_maps
from tests.losses.cases import (
    AXES,
    LOSSES,
    OBJECTIVE_NAMES,
    OBJECTIVES,
    PAIRWISE,
    PROTOTYPES,
    VARIANTS,
    assert_close,
    batch,
    floats,
    value_and_gradients,
)
from uda_jax import losses, prototypes
from uda_jax.losses import blocks

CASES = [*LOSSES, PROTOTYPES, *OBJECTIVES, *VARIANTS]
QUICK = {
    "prediction_distribution_discrepancy",
    "maximum_mean_discrepancy",
    "domain_cross_entropy-source_weights-target_weights",
}


def each_of(cases, quick=()):
    marked = [pytest.param(case, id=case.id, marks=[pytest.mark.full] * (case.id not in quick)) for case in cases]
    return pytest.mark.parametrize("case", marked)


def as_maps(arrays, source, target):
    """Gives each domain's rows these leading dimensions."""

    def reshaped(key, array):
        leading = {"s": source, "t": target}
        sizes = (leading.get(axis, (size,)) for axis, size in zip(AXES[key], array.shape, strict=True))
        return array.reshape(sum(sizes, ()))

    return {key: reshaped(key, array) for key, array in arrays.items()}


def random_batch(seed, rows=16):
    """Some of its labels are ignored ones."""
    arrays = batch(rows, seed=seed)
    ignored = np.random.default_rng(seed).random(rows) < 0.15
    return arrays | {"labels": np.where(ignored, 255, arrays["labels"]).astype(np.uint8)}


def assert_same_as_rows(results, case, arrays):
    expected = case.value_and_gradients(arrays)
    assert_close({key: np.reshape(values, expected[key].shape) for key, values in results.items()}, expected)


@pytest.mark.parametrize("case", CASES[: -len(VARIANTS)], ids=lambda case: case.id)
def test_every_loss_takes_maps_whose_shapes_differ_between_the_domains(case):
    result = jax.eval_shape(case.call, as_maps(batch(), (2, 4, 2), (2, 8)))
    for_each_row = {"certainty": (2, 4, 2), "js_divergence": (2, 4, 2), "multilinear_map": (2, 4, 2, 36)}
    assert {part.shape for part in jax.tree.leaves(result)} == {for_each_row.get(case.name, ())}


@each_of(CASES, QUICK)
def test_maps_give_the_values_and_gradients_of_their_rows(case):
    for seed in range(5):
        arrays = random_batch(seed)
        assert_same_as_rows(case.value_and_gradients(as_maps(arrays, (2, 4, 2), (4, 1, 4))), case, arrays)


@each_of(CASES)
def test_under_vmap_maps_give_what_their_rows_give(case):
    batches = [random_batch(seed) for seed in range(3)]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(as_maps(each, (1, 4, 4), (2, 2, 4)) for each in batches))
    results = jax.vmap(case.value_and_gradients)(stacked)
    for number, arrays in enumerate(batches):
        assert_same_as_rows({key: values[number] for key, values in results.items()}, case, arrays)


def on_two_devices(function, maps, how, axis=0):
    """Splits the maps along one of their leading dimensions."""
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices()[:2])
    specs = {key: P(*[None] * (axis + (AXES[key][0] == "k")), "rows") for key in maps}
    sharded = {key: jax.device_put(array, NamedSharding(mesh, specs[key])) for key, array in maps.items()}
    if how == "shard_map":
        function = jax.shard_map(
            functools.partial(function, axis_name="rows"), mesh=mesh, in_specs=(specs,), out_specs=P()
        )
    with jax.set_mesh(mesh):
        return jax.device_get(jax.jit(functools.partial(value_and_gradients, function))(sharded))


@each_of([case for case in CASES if case.masks])
@pytest.mark.parametrize(("how", "axis"), [("shard_map", 0), ("explicit axes", 1)])
def test_maps_split_over_devices_give_what_their_rows_give(case, how, axis, eight_devices):
    arrays = random_batch(1)
    assert_same_as_rows(on_two_devices(case, as_maps(arrays, (2, 4, 2), (4, 2, 2)), how, axis), case, arrays)


def test_a_selection_has_the_shape_of_its_maps():
    arrays = batch()
    source = prototypes.initialise(arrays["source"], arrays["labels"], 3)
    select = jax.jit(lambda rows: prototypes.select(rows, source, 0.9, floor=0.5))
    for of_maps, of_rows in zip(select(arrays["target"].reshape(2, 8, 6)), select(arrays["target"]), strict=True):
        np.testing.assert_allclose(of_maps, np.reshape(of_rows, (2, 8)), atol=1e-6)


def test_a_discriminators_maps_may_have_one_mask_and_one_weight_for_each_image():
    source, target = np.random.default_rng(0).normal(size=(2, 3, 4, 4, 1))
    found = losses.domain_cross_entropy(
        source, target, source_mask=np.arange(3) < 2, target_weights=np.array([0, 0, 5])
    )
    np.testing.assert_allclose(
        found, (np.log1p(np.exp(-source[:2])).mean() + np.log1p(np.exp(target[2])).mean()) / 2, 1e-5
    )


@each_of([*PAIRWISE, LOSSES[-1]], {"maximum_mean_discrepancy"})
@pytest.mark.parametrize("platform", ["cpu", pytest.param("default", marks=pytest.mark.full)])
def test_blocks_with_a_remainder_give_the_result_of_one_pass(case, platform, monkeypatch):
    arrays = random_batch(0)
    expected = case.value_and_gradients(arrays)
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ENTRIES", 100)
    monkeypatch.setattr(blocks, "_ACCELERATOR_BLOCK_PAIRS", 170)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **branches: branches[platform]())
    traced = jax.jit(functools.partial(value_and_gradients, case)).trace(arrays)
    assert "scan" in str(traced.jaxpr)
    assert_close(traced.lower().compile()(arrays), expected)


@pytest.mark.full
@pytest.mark.parametrize("case", PAIRWISE, ids=lambda case: case.id)
def test_a_sample_of_maps_split_over_devices_is_the_sample_of_their_rows(case, eight_devices):
    def sampled(arrays, **axis):
        return sum(jax.tree.leaves(case.call(arrays, key=jax.random.key(0), num_pairs=64, **axis)))

    arrays = random_batch(0)
    expected = jax.jit(functools.partial(value_and_gradients, sampled))(arrays)
    for how in ("shard_map", "explicit axes"):
        results = on_two_devices(sampled, as_maps(arrays, (2, 4, 2), (4, 2, 2)), how)
        assert_close(results | {key: results[key].reshape(arrays[key].shape) for key in floats(arrays)}, expected)


def test_the_memory_of_every_loss_is_measured():
    assert set(losses_on_maps.LOSSES) == set(losses.__all__) - OBJECTIVE_NAMES | {"scda_loss", "pfan_loss"}


@pytest.mark.full
@pytest.mark.parametrize("name", losses_on_maps.LOSSES)
def test_two_maps_of_128_by_128_a_domain_need_at_most_half_a_gigabyte(name):
    sizes = losses_on_maps.memory(losses_on_maps.LOSSES[name])
    assert max(size for size in sizes.values() if size is not None) <= 0.5e9
