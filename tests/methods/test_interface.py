"""Sketches with the structure of other methods, which run on the trainer with no change to it."""

import dataclasses
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import assert_same_bits, read_checkpoint, read_metrics
from uda_jax import InputError, train_and_evaluate
from uda_jax.methods._interface import STATE, Phase, Regulariser, Stage, Term
from uda_jax.methods._recipe import Recipe, in_backbone
from uda_jax.methods._registry import METHODS, compose
from uda_jax.methods._source_only import SourceOnly
from uda_jax.training._config import resolve


class TwoPlayers(SourceOnly):
    """Like MCD and ADDA: after a stage on the source, phases take turns to update their own layers."""

    recipe = Recipe(learning_rate=0.02)

    @classmethod
    def stages(cls, settings, recipe):
        features = recipe.sgd("features", in_backbone)
        critic = recipe.sgd("critic", lambda path: path.startswith("two_players/critic/"))
        turns = Phase(cls.critic_loss, (critic,), regularised=False), Phase(cls.features_loss, (features,))
        return Stage((Phase(cls.loss, recipe.optimisers(), uses_target=False),), share=1), Stage(turns, share=2)

    def setup(self):
        super().setup()
        self.critic = nn.Sequential([nn.Dropout(0.5, deterministic=False), nn.Dense(1)])

    def critic_loss(self, record):
        return {"critic": Term(nn.softplus(self.critic(record.target.features)).mean())}

    def features_loss(self, record):
        return {"confusion": Term(nn.softplus(-self.critic(record.target.features)).mean())}


class Rounds(SourceOnly):
    """Like PFAN: each round begins with pseudo-labels for the whole target, and each step updates some state."""

    @classmethod
    def stages(cls, settings, recipe):
        return (Stage((Phase(cls.loss, recipe.optimisers()),), rounds=3, begin_round=cls.label_the_target),)

    def label_the_target(self, survey):
        self.labels.value = survey.target.logits.argmax(-1)
        self.begun.value = self.begun.value * 10 + survey.round + 1

    def setup(self):
        super().setup()
        self.labels = self.variable(STATE, "labels", jnp.zeros, self.sizes.num_targets, jnp.int32)
        self.visits = self.variable(STATE, "visits", jnp.zeros, self.sizes.num_targets, jnp.int32)
        self.begun = self.variable(STATE, "begun", jnp.zeros, (), jnp.int32)

    def loss(self, record):
        if not self.is_initializing():
            self.visits.value = self.visits.value.at[record.target_index].add(1)
        chosen = jax.nn.one_hot(self.labels.value[record.target_index], self.sizes.num_classes)
        return super().loss(record) | {"agreement": Term(-jnp.mean(chosen * nn.log_softmax(record.target.logits)))}


@dataclasses.dataclass(frozen=True)
class AttentionSettings:
    weight: float = 0.5


class Attention(Regulariser):
    """Like TADA: a layer of its own, on the feature maps."""

    Settings = AttentionSettings
    needs = frozenset({"maps"})

    @nn.compact
    def __call__(self, record):
        return {"energy": Term(jnp.mean(nn.Dense(1)(record.target.maps) ** 2), self.settings.weight)}


class Headless(SourceOnly):
    provides = frozenset({"features", "logits"})


@pytest.fixture(autouse=True)
def _sketches(monkeypatch):
    sketches = {"two_players": TwoPlayers, "rounds": Rounds, "attention": Attention, "headless": Headless}
    for name, method in sketches.items():
        monkeypatch.setitem(METHODS, name, method)


def test_a_phase_updates_its_own_parameters_and_no_others(make_config, tmp_path):
    train_and_evaluate(make_config(method="two_players+scda", train__checkpoint_every=4), tmp_path / "run")
    before, after = read_checkpoint(tmp_path / "run", 4), read_checkpoint(tmp_path / "run", 6)
    moved = {path for path in before if path.startswith("params/") and np.any(before[path] != after[path])}
    assert moved == {path for path in before if path.startswith(("params/backbone/", "params/two_players/critic/"))}
    terms = [{name for name in record if name.startswith("two_players/")} for record in read_metrics(tmp_path / "run")]
    assert terms == [{"two_players/cross_entropy"}] * 2 + [{"two_players/critic", "two_players/confusion"}] * 4


@pytest.mark.parametrize("step", [4, 5], ids=["between rounds", "within a round"])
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


@pytest.mark.parametrize("method", ["two_players", "rounds"])
def test_stages_and_rounds_are_valid_in_a_run_of_one_step(make_config, tmp_path, method):
    train_and_evaluate(make_config(method=method, train__steps=1), tmp_path / "run")
    assert [record["step"] for record in read_metrics(tmp_path / "run")] == [1]


@pytest.mark.parametrize("method", ["two_players+attention", pytest.param("rounds", marks=pytest.mark.full)])
def test_dropout_maps_and_state_do_not_depend_on_the_devices(make_config, tmp_path, use_eight_devices, method):
    train_and_evaluate(make_config(method=method), tmp_path / "one")
    use_eight_devices()
    train_and_evaluate(make_config(method=method, parallel="pmap"), tmp_path / "eight")
    for one, eight in zip(read_metrics(tmp_path / "one"), read_metrics(tmp_path / "eight"), strict=True):
        assert eight == pytest.approx(one, rel=1e-4, abs=1e-5)


def test_a_set_value_beats_the_hosts_recipe_which_beats_the_default():
    assert resolve({"method": "scda"}, {})["train.learning_rate"] == 0.01
    assert resolve({"method": "scda+two_players"}, {})["train.learning_rate"] == 0.02
    assert resolve({"method": "two_players", "train.learning_rate": 0.5}, {})["train.learning_rate"] == 0.5


def test_the_order_of_names_does_not_matter():
    assert compose("scda + Rounds+attention", frozen_backbone=False) == ("rounds", "attention", "scda")
    assert compose("scda", frozen_backbone=True) == ("source_only", "scda")


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ("rounds+two_players", "each bring their own classifier"),
        ("scda+scda", "twice"),
        ("headless+scda", "scda needs head, which headless does not provide"),
        ("attention", "model.freeze_backbone=False"),
        ("sdca", "Did you mean 'scda'"),
    ],
)
def test_methods_that_cannot_compose_are_refused_with_the_reason(method, reason):
    with pytest.raises(InputError, match=reason):
        compose(method, frozen_backbone=True)
