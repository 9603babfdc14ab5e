"""The backbone, the classifier and the regularisers as one Flax module, and its forward pass in training."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.typing import VariableDict

from uda_jax.methods.base import STATE, Batch, Classifier, Outputs, Record, Sizes
from uda_jax.methods.registry import METHODS
from uda_jax.models.layers import Backbone, Encoding, Variables, variables_under


class Network(nn.Module):
    backbone: Backbone | None  # None if the backbone is frozen. The inputs are then its features.
    methods: tuple[tuple[str, object], ...]  # The name and the settings of each method. The classifier comes first.
    sizes: Sizes
    gather: Callable[[Any], Any] = lambda rows: rows  # Collects the rows of all devices into the whole batch.

    def setup(self) -> None:
        for name, settings in self.methods:
            setattr(self, name, METHODS[name](settings, self.sizes))

    def __call__(self, inputs: jax.Array) -> Outputs:
        """Predicts for target images, with batch norm's running statistics."""
        is_target = jnp.ones(inputs.shape[0], bool)
        encoding = _encode(self, inputs, is_target, train=False)
        return classifier_of(self).predict(encoding._replace(is_target=is_target), train=False)


def classifier_of(network: Network) -> Classifier:
    """The classifier of a network that is bound to its variables."""
    return getattr(network, network.methods[0][0])


def forward_pass(network: Network, batch: Batch, progress: jax.Array, used: Mapping[str, str]) -> dict[str, Record]:
    """Runs the network in training mode, and returns a `Record` for each method.

    Args:
        network: Bound to its variables.
        batch: Already augmented.
        progress: The share of the run's steps that are done.
        used: The parts of the batch to run, each with its domain. A part is "source", "target" or a view.
    """
    inputs: dict[str, Any] = {"source": batch.source, "target": batch.target, **(batch.views or {})}
    outputs = dict(zip(used, _run(network, [inputs[name] for name in used], [*used.values()], train=True), strict=True))
    no_rows = jax.tree.map(lambda rows: rows[:0], next(iter(outputs.values())))

    def predict(method: str, variables: Variables, name: str = "target") -> Outputs:
        name = name if name in ("source", "target") else f"{method}/{name}"
        variables = {STATE: network.variables.get(STATE, {}), **variables}
        results: Any = network.apply(variables, [inputs[name]], [used.get(name, name)], train=False, method=_run)
        return results[0]

    def encode_source(variables: Variables) -> Encoding:
        if network.backbone is None:
            return network.gather(Encoding(inputs["source"], None))
        return network.gather(network.backbone.apply(variables, batch.source, train=False))

    def record_for(method: str) -> Record:
        return Record(
            source=outputs.get("source", no_rows),
            target=outputs.get("target", no_rows),
            source_labels=batch.source_labels,
            target_index=batch.target_index,
            head=classifier_of(network).head,
            target_head=classifier_of(network).target_head,
            progress=progress,
            backbone=backbone_variables(network.variables),
            encode_source=encode_source,
            views={name.partition("/")[2]: rows for name, rows in outputs.items() if name.startswith(f"{method}/")},
            variables=functools.partial(_variables_for_predicting, network, batch.target),
            predict=functools.partial(predict, method),
            temperature=classifier_of(network)._temperature,
        )

    return {method: record_for(method) for method, _ in network.methods}


def backbone_variables(variables: VariableDict) -> Variables:
    return variables_under("backbone", variables)


def _run(network: Network, parts: Sequence[jax.Array], domains: Sequence[str], *, train: bool) -> list[Outputs]:
    """Runs all parts of a batch in one pass, so that batch norm sees them all, and returns the outputs for each."""

    def is_target(rows: jax.Array) -> jax.Array:
        return jnp.tile(jnp.array([domain == "target" for domain in domains]), len(rows) // len(parts))

    # The parts are interleaved, because joining them end to end would move images between devices.
    inputs = jax.lax.collapse(jnp.stack(parts, axis=1), 0, 2)
    encoding = network.gather(_encode(network, inputs, is_target(inputs), train=train))
    outputs = classifier_of(network).predict(encoding._replace(is_target=is_target(encoding.pooled)), train=train)
    return [jax.tree.map(operator.itemgetter(slice(first, None, len(parts))), outputs) for first in range(len(parts))]


def _encode(network: Network, inputs: jax.Array, is_target: jax.Array, *, train: bool) -> Encoding:
    if network.backbone is None:
        return Encoding(inputs, None)
    return classifier_of(network).encode(network.backbone, inputs, is_target, train=train)


def _variables_for_predicting(network: Network, inputs: jax.Array) -> Variables:
    """Layers that only a loss uses are left out. They may not exist yet when the network is being initialised."""
    needed = traverse_util.flatten_dict(jax.eval_shape(network.init, jax.random.key(0), inputs))
    present = traverse_util.flatten_dict(dict(network.variables))
    return jax.lax.stop_gradient(traverse_util.unflatten_dict({key: present[key] for key in needed if key[0] != STATE}))
