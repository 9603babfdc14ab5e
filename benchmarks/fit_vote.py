"""Fits the weights of `auto`'s votes by gradient descent. fit_auto.py is the command."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from shift_cases import Case

from uda_jax.feature_space.arrays import one_hot
from uda_jax.feature_space.class_names import names_of
from uda_jax.feature_space.scaling import fit_scaler
from uda_jax.feature_space.vote import FROM_TARGET, VOTES, prepare, vote

_SIZES = (40, 128, 300, 400, 768, 1536)  # Each shape is compiled, so a case's target is cut to one of these sizes.
_EPOCHS, _BATCH, _RATE, _DECAY = 7, 8, 0.06, 0.001
_OF_A_COPY = 0.25  # Its weight, where that of a whole task is 1.
START = {
    "votes": [{"plain": 0.5, "centred": 1.0, "frequencies": 0.5}.get(name, 0.0) for name in VOTES],
    "if_distinct": [0.0] * len(VOTES),
    "at_the_end": [0.0] * len(FROM_TARGET),
    "gate": [1.0, 0.2, -2.0],
    "centring": [0.0, 0.0],
}


class DenseGraph(NamedTuple):
    """The links within the target as a matrix, through which a gradient is quicker."""

    matrix: jax.Array

    def votes(self, source: jax.Array, target: jax.Array) -> jax.Array:
        return self.matrix @ target


def fit_vote(cases: Sequence[Case], left_out: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns each group of numbers with a row for each of `left_out`, which was fitted without that dataset."""
    cases = [case for case in cases if len(case.labels) >= _SIZES[0]]
    examples, random = list(map(_example, cases)), np.random.default_rng(0)
    numbers = first = {name: jnp.tile(jnp.array(values), (len(left_out), 1)) for name, values in START.items()}
    order = np.concatenate([random.permutation(len(cases)) for _ in range(_EPOCHS)])
    optimiser = optax.adam(optax.cosine_decay_schedule(_RATE, len(order) // _BATCH), b2=0.99)
    state, gradient = optimiser.init(numbers), jax.jit(jax.vmap(jax.grad(_loss), (0, None, None)))

    @jax.jit
    def update(numbers: Any, state: Any, gradients: Any, weights: jax.Array) -> tuple[Any, Any]:
        mean = jax.tree.map(lambda *each: jnp.mean(weights[..., None] * jnp.stack(each), axis=0), *gradients)
        decayed = jax.tree.map(lambda slope, now, then: slope + _DECAY * (now - then), mean, numbers, first)
        changes, state = optimiser.update(decayed, state)
        return optax.apply_updates(numbers, changes), state

    weights = np.array([[name not in case.datasets for name in left_out] for case in cases], np.float32)
    weights *= np.array([2 if case.kind == "whole" else 2 * _OF_A_COPY for case in cases])[:, None]
    for batch in order[: len(order) // _BATCH * _BATCH].reshape(-1, _BATCH):
        numbers, state = update(numbers, state, [gradient(numbers, *examples[case]) for case in batch], weights[batch])
    return jax.tree.map(np.asarray, numbers)


def _example(case: Case) -> Any:
    size = max(size for size in _SIZES if size <= min(len(case.labels), _SIZES[-1] if case.kind == "whole" else 128))
    known, target = one_hot(case.source_labels, case.num_classes), case.target[:size]
    scaler, names = fit_scaler(case.source, target), None
    if case.texts is not None:
        names = names_of(case.source, known, target, case.texts)
    prepared = prepare(scaler(case.source), known, scaler(target), names)
    graph: Any = DenseGraph(
        prepared.graph.votes(np.zeros((len(known), size), np.float32), np.eye(size, dtype=np.float32))
    )
    return jax.device_put((prepared._replace(graph=graph, no_labels=known[:0]), case.labels[:size]))


def _loss(numbers: Any, prepared: Any, labels: jax.Array) -> jax.Array:
    """`1 − p^0.7` for the true class, the generalised cross-entropy. A hopeless task cannot dominate it."""
    return jnp.mean(
        1 - jnp.exp(-0.7 * optax.softmax_cross_entropy_with_integer_labels(vote(prepared, numbers).logits, labels))
    )
