"""SCDA and PFAN as one call each, against the papers' objectives put together by hand."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

from tests.losses.cases import assert_close, batch
from uda_jax import losses, prototypes, reverse_gradient

ARRAYS = batch()
LABELS = ARRAYS["labels"]
INPUTS = {"source": ARRAYS["source"], "target": ARRAYS["target"], "kernel": ARRAYS["source_2"][:6, :3] / 3}


def cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def assert_same_loss(ours, by_hand, progresses):
    compiled = [
        jax.jit(jax.value_and_grad(lambda inputs, at, loss=loss: loss(at, **inputs))) for loss in (ours, by_hand)
    ]
    for progress in progresses:
        assert_close(
            *(gradients | {"value": value} for value, gradients in (each(INPUTS, progress) for each in compiled))
        )


def test_scda_is_equation_4_with_the_authors_ramps():
    def by_hand(progress, source, target, kernel):
        first, second = reverse_gradient((source, target), jnp.tanh(10 * progress))
        pdd = sum(losses.prediction_distribution_discrepancy(first @ kernel, LABELS, second @ kernel))
        return cross_entropy(source @ kernel) - progress * pdd - 0.1 * losses.mutual_information(target @ kernel)

    def ours(progress, source, target, kernel):
        return losses.scda_loss(lambda rows: rows @ kernel, source, LABELS, target, progress)[0]

    assert_same_loss(ours, by_hand, [0.0, 0.05, 1.0])


def test_scdas_head_may_change_the_leading_shape_and_a_weight_of_zero_drops_its_term():
    def terms(maps):
        head = functools.partial(jnp.repeat, repeats=2, axis=1)
        return losses.scda_loss(head, maps, jnp.zeros((2, 8), int), maps, 0.5, mi_weight=0)[1]

    assert set(jax.eval_shape(terms, jnp.zeros((2, 4, 3)))) == {"cross_entropy", "pdd_intra", "pdd_inter"}


@pytest.mark.full
def test_pfan_is_equation_12_and_only_the_cross_entropy_during_pretraining():
    whole_source, whole_target = ARRAYS["source"] + 1, ARRAYS["source"] + ARRAYS["target"] / 2
    select = functools.partial(prototypes.select, threshold=prototypes.threshold(2), floor=0.8 * 2 / 20)

    def by_hand(progress, source, target, kernel):
        of_source = prototypes.initialise(whole_source, LABELS, 3)
        labels, _, selected = select(whole_target, of_source)
        of_target = prototypes.initialise(whole_target, labels, 3, mask=selected)
        labels, _, selected = select(target, of_source)
        of_source = prototypes.update(of_source, source, LABELS, decay=0.7)
        of_target = prototypes.update(of_target, target, labels, mask=selected, decay=0.7)
        both = of_source.present & of_target.present
        alignment = losses.prototype_alignment(of_source.centres, of_target.centres, mask=both, reduction="mean")
        domain = losses.domain_cross_entropy(*(rows @ kernel[:, 0] for rows in reverse_gradient((source, target))))
        ramp = 2 * jax.nn.sigmoid(10 * jnp.maximum(progress - 0.15, 0) / 0.85) - 1
        return cross_entropy(source @ kernel / 1.8) + ramp * (2 * domain + 100 * alignment)

    def ours(progress, source, target, kernel):
        state = losses.pfan_state(3, 6)
        for _ in range(2):
            state, _, _ = losses.pfan_round(state, whole_source, LABELS, whole_target)
        return losses.pfan_loss(
            state, lambda rows: rows @ kernel[:, 0], source @ kernel, source, LABELS, target, progress
        )[0]

    assert_same_loss(ours, by_hand, [0.1, 0.2, 1.0])


def test_pfans_state_keeps_its_shapes_and_types_so_that_a_step_compiles_once():
    start, source, target = losses.pfan_state(6, 6), ARRAYS["source"].astype(jnp.bfloat16), ARRAYS["target"]

    def later(state):
        state, _, _ = losses.pfan_round(state, source, LABELS, target)
        return losses.pfan_loss(state, jnp.sin, source, source, LABELS, target, 0.5)[1][0]

    assert jax.eval_shape(later, start) == jax.eval_shape(lambda state: state, start)
