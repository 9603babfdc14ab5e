"""The table of losses that the contract is checked on, and the batches that they are given."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np

from uda_jax import losses, prototypes

# The axes of each array of a batch: s for source rows, t for target rows, k for classes and w for the width.
AXES = {
    "source": "sw",
    "source_2": "sw",
    "source_score": "s",
    "source_weight": "s",
    "labels": "s",
    "subsets": "ks",
    "source_mask": "s",
    "target": "tw",
    "target_2": "tw",
    "target_score": "t",
    "target_weight": "t",
    "target_mask": "t",
}


def batch(rows=16, width=6, seed=0):
    """The masks differ, in their counts too, so that one cannot stand in for the other."""
    random = np.random.default_rng(seed)
    arrays = {}
    for domain in ("source", "target"):
        arrays[domain], arrays[f"{domain}_2"] = random.normal(size=(2, rows, width)) * 3
        arrays[f"{domain}_score"] = random.normal(size=rows)
        arrays[f"{domain}_weight"] = random.random(rows) / 10  # They add up to less than 1.
    arrays["target"][::3, 0] += 8  # Confident rows of a class that the source has, for PDD.
    arrays = {key: array.astype(np.float32) for key, array in arrays.items()}
    arrays["source_mask"], arrays["target_mask"] = random.permutation(rows) >= 4, random.permutation(rows) >= 2
    arrays["labels"] = random.integers(0, max(1, width // 2), rows)
    # Class 0 has rows and no subset; class 3 has a subset and no rows.
    arrays["subsets"] = (random.random((4, rows)) < 0.4) & (np.arange(4) > 0)[:, None]
    return arrays


def floats(arrays):
    return {key: array for key, array in arrays.items() if jnp.issubdtype(array.dtype, jnp.inexact)}


def real_entries(key, arrays):
    """An index of what is not padding in `arrays[key]`."""
    masks = {"s": arrays["source_mask"], "t": arrays["target_mask"]}
    return np.ix_(
        *(masks.get(axis, np.ones(size, bool)) for axis, size in zip(AXES[key], arrays[key].shape, strict=True))
    )


def unpadded(arrays):
    return {key: array[real_entries(key, arrays)] for key, array in arrays.items()}


def padded(arrays, padding):
    """With the padding's floats replaced, and its labels out of range."""
    filled = {key: np.full_like(array, padding) for key, array in floats(arrays).items()}
    filled["labels"] = np.full_like(arrays["labels"], -7)
    for key, array in filled.items():
        array[real_entries(key, arrays)] = arrays[key][real_entries(key, arrays)]
    return arrays | filled


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        tolerance = 1e-6 + 1e-5 * np.max(np.abs(values))
        np.testing.assert_allclose(actual[key], values, rtol=1e-4, atol=tolerance, equal_nan=False, err_msg=key)


def total(result):
    """One number from a scalar, a tuple of terms or an array of rows, in which terms and columns cannot swap.

    A result for maps has three leading dimensions.
    """
    if isinstance(result, tuple):
        return sum(weight * term for weight, term in enumerate(result, 1))
    return (result * np.arange(1, result.shape[-1] + 1) if result.ndim in (2, 4) else result).sum()


class Case:
    """A loss, the arrays of a batch that it takes in order, and its options. An option may name an array too."""

    def __init__(self, loss, keys, **options):
        self.loss, self.name = loss, loss.__name__
        self.id = "-".join([self.name, *options])
        parameters = inspect.signature(loss).parameters
        self.keys = dict(zip(parameters, keys.split(), strict=False))
        self.keys |= {name: key for name, key in options.items() if isinstance(key, str) and key in AXES}
        self.options = {name: value for name, value in options.items() if name not in self.keys}
        masks = {"mask": "source_mask", "source_mask": "source_mask", "target_mask": "target_mask"}
        self.masks = {name: key for name, key in masks.items() if name in parameters}
        # Compiled once for each shape, whichever test comes first.
        self.value_and_gradients = jax.jit(functools.partial(value_and_gradients, self))

    def arguments(self, arrays):
        return {name: arrays[key] for name, key in self.keys.items()} | self.options

    def call(self, arrays, **changes):
        masks = {name: arrays.get(key) for name, key in self.masks.items()}
        return self.loss(**self.arguments(arrays) | masks | changes)

    def __call__(self, arrays, **axis):
        result = self.call(arrays, **axis)
        if axis and not isinstance(result, tuple) and result.ndim:
            return jax.lax.psum(total(result), **axis)
        return total(result)


def value_and_gradients(function, arrays):
    value, gradients = jax.value_and_grad(lambda inputs: function(arrays | inputs))(floats(arrays))
    return gradients | {"value": value}


def aligned_prototypes(features, target_features, labels, *, mask=None, axis_name=None):
    """All of `uda_jax.prototypes`: a round's start, then a step. Class 4 is absent."""
    a, b, options = features, target_features, {"axis_name": axis_name}
    source = prototypes.initialise(a, labels, 5, mask=mask, **options)
    selection = prototypes.select(b, source, 0.9, floor=0.5, mask=mask, **options)
    target = prototypes.initialise(b, selection.labels, 5, mask=selection.selected, **options)
    source = prototypes.update(source, a + b, labels, mask=mask, **options)
    target = prototypes.update(target, a - b, selection.labels, mask=selection.selected, **options)
    both = source.present & target.present
    return losses.prototype_alignment(source.centres, target.centres, mask=both, reduction="mean")


def scda(source, source_labels, target, *, source_mask=None, target_mask=None, axis_name=None):
    """The head is the identity, so it can be given any padding."""
    options = {"source_mask": source_mask, "target_mask": target_mask, "axis_name": axis_name}
    return losses.scda_loss(lambda rows: rows, source, source_labels, target, 0.3, **options)[0]


def pfan(logits, source, source_labels, target, *, source_mask=None, target_mask=None, axis_name=None):
    options = {"source_mask": source_mask, "target_mask": target_mask, "axis_name": axis_name}
    state = losses.pfan_state(logits.shape[-1], source.shape[-1])
    state, _, _ = losses.pfan_round(state, source, source_labels, target, **options)
    return losses.pfan_loss(state, lambda rows: rows[:, 0], logits, source, source_labels, target, 0.3, **options)[0]


PROJECTIONS = tuple(np.random.default_rng(0).normal(size=(2, 6, 5)).astype(np.float32))
LOSSES = [
    Case(losses.batch_nuclear_norm, "source"),
    Case(losses.batch_spectral_penalty, "source target"),
    Case(losses.certainty, "source"),
    Case(losses.class_imbalance, "source"),
    Case(losses.classifier_discrepancy, "source source_2"),
    Case(losses.correction_discrepancy, "source source_2 labels subsets"),
    Case(losses.correlation_alignment, "source target"),
    Case(losses.discriminative_clustering, "source labels"),
    Case(
        losses.domain_cross_entropy,
        "source_score target_score",
        source_weights="source_weight",
        target_weights="target_weight",
    ),
    Case(losses.entropy, "source", weights="source_weight"),
    Case(losses.joint_maximum_mean_discrepancy, "source source_2 target target_2"),
    Case(losses.js_divergence, "source source_2"),
    Case(losses.margin_disparity_discrepancy, "source source_2 target target_2"),
    Case(losses.maximum_mean_discrepancy, "source target"),
    Case(losses.maximum_mean_discrepancy, "source target", estimator="linear"),
    Case(losses.mean_discrepancy, "source target"),
    Case(losses.minimum_class_confusion, "source"),
    Case(losses.multilinear_map, "source source_2"),
    Case(losses.mutual_information, "source"),
    Case(losses.prediction_distribution_discrepancy, "source labels target"),
    Case(losses.prototype_alignment, "source source_2"),
    Case(losses.symmetric_classification, "source labels target"),
    Case(losses.symmetric_confusion, "source labels target"),
    Case(losses.weight_overlap, "source source_2"),
]
WITH_A_PRIOR = (
    losses.batch_nuclear_norm,
    losses.class_imbalance,
    losses.minimum_class_confusion,
    losses.mutual_information,
)
VARIANTS = [
    *(Case(loss, "source", prior=np.arange(1.0, 7.0)) for loss in WITH_A_PRIOR),
    Case(losses.correction_discrepancy, "source source_2 labels subsets", scales=[1], bandwidth=20.0),
    Case(losses.discriminative_clustering, "source labels", margin=10.0),
    Case(losses.domain_cross_entropy, "source target"),
    Case(losses.entropy, "source"),
    Case(
        losses.joint_maximum_mean_discrepancy,
        "source source_2 target target_2",
        scales=[1, 3],
        probability_width=0.5,
        estimator="linear",
    ),
    Case(losses.margin_disparity_discrepancy, "source source_2 target target_2", offset=0),
    Case(losses.maximum_mean_discrepancy, "source target", scales=[1], bandwidth=20.0),
    Case(losses.multilinear_map, "source source_2", projections=PROJECTIONS),
    Case(losses.prototype_alignment, "source source_2", reduction="mean"),
]
PROTOTYPES = Case(aligned_prototypes, "source source_2 labels")
OBJECTIVES = [Case(scda, "source labels target"), Case(pfan, "source_2 source labels target")]
OBJECTIVE_NAMES = {"scda_loss", "pfan_loss", "pfan_round", "pfan_state", "PfanState"}
PAIRWISE = [case for case in LOSSES if "key" in inspect.signature(case.loss).parameters and not case.options]
