"""What every loss promises: its formula, masks, devices, transformations, precision and finite results.

The quick tests share one compiled program for each case. Whatever needs another is in the full matrix.
"""

import doctest
import functools
import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.losses import formulas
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
    padded,
    real_entries,
    total,
    unpadded,
    value_and_gradients,
)
from uda_jax import losses, prototypes, reverse_gradient
from uda_jax.losses import blocks

CASES = [*LOSSES, PROTOTYPES, *VARIANTS, *OBJECTIVES]
COMPOSED = [PROTOTYPES, *OBJECTIVES]  # Each has its own tests of values and errors.


def each_case(where=lambda case: True):
    marked = [
        pytest.param(case, id=case.id, marks=[pytest.mark.full] * (case in VARIANTS + OBJECTIVES))
        for case in CASES
        if where(case)
    ]
    return pytest.mark.parametrize("case", marked)


every_case = each_case()
every_case_of_rows = each_case(lambda case: case.name != "weight_overlap")


def assert_finite(results):
    assert not [key for key, values in results.items() if not np.all(np.isfinite(np.asarray(values, np.float32)))]


def without_masks(arrays):
    return {key: array for key, array in arrays.items() if not key.endswith("_mask")}


def test_the_table_has_every_loss():
    assert {case.name for case in LOSSES} | OBJECTIVE_NAMES == set(losses.__all__)


@each_case(lambda case: case not in COMPOSED)
def test_value_and_gradients_are_those_of_the_formula_on_the_real_rows(case):
    arrays = batch()
    results = case.value_and_gradients(arrays)
    if not case.masks:
        arrays["source_mask"] = np.ones_like(arrays["source_mask"])
    real = unpadded(arrays)
    real |= {key: array.astype(np.float64) for key, array in floats(real).items()}

    def formula(**changes):
        return total(getattr(formulas, case.name)(**case.arguments(real | changes)))

    np.testing.assert_allclose(results["value"], formula(), rtol=2e-5, atol=1e-6)
    for key in floats(real).keys() & case.keys.values():
        direction = np.random.default_rng(1).normal(size=real[key].shape)
        products = np.asarray(results[key])[real_entries(key, arrays)] * direction
        slope = formula(**{key: real[key] + 1e-6j * direction}).imag / 1e-6
        assert abs(products.sum() - slope) <= 2e-5 * np.abs(products).sum(), key


@every_case_of_rows
def test_what_the_padding_holds_changes_nothing(case):
    arrays = batch()
    expected = case.value_and_gradients(arrays)
    assert expected["value"] != 0
    for padding in (np.nan, np.inf, -np.inf, 1e30):
        assert_close(case.value_and_gradients(padded(arrays, padding)), expected)
    for key in floats(arrays):
        gradient = np.array(expected[key])
        gradient[real_entries(key, arrays)] = 0
        assert not gradient.any(), key


@pytest.mark.full
@every_case_of_rows
def test_a_padded_batch_gives_the_result_of_the_batch_without_masks(case):
    arrays = batch()
    if case.options.get("estimator") == "linear":
        arrays["target_mask"] = arrays["source_mask"][::-1]
    results = case.value_and_gradients(padded(arrays, np.nan))
    results |= {key: np.asarray(results[key])[real_entries(key, arrays)] for key in floats(arrays)}
    assert_close(results, case.value_and_gradients(without_masks(unpadded(arrays))))


@every_case_of_rows
@pytest.mark.parametrize("rows", [16, pytest.param(0, marks=pytest.mark.full)])
def test_an_empty_selection_gives_zero_and_no_gradient(case, rows):
    arrays = batch(rows) | {"source_mask": np.zeros(rows, bool), "target_mask": np.zeros(rows, bool)}
    assert not any(np.any(values) for values in case.value_and_gradients(arrays).values())


@each_case(lambda case: "target_mask" in case.masks)
def test_with_one_domain_empty_only_the_others_own_terms_are_left(case):
    has_such_terms = case.name.startswith(("batch_spectral", "margin", "symmetric", "prediction", "scda", "pfan"))
    for mask in ("source_mask", "target_mask"):
        results = case.value_and_gradients(batch() | {mask: np.zeros(16, bool)})
        assert_finite(results)
        assert has_such_terms or not any(np.any(values) for values in results.values())


def extreme_batches():
    arrays = batch()
    inputs = {key: array for key, array in floats(arrays).items() if not key.endswith("_weight")}
    changes = {
        "saturated": lambda array: np.sign(array) * 1e4,
        "one winner": lambda array: np.where(array == array.max(axis=-1, keepdims=True), 1e4, -1e4),
        "identical": lambda array: np.broadcast_to(array[0], array.shape),
        "constant": lambda array: np.full_like(array, 1e4),
        "zero": np.zeros_like,
        "tiny": lambda array: array * 1e-20,
    }
    for change in changes.values():
        yield arrays | {key: change(array).astype(np.float32) for key, array in inputs.items()}
    yield arrays | {"source_mask": np.arange(16) == 3, "target_mask": np.arange(16) == 5}
    yield arrays | {"source_weight": np.zeros(16, np.float32), "labels": arrays["labels"] * 0}


@every_case
def test_extreme_inputs_give_finite_values_and_gradients(case):
    for arrays in extreme_batches():
        assert_finite(case.value_and_gradients(arrays))


@each_case(lambda case: any("logits" in name for name in case.keys))
def test_a_class_may_be_ruled_out_with_minus_infinity(case):
    arrays = batch()
    for key in (key for name, key in case.keys.items() if "logits" in name):
        arrays[key][:, 0] = arrays[key][::2, 3] = -np.inf
    assert_finite(case.value_and_gradients(arrays))


@pytest.mark.full
@every_case
@pytest.mark.parametrize("only_one", ["row", "class"])
def test_one_row_or_one_class_gives_finite_values_and_gradients(case, only_one):
    arrays = batch(rows=1) if only_one == "row" else batch(width=2 if case.name.startswith("symmetric") else 1)
    changes = {}
    if "projections" in case.options:
        changes["projections"] = [matrix[: arrays["source"].shape[1]] for matrix in case.options["projections"]]
    if "prior" in case.options:
        changes["prior"] = case.options["prior"][: arrays["source"].shape[1]]
    differentiated = functools.partial(value_and_gradients, lambda arrays: total(case.call(arrays, **changes)))
    assert_finite(jax.jit(differentiated)(without_masks(arrays)))


@pytest.mark.full
@every_case
def test_bfloat16_inputs_are_computed_in_float32(case):
    for arrays in (batch(), *extreme_batches()):
        arrays = arrays | {key: array.astype(jnp.bfloat16) for key, array in floats(arrays).items()}
        if case is PROTOTYPES:  # It adds its two inputs itself.
            arrays["source_2"] = np.zeros_like(arrays["source_2"])
        results = case.value_and_gradients(arrays)
        assert_finite(results)
        assert results["value"].dtype == jnp.float32
        widened = arrays | {key: array.astype(np.float32) for key, array in floats(arrays).items()}
        np.testing.assert_allclose(results["value"], case.value_and_gradients(widened)["value"], rtol=1e-5, atol=1e-6)


@pytest.mark.full
@every_case
def test_vmap_equals_a_loop(case):
    def stack(dictionaries):
        return jax.tree.map(lambda *arrays: np.stack(arrays), *dictionaries)

    batches = [batch(seed=seed) for seed in range(3)]
    assert_close(jax.vmap(case.value_and_gradients)(stack(batches)), stack(map(case.value_and_gradients, batches)))


def split_over_devices(case, how, arrays):
    """The value and gradients with each array's first axis of rows split eight ways."""
    split = {key: int(AXES[key][0] == "k") for key in arrays}
    on_axis = functools.partial(case, axis_name="rows")
    if how == "pmap":
        shards = {key: np.stack(np.split(array, 8, split[key])) for key, array in arrays.items()}
        results = jax.device_get(jax.pmap(functools.partial(value_and_gradients, on_axis), "rows")(shards))
        # Each device differentiates its own copy of the loss, which is why parameters' gradients are averaged.
        return results | {key: np.concatenate(results[key]) / 8 for key in floats(arrays)}
    mesh = jax.make_mesh((8,), ("rows",), axis_types=(AxisType.Auto if how == "auto axes" else AxisType.Explicit,))
    specs = {key: P(None, "rows") if axis else P("rows") for key, axis in split.items()}
    sharded = {key: jax.device_put(array, NamedSharding(mesh, specs[key])) for key, array in arrays.items()}
    function = jax.shard_map(on_axis, mesh=mesh, in_specs=(specs,), out_specs=P()) if how == "shard_map" else case
    with jax.set_mesh(mesh):
        return jax.jit(functools.partial(value_and_gradients, function))(sharded)


WAYS = ["auto axes", "explicit axes", "shard_map", "pmap"]
QUICK_SPLITS = {
    ("prediction_distribution_discrepancy", "shard_map"),
    ("maximum_mean_discrepancy", "explicit axes"),
    ("batch_nuclear_norm", "pmap"),
}


@pytest.mark.parametrize(
    ("case", "how"),
    [
        pytest.param(case, how, id=f"{case.id}-{how}", marks=[pytest.mark.full] * ((case.id, how) not in QUICK_SPLITS))
        for case in CASES
        for how in (WAYS if case.masks else WAYS[:2])
    ],
)
def test_a_batch_split_over_devices_gives_the_global_result(case, how, eight_devices):
    arrays = batch()
    assert_close(split_over_devices(case, how, arrays), case.value_and_gradients(arrays))


@pytest.mark.full
@every_case_of_rows
@pytest.mark.parametrize("how", ["explicit axes", "shard_map"])
def test_a_split_batch_needs_no_masks(case, how, eight_devices):
    arrays = batch() | {"source_mask": np.ones(16, bool), "target_mask": np.ones(16, bool)}
    assert_close(split_over_devices(case, how, without_masks(arrays)), case.value_and_gradients(arrays))


@pytest.mark.full
@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize("case", PAIRWISE, ids=lambda case: case.id)
def test_a_loss_in_blocks_may_be_split_over_devices(case, how, eight_devices, monkeypatch):
    arrays = batch()
    expected = case.value_and_gradients(arrays)
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ENTRIES", 64)
    assert_close(split_over_devices(case, how, arrays), expected)


def assert_named(name, call):
    with pytest.raises(ValueError, match=f"^{name} must"):
        jax.eval_shape(call)


@each_case(lambda case: case not in COMPOSED)
def test_an_argument_of_the_wrong_rank_is_named(case):
    for name in (*case.keys, *case.masks):
        assert_named(name, functools.partial(case.call, batch(), **{name: np.float32(1)}))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("target_logits", lambda x, y: losses.prediction_distribution_discrepancy(x, y, x[:, :2])),
        ("source_mask", lambda x, y: losses.prediction_distribution_discrepancy(x, y, x, source_mask=y[1:])),
        ("temperature", lambda x, y: losses.prediction_distribution_discrepancy(x, y, x, temperature=0)),
        ("logits", lambda x, y: losses.mutual_information(x[0])),
        ("logits_q", lambda x, y: losses.js_divergence(x, x[:1])),
        ("target_prototypes", lambda x, y: losses.prototype_alignment(x, x[:1])),
        ("reduction", lambda x, y: losses.prototype_alignment(x, x, reduction="max")),
        ("temperature", lambda x, y: losses.minimum_class_confusion(x, temperature=-1)),
        ("target_aux_logits", lambda x, y: losses.margin_disparity_discrepancy(x, x, x, x[:1])),
        ("offset", lambda x, y: losses.margin_disparity_discrepancy(x, x, x, x, offset=-1)),
        ("target_features", lambda x, y: losses.mean_discrepancy(x, x[:, :1])),
        ("target_features", lambda x, y: losses.maximum_mean_discrepancy(x, x[1:], estimator="linear")),
        ("estimator", lambda x, y: losses.maximum_mean_discrepancy(x, x, estimator="cubic")),
        ("scales", lambda x, y: losses.maximum_mean_discrepancy(x, x, scales=())),
        ("scales", lambda x, y: losses.maximum_mean_discrepancy(x, x, scales=(1, 0))),
        ("bandwidth", lambda x, y: losses.maximum_mean_discrepancy(x, x, bandwidth=0)),
        ("bandwidth", lambda x, y: losses.maximum_mean_discrepancy(x, x, bandwidth=y)),
        ("source_logits", lambda x, y: losses.joint_maximum_mean_discrepancy(x, x[1:], x, x)),
        ("probability_width", lambda x, y: losses.joint_maximum_mean_discrepancy(x, x, x, x, probability_width=0)),
        ("probabilities", lambda x, y: losses.multilinear_map(x, x[:1])),
        ("projections", lambda x, y: losses.multilinear_map(x, x, projections=(x.T, x.T[:, :1]))),
        ("source_logits", lambda x, y: losses.symmetric_confusion(x[:, :3], y, x[:, :3])),
        ("subsets", lambda x, y: losses.correction_discrepancy(x, x, y, x > 0)),
        ("source_labels", lambda x, y: losses.prediction_distribution_discrepancy(x.reshape(2, 8, 6), y, x)),
        ("mask", lambda x, y: losses.entropy(x.reshape(2, 8, 6), mask=y.reshape(8, 2))),
        ("source_mask", lambda x, y: losses.domain_cross_entropy(x, x, source_mask=x[0])),
        ("num_pairs", lambda x, y: losses.discriminative_clustering(x, y, key=jax.random.key(0), num_pairs=0)),
        ("key", lambda x, y: losses.maximum_mean_discrepancy(x, x, estimator="linear", key=jax.random.key(0))),
        ("progress", lambda x, y: losses.scda_loss(jnp.sin, x, y, x, 200)),
        ("progress", lambda x, y: losses.scda_loss(jnp.sin, x, y, x, np.int32(1))),
        ("source_features", lambda x, y: losses.pfan_round(losses.pfan_state(6, 2), x, y, x)),
        ("source_logits", lambda x, y: losses.pfan_loss(losses.pfan_state(3, 6), jnp.sin, x, x, y, x, 0.5)),
        (
            "pretraining",
            lambda x, y: losses.pfan_loss(losses.pfan_state(6, 6), jnp.sin, x, x, y, x, 0.5, pretraining=1),
        ),
        ("labels", lambda x, y: prototypes.initialise(x, y[1:], 4)),
        ("features", lambda x, y: prototypes.update(prototypes.initialise(x, y, 4), x[:, :2], y)),
        ("target_features", lambda x, y: prototypes.select(x[:, :2], prototypes.initialise(x, y, 4), 0.5)),
        ("threshold", lambda x, y: prototypes.select(x, prototypes.initialise(x, y, 4), y)),
    ],
)
def test_a_bad_argument_is_named(name, call):
    arrays = batch()
    assert_named(name, lambda: call(arrays["source"], arrays["labels"]))


def test_importing_the_losses_loads_nothing_heavier_than_jax():
    script = (
        "import sys, jax.numpy; before = set(sys.modules); from uda_jax import losses, prototypes, reverse_gradient;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {'jax'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["uda_jax"]


@pytest.mark.full
@pytest.mark.parametrize(
    "documented",
    [
        *filter(
            inspect.isfunction, (getattr(module, name) for module in (losses, prototypes) for name in module.__all__)
        ),
        reverse_gradient,
    ],
    ids=lambda x: x.__name__,
)
def test_the_examples_in_docstrings_run(documented):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(documented):
        runner.run(test)
    assert runner.tries
    assert not runner.failures


@each_case(lambda case: "labels" in case.keys.values())
@pytest.mark.parametrize("ignored", [-1, -100, 255])
def test_a_label_outside_the_classes_masks_its_row(case, ignored):
    arrays = padded(batch(), np.nan)
    real = arrays["source_mask"]
    marked = arrays | {"labels": np.where(real, arrays["labels"], ignored), "source_mask": np.ones_like(real)}
    if case is PROTOTYPES:  # Its mask is also the target's, which has no labels.
        found, expected = (
            prototypes.initialise(values["source"], values["labels"], 5, mask=values["source_mask"])
            for values in (marked, arrays)
        )
        assert_close(found._asdict(), expected._asdict())
    else:
        assert_close(case.value_and_gradients(marked), case.value_and_gradients(arrays))


@pytest.mark.parametrize(("classes", "label", "counts"), [(5, 4, True), (5, 5, False), (345, 255, True)])
def test_the_number_of_classes_decides_which_labels_count(classes, label, counts):
    logits = np.random.default_rng(0).normal(size=(6, classes)).astype(np.float32)
    labels = np.array([0, 0, 1, 1, label, label], np.uint8)
    for loss in (
        lambda rows: losses.prediction_distribution_discrepancy(logits[:rows], labels[:rows], logits)[0],
        lambda rows: losses.discriminative_clustering(logits[:rows], labels[:rows], num_classes=classes),
    ):
        assert np.isclose(loss(6), loss(4), rtol=1e-5) != counts
