import numpy as np
import pytest

from uda_jax.evaluation.health import ends_badly, vital_signs, warnings_of
from uda_jax.evaluation.validation import RowOutputs, Sample


def evaluation(shares, *, sureness=20, source_accuracy=1.0, images=3000):
    predicted = np.random.default_rng(0).choice(len(shares), images, p=np.divide(shares, np.sum(shares)))
    target = RowOutputs(None, sureness * np.eye(len(shares))[predicted])
    source_labels = np.where(np.arange(images) < source_accuracy * images, predicted, -1)
    return vital_signs(Sample(target, source_labels, target, None, None, None, 0))


def kinds(*evaluations, selected=-1, classes=30, images=3000, balancing=("scda",)):
    records = [{"step": step, **figures} for step, figures in enumerate(evaluations, 1)]
    return {warning["kind"] for warning in warnings_of(records, records[selected]["step"], classes, images, balancing)}


EVEN = evaluation([1] * 30)


@pytest.mark.parametrize(("classes", "images"), [(2, 20), (3, 30), (31, 498), (345, 100), (345, 3000)])
def test_an_even_confident_target_of_any_size_gets_no_warning(classes, images):
    assert not kinds(evaluation([1] * classes, images=images), classes=classes, images=images)


def test_a_collapse_is_named_even_if_an_earlier_checkpoint_is_kept():
    collapsed = evaluation([100] * 3 + [1] * 27)
    assert kinds(EVEN, collapsed) == kinds(EVEN, collapsed, selected=0) == {"collapse"}
    assert kinds(evaluation([1, 0]), classes=2) == {"collapse"}
    assert not kinds(collapsed, EVEN)


def test_predictions_that_narrow_are_a_collapse_and_those_that_were_always_narrow_an_imbalance():
    half = evaluation([1] * 15 + [0] * 15)
    assert kinds(EVEN, half, balancing=()) == {"collapse"}
    assert kinds(half, half, balancing=()) == {"imbalance"}


def test_a_fall_in_source_accuracy_is_named_and_a_rise_is_not():
    assert kinds(EVEN, evaluation([1] * 30, source_accuracy=0.8)) == {"source_accuracy"}
    assert not kinds(evaluation([1] * 30, source_accuracy=0.5), EVEN, evaluation([1] * 30, source_accuracy=0.95))


@pytest.mark.filterwarnings("error")
def test_without_source_data_there_is_no_source_accuracy_and_a_collapse_is_still_named():
    def without_source(predicted):
        logits = 20 * np.eye(30)[predicted]
        return vital_signs(
            Sample(RowOutputs(None, logits[:0]), predicted[:0], RowOutputs(None, logits), *[None] * 3, 0)
        )

    even, collapsed = without_source(np.arange(300) % 30), without_source(np.arange(300) % 2)
    assert set(even) == set(EVEN) - {"source_accuracy"}
    assert (kinds(even, even), kinds(even, collapsed)) == (set(), {"collapse"})
    assert [ends_badly([{"step": 1, **last}], 30, 300) for last in (even, collapsed)] == [False, True]


def test_almost_nothing_confident_or_selected_is_named():
    assert kinds(evaluation([1] * 30, sureness=1)) == {"unconfident"}
    assert kinds(EVEN | {"pfan/selected_share": 0.01}) == {"unselected"}
    assert not kinds(EVEN | {"pfan/selected_share": 0.3})


@pytest.mark.parametrize("shares", [[10] * 15 + [1] * 15, [1] * 20 + [0] * 10])
def test_an_uneven_target_is_named_only_to_methods_that_assume_an_even_one(shares):
    assert kinds(evaluation(shares)) == {"imbalance"}
    assert not kinds(evaluation(shares), balancing=())
