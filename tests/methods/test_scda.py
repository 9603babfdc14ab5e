import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from uda_jax import create_train_state, losses, make_train_step
from uda_jax.methods import Phase, Stage

pytestmark = pytest.mark.usefixtures("full_precision")


class Setup:
    """SCDA on 16 rows of features a domain, half way through a run, with a loss that has no cross-entropy."""

    def __init__(self, **scda):
        given = {"model.freeze_backbone": True, "train.steps": 100, "train.weight_decay": 0.0, "scda.threshold": 0.0}
        given |= {f"scda.{name}": value for name, value in scda.items()}
        source, target = np.random.default_rng(0).normal(size=(2, 16, 5)).astype(np.float32)
        self.batch = types.SimpleNamespace(source=source, target=target, source_labels=jnp.arange(16) % 3)
        state = create_train_state(given | {"model.bottleneck": 8}, source, 3)
        state.params["source_only"]["classifier"]["kernel"] *= 10  # Predictions that differ, as trained ones do.
        phase = Phase(lambda classifier, record: {}, state.settings.recipe.optimisers())
        self.state = state.replace(step=jnp.int32(50), stages=(Stage((phase,)),))

    def step(self):
        return jax.jit(make_train_step(self.state))(self.state, vars(self.batch))

    def measure(self, function, **layers):
        """`function` of the logits, computed here without the method, after replacing some layers."""
        params = self.state.params["source_only"] | layers
        dense, norm, classifier = params["bottleneck"]["dense"], params["bottleneck"]["norm"], params["classifier"]
        hidden = jnp.concatenate([self.batch.source, self.batch.target]) @ dense["kernel"] + dense["bias"]
        features = jax.nn.relu(
            (hidden - hidden.mean(0)) / jnp.sqrt(hidden.var(0) + 1e-5) * norm["scale"] + norm["bias"]
        )
        return function(*jnp.split(features @ classifier["kernel"] + classifier["bias"], 2))

    def pdd(self, source, target):
        return losses.prediction_distribution_discrepancy(source, self.batch.source_labels, target, threshold=0.0)

    def change_from(self, layer, function):
        """How much one step changes `function`, if only `layer` takes that step."""
        stepped = self.step()[0].params["source_only"][layer]
        return self.measure(function, **{layer: stepped}) - self.measure(function)


@pytest.mark.parametrize(("index", "other"), [(0, "inter"), (1, "intra")], ids=["intra", "inter"])
def test_a_step_on_pdd_moves_the_classifier_to_raise_it_and_the_features_to_lower_it(index, other):
    setup = Setup(mi_weight=0.0, **{other: False})
    assert setup.change_from("classifier", lambda *logits: setup.pdd(*logits)[index]) > 1e-5
    assert setup.change_from("bottleneck", lambda *logits: setup.pdd(*logits)[index]) < -1e-5


@pytest.mark.parametrize("layer", ["classifier", "bottleneck"])
def test_a_step_on_mutual_information_moves_both_to_raise_it(layer):
    setup = Setup(pdd_weight=0.0, mi_weight=1.0)
    assert setup.change_from(layer, lambda source, target: losses.mutual_information(target)) > 1e-5


@pytest.mark.parametrize(
    ("ablation", "weights"),
    [
        ({}, (0.5, 0.5, 0.1)),
        ({"pdd_weight": 0.0}, (0, 0, 0.1)),
        ({"inter": False}, (0.5, 0, 0.1)),
        ({"intra": False}, (0, 0.5, 0.1)),
        ({"mi_weight": 0.0}, (0.5, 0.5, 0)),
    ],
)
def test_the_loss_is_equation_4_without_what_an_ablation_removes(ablation, weights):
    setup = Setup(**ablation)
    values = setup.measure(lambda source, target: (*setup.pdd(source, target), losses.mutual_information(target)))
    names = ("scda/pdd_intra", "scda/pdd_inter", "scda/mutual_information")
    expected = {name: value for name, value, weight in zip(names, values, weights, strict=True) if weight}
    expected["loss"] = -np.dot(weights, values)
    assert min(values) > 0.01
    assert jax.tree.map(float, setup.step()[1]) == pytest.approx(jax.tree.map(float, expected), abs=1e-5)


def test_the_reversals_ramp_scales_the_features_gradient_and_not_the_classifiers():
    def momentum(reversal_ramp):
        state, _ = Setup(mi_weight=0.0, reversal_ramp=reversal_ramp).step()
        trace = optax.tree.get(state.opt_state["new_layers"], "trace")["source_only"]
        return trace["bottleneck"]["dense"]["kernel"], trace["classifier"]["kernel"]

    (plain_features, plain_classifier), (features, classifier) = momentum(0.0), momentum(1.0)
    np.testing.assert_allclose(features, np.tanh(0.5) * plain_features, atol=1e-6)
    np.testing.assert_allclose(classifier, plain_classifier, atol=1e-6)
