"""Named views, a teacher, stages and training without a source, through public names."""

import ast
import dataclasses
import importlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import uda_jax
from tests.support import REPOSITORY, read_checkpoint
from uda_jax import InputError, losses
from uda_jax.methods import Classifier, Phase, Regulariser, Stage, Term, View, register

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 8, 3), np.uint8)
BATCH = {"source": IMAGES[0], "source_labels": np.arange(6) % 3, "target": IMAGES[1]}
CONFIG = {"model.backbone": "small_cnn", "data.image_size": 8, "data.crop": "none", "data.flip": False}


def test_a_view_gets_its_domains_pixels_from_0_to_1_and_its_own_outputs():
    @register("mine")
    class Mine(Regulariser):
        @classmethod
        def views(cls, settings):
            return {"same": View(lambda key, image: image, "source"), "inverted": View(lambda key, image: 1 - image)}

        def __call__(self, record):
            pairs = {"same": record.views["same"], "inverted": record.views["inverted"], "target": record.target}
            terms = {name: jnp.abs(outputs.logits - record.source.logits).max() for name, outputs in pairs.items()}
            again = (
                record.predict(record.variables(), "inverted").logits,
                record.predict(record.variables(), "source").logits,
            )
            return {
                name: Term(value, 0.0)
                for name, value in (terms | {"again": jnp.abs(again[0] - again[1]).max()}).items()
            }

    state = uda_jax.create_train_state(CONFIG | {"method": "mine"}, IMAGES[0], 3)
    _, metrics = jax.jit(uda_jax.make_train_step(state))(state, BATCH | {"target": 255 - IMAGES[0]})
    assert (
        max(metrics["mine/same"], metrics["mine/inverted"], metrics["mine/again"]) < 1e-4 < 0.1 < metrics["mine/target"]
    )


def test_fixmatchs_teacher_is_a_moving_average_whose_labels_train_the_strong_view():
    config = CONFIG | {"method": "dann+fixmatch", "fixmatch.decay": 0.15, "fixmatch.threshold": 0.0}
    state = uda_jax.create_train_state(config | {"train.learning_rate": 0.02}, IMAGES[0], 3)
    train_step, expected = jax.jit(uda_jax.make_train_step(state)), 0
    for decay in (0, 0.1, 0.15, 0.15):
        expected = decay * expected + (1 - decay) * state.params["dann"]["classifier"]["kernel"]
        state, metrics = train_step(state, BATCH)
        assert metrics["fixmatch/confident_share"] == 1
        assert metrics["fixmatch/consistency"] > 0
    teacher = state.method_state["fixmatch"]["teacher"]["params"]
    np.testing.assert_allclose(teacher["dann"]["classifier"]["kernel"], expected, atol=1e-6)
    assert set(teacher["dann"]) == {"bottleneck", "classifier"}


def test_fixmatch_imports_public_names_alone():
    tree = ast.parse((REPOSITORY / "uda_jax" / "methods" / "fixmatch.py").read_text())
    ours = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module.startswith("uda_jax")]
    assert ours
    assert all(
        {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__) for node in ours
    )


class SourceFree(Classifier):
    """Keeps the head, and makes the target's predictions certain and diverse."""

    @classmethod
    def stages(cls, settings, recipe):
        below_the_head = recipe.optimisers(lambda path: "/classifier/" not in path)
        return (Stage((Phase(cls.loss, below_the_head, uses_source=False),), rounds=2, begin_round=cls.count),)

    def setup(self):
        super().setup()
        self.seen = self.variable("state", "seen", jnp.zeros, (), int)

    def count(self, outputs):
        self.seen.value += len(outputs.target.logits)

    def loss(self, record):
        return {"information": Term(losses.mutual_information(record.target.logits), -1.0)}


@pytest.mark.parametrize(
    "changes",
    [
        {"model__freeze_backbone": True},
        pytest.param({"data__stream": True, "train__report": True}, marks=pytest.mark.full),
    ],
    ids=["frozen", "streamed"],
)
def test_a_method_may_do_without_source_data(make_config, tmp_path, changes):
    register("source_free")(SourceFree)
    free = make_config(method="source_free+fixmatch", data__source="", **changes)
    with pytest.raises(InputError, match=r"uses no source data.*train\.start_from"):
        uda_jax.train_and_evaluate(free, tmp_path / "free")
    uda_jax.train_and_evaluate(make_config(method="source_only", **changes), tmp_path / "first")
    free.train.start_from = str(tmp_path / "first")
    result = uda_jax.train_and_evaluate(free, tmp_path / "free")

    assert result["classes"] == json.loads((tmp_path / "first" / "result.json").read_text())["classes"]
    before, after = read_checkpoint(tmp_path / "first"), read_checkpoint(tmp_path / "free")
    for layer, is_kept in {"classifier": True, "bottleneck/dense": False}.items():
        assert (
            before[f"params/source_only/{layer}/kernel"] == after[f"params/source_free/{layer}/kernel"]
        ).all() == is_kept
    assert after["method_state/source_free/seen"] == 2 * 39
    assert (tmp_path / "free" / "report.html").exists() == changes.get("train__report", False)


@pytest.mark.parametrize(
    "second_selects", [lambda path: "/classifier/" in path, lambda path: True], ids=["same", "other"]
)
def test_each_stage_has_its_own_rate_and_changes_only_what_it_selects(second_selects):
    @register("two_stages")
    class TwoStages(Classifier):
        @classmethod
        def stages(cls, settings, recipe):
            first = recipe.optimisers(lambda path: "/classifier/" in path)
            second = dataclasses.replace(recipe, learning_rate=0.0).optimisers(second_selects)
            return Stage((Phase(cls.loss, first),)), Stage((Phase(cls.loss, second),))

    config, features = {"method": "two_stages", "train.nesterov": False, "train.weight_decay": 0.0}, np.ones((2, 4))
    if second_selects("anything"):
        with pytest.raises(InputError, match="different optimisers that are both named"):
            uda_jax.create_train_state(config, features, 3)
        return
    state = uda_jax.create_train_state(config, features, 3)
    stepped = state.apply_gradients(grads=jax.tree.map(jnp.ones_like, state.params))
    change = jax.tree.map(lambda after, before: float((after - before).mean()), stepped.params, state.params)[
        "two_stages"
    ]
    assert change["classifier"] == pytest.approx({"kernel": -0.01, "bias": -0.01}, abs=1e-6)
    assert set(jax.tree.leaves(change["bottleneck"])) == {0}
