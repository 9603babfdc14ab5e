"""Rounds, recipes and composition."""

import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import METHOD_NAMES, assert_same_bits, read_checkpoint, read_metrics
from uda_jax import InputError, create_train_state, make_train_step, train_and_evaluate
from uda_jax.methods import Classifier, Phase, Regulariser, Stage, Term, register
from uda_jax.methods.registry import METHODS, compose
from uda_jax.settings.defaults import resolve


class Rounds(Classifier):
    """Like PFAN: each round begins with pseudo-labels for the whole target, and each step updates some state."""

    @classmethod
    def stages(cls, settings, recipe):
        return (Stage((Phase(cls.loss, recipe.optimisers()),), rounds=3, begin_round=cls.label_the_target),)

    def label_the_target(self, outputs):
        self.labels.value = outputs.target.logits.argmax(-1)
        self.begun.value = self.begun.value * 10 + outputs.round + 1

    def setup(self):
        super().setup()
        self.labels = self.variable("state", "labels", jnp.zeros, self.sizes.num_targets, jnp.int32)
        self.visits = self.variable("state", "visits", jnp.zeros, self.sizes.num_targets, jnp.int32)
        self.begun = self.variable("state", "begun", jnp.zeros, (), jnp.int32)

    def loss(self, record):
        if not self.is_initializing():
            self.visits.value = self.visits.value.at[record.target_index].add(1)
        chosen = jax.nn.one_hot(self.labels.value[record.target_index], self.sizes.num_classes)
        return super().loss(record) | {"agreement": Term(-jnp.mean(chosen * nn.log_softmax(record.target.logits)))}


@pytest.fixture(autouse=True)
def _register_rounds():
    register("rounds")(Rounds)


@pytest.mark.parametrize("step", [4, 5], ids=["between rounds", "within a round"])
@pytest.mark.full
def test_each_round_begins_once_also_across_a_resume(make_config, tmp_path, step):
    config = make_config(method="rounds", train__checkpoint_every=step)
    train_and_evaluate(config, tmp_path / "run")
    unbroken = read_checkpoint(tmp_path / "run")
    assert unbroken["method_state/rounds/begun"] == 123
    assert unbroken["method_state/rounds/visits"].sum() == 6 * 8

    (tmp_path / "run" / "result.json").unlink()
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "6")
    train_and_evaluate(config, tmp_path / "run")
    assert_same_bits(read_checkpoint(tmp_path / "run"), unbroken)


@pytest.mark.parametrize(
    "method", ["rounds", *(pytest.param(name, marks=pytest.mark.full) for name in ("adda", "att"))]
)
def test_stages_and_rounds_are_valid_in_a_run_of_one_step(make_config, tmp_path, method):
    train_and_evaluate(make_config(method=method, train__steps=1), tmp_path / "run")
    assert [record["step"] for record in read_metrics(tmp_path / "run")] == [1]


def test_the_config_overrides_the_classifiers_recipe_which_overrides_the_default():
    assert resolve({"method": "scda"}, {})["train.learning_rate"] == 0.01
    assert resolve({"method": "scda+mdd"}, {})["train.learning_rate"] == 0.004
    assert resolve({"method": "mdd", "train.learning_rate": 0.5}, {})["train.learning_rate"] == 0.5


@pytest.mark.parametrize(
    ("method", "rate"), [("mcc", 0.005), ("mcc+scda", 0.005), ("mcc+dann", 0.01), ("mcc+dan", 0.01)]
)
def test_a_regularisers_recipe_is_used_only_if_no_other_method_has_one(method, rate):
    assert resolve({"method": method}, {})["train.learning_rate"] == rate


@pytest.mark.full
@pytest.mark.parametrize("classifier", [name for name in METHOD_NAMES if issubclass(METHODS[name], Classifier)])
def test_every_classifier_takes_all_regularisers_at_once(classifier):
    added = [
        name for name in METHODS if issubclass(METHODS[name], Regulariser) and (classifier, name) != ("adda", "scda")
    ]
    config = {"method": "+".join([classifier, *added]), "model.backbone": "small_cnn", "data.image_size": 8}
    images = np.zeros((4, 9, 9, 3), np.uint8)
    batch = {"source": images, "source_labels": np.arange(4), "target": images, "target_index": np.arange(4)}
    state = create_train_state(config, images, 4, num_targets=4)
    _, metrics = jax.eval_shape(make_train_step(state), state, batch, batch)
    assert {name.partition("/")[0] for name in metrics} == {"loss", classifier, *added}


def test_the_list_of_methods_that_other_tests_use_is_complete():
    """A method without settings has no section in the config, so it must be added to `METHOD_NAMES` by hand."""
    assert sorted([*METHOD_NAMES, "zero_shot", "rounds"]) == sorted(METHODS)


def test_the_order_of_names_does_not_matter():
    assert compose("scda + MDD+bnm", frozen_backbone=False) == ("mdd", "bnm", "scda")
    assert compose("scda", frozen_backbone=True) == ("source_only", "scda")


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ("cdan+mdd", "each bring their own classifier"),
        ("scda+scda", "twice"),
        ("adda+scda", "scda needs head, which adda does not provide"),
        ("mimtfl", "not implemented: we found neither"),
        ("dcan", "model.freeze_backbone=False"),
        ("sdca", "Did you mean 'scda'"),
    ],
)
def test_methods_that_cannot_compose_are_refused_with_the_reason(method, reason):
    with pytest.raises(InputError, match=reason):
        compose(method, frozen_backbone=True)
