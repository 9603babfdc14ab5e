"""`data.class_prior`, from its text to the losses."""

import jax
import numpy as np
import pytest

from tests.losses.cases import WITH_A_PRIOR, batch
from tests.support import CLASSES, read_metrics
from uda_jax import InputError, losses, train_and_evaluate
from uda_jax.data.prior import class_prior

NAMES, SOURCE = ["Cat", "dog", "sea lion, young"], ["Cat", "dog", "dog", "sea lion, young"]


@pytest.mark.parametrize(
    ("text", "shares"),
    [
        (" ", []),
        ("Even", [1 / 3] * 3),
        ("source", [0.25, 0.5, 0.25]),
        ("Cat=3,dog=1,Sea_Lion, young=0", [0.75, 0.25, 0]),
        ("cat: 75%; DOG: 25%; *: 0%;", [0.75, 0.25, 0]),
        ("*=.5 dog = 1.", [0.25, 0.5, 0.25]),
    ],
)
def test_it_is_read_as_people_type_it(text, shares):
    assert list(class_prior(text, NAMES, SOURCE)) == pytest.approx(shares)


def test_a_class_with_no_source_image_gets_no_share_from_the_source():
    """DomainNet's painting has such a class."""
    assert class_prior("source", NAMES, ["Cat", "dog"]) == (0.5, 0.5, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat=1", "lacks dog"),
        ("dgo=1,*=1", "Did you mean 'dog'"),
        ("cat=1,CAT=2,*=1", "Cat twice"),
        ("*=0", "add up to 0"),
        ("*=1,dog=-1", "Cannot read 'dog=-1'"),
        ("*=1,dog=0,5", "Cannot read '5'"),
        ("0.2,0.3,0.5", "Cannot read"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(InputError, match=message):
        class_prior(text, NAMES, SOURCE)


@pytest.mark.parametrize("loss", WITH_A_PRIOR)
def test_an_even_prior_changes_nothing_and_absent_classes_stay_finite(loss):
    logits, compiled = batch()["source"], jax.jit(jax.value_and_grad(lambda rows, prior: loss(rows, prior=prior)))
    assert compiled(logits, np.full(6, 7.0))[0] == pytest.approx(float(jax.jit(loss)(logits)), abs=1e-5)
    assert all(np.isfinite(each).all() for each in compiled(1e3 * logits, np.eye(6)[2]))
    with pytest.raises(ValueError, match="prior must have shape"):
        loss(logits, prior=[1, 2])


@pytest.mark.parametrize(
    ("loss", "sign"), [(losses.mutual_information, 1), (losses.batch_nuclear_norm, 1), (losses.class_imbalance, -1)]
)
def test_the_best_predictions_have_the_priors_shares(loss, sign):
    in_first_class = np.arange(11)[:, None] > np.arange(10)
    values = jax.jit(jax.vmap(lambda logits: loss(logits, prior=[8, 2])))(50 * np.eye(2)[1 - in_first_class])
    assert np.argmax(sign * values) == 8


@pytest.mark.parametrize(
    "method", ["scda", *(pytest.param(method, marks=pytest.mark.full) for method in ("bnm", "mcc", "mcd"))]
)
def test_it_reaches_the_methods_terms(make_config, tmp_path, method):
    for name, prior in (("none", ""), ("skewed", f"{CLASSES[0]}=50,*=1")):
        config = make_config(method=method, model__freeze_backbone=True, data__class_prior=prior)
        train_and_evaluate(config, tmp_path / name)
    assert abs(read_metrics(tmp_path / "none")[0]["loss"] - read_metrics(tmp_path / "skewed")[0]["loss"]) > 1e-4
