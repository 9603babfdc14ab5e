"""Labels for a whole target domain, from the votes of prototypes, a linear classifier and neighbours.

No image votes for itself, so a wrong label does not confirm itself in the next pass.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from uda_jax.losses.rows import directions
from uda_jax.methods.neighbours import Graph

_WIDTH = 256  # Of the space in which the votes are taken.
_PASSES = 15
_PROTOTYPE_VOTE, _LINEAR_VOTE, _NEIGHBOUR_VOTE = 10.0, 4.0, 8.0  # Their weights in a logit.
_SOURCE_IMAGES = 5.0  # How many target images a source prototype counts for.
_TARGET_SCATTER = 2 / 3  # The target's share of the scatter within classes.
_SHRINKAGE, _RIDGE, _INTERCEPT = 0.5, 1.0, 0.3
_TINY = 1e-9

Vote = Callable[[jax.Array], jax.Array]  # From the target's probabilities, all 0 at first, to a score for each class.


def common_space(source: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rows of length 1, seen from midway between the domains, along their main axes."""
    source, target = directions(source), directions(target)
    middle = (source.mean(axis=0, keepdims=True) + target.mean(axis=0, keepdims=True)) / 2
    source, target = directions(source - middle), directions(target - middle)
    if source.shape[1] <= _WIDTH:
        return source, target

    def refined(_: int, axes: jax.Array) -> jax.Array:  # Subspace iteration, which needs no width × width matrix.
        return jnp.linalg.qr(sum(rows.T @ (rows @ axes) / len(rows) for rows in (source, target)))[0]

    axes = jax.lax.fori_loop(0, 8, refined, jax.random.normal(jax.random.key(0), (source.shape[1], _WIDTH)))
    return directions(source @ axes), directions(target @ axes)


def probabilities(
    source: jax.Array, known: jax.Array, target: jax.Array, graph: Graph, prior: jax.Array, balance: float
) -> jax.Array:
    """`[targets, classes]`. The rows are in the `common_space`, and `known` has the source's labels, one-hot."""
    by_prototypes, by_regression = _prototype_vote(source, known, target), _linear_vote(source, known, target)

    def vote(_: int, guess: jax.Array) -> jax.Array:
        logits = _PROTOTYPE_VOTE * by_prototypes(guess) + _LINEAR_VOTE * by_regression(guess)
        logits = _leaning(logits, prior, balance)
        return jax.nn.softmax(logits + _NEIGHBOUR_VOTE * graph.votes(known, jax.nn.softmax(logits)))

    return jax.lax.fori_loop(0, _PASSES, vote, jnp.zeros((len(target), known.shape[1])))


def _prototype_vote(source: jax.Array, known: jax.Array, target: jax.Array) -> Vote:
    """The cosine to each class's prototype, once the shift is taken out and the scatter within classes is whitened."""
    members = known / known.sum(axis=0, keepdims=True).clip(min=1)
    centres, of_source, width = members.T @ source, _scatter(source, known), source.shape[1]
    middle = centres.mean(axis=0, keepdims=True)

    def vote(guess: jax.Array) -> jax.Array:
        # Against each image's own class, so that other class frequencies do not pass for a shift.
        shift = (guess.sum(axis=1) @ target - guess.sum(axis=0) @ centres)[None] / len(target)
        scatter = of_source + _TARGET_SCATTER * guess.sum() / len(target) * (_scatter(target, guess) - of_source)
        root = jnp.linalg.cholesky(scatter + (_SHRINKAGE * jnp.trace(scatter) / width).clip(min=1e-4) * jnp.eye(width))
        whitening = solve_triangular(root, jnp.eye(width), lower=True).T
        sources, targets = (directions((rows - middle) @ whitening) for rows in (source, target - shift))
        sums = _SOURCE_IMAGES * members.T @ sources + guess.T @ targets
        products, squares = targets @ sums.T, jnp.sum(sums**2, axis=1)[None]
        # With the image itself taken out of each sum.
        return (products - guess) * jax.lax.rsqrt(jnp.maximum(squares - 2 * guess * products + guess**2, 1))

    return vote


def _linear_vote(source: jax.Array, known: jax.Array, target: jax.Array) -> Vote:
    """Ridge regression on the source and all the other target images, in its closed leave-one-out form."""
    source, target = (jnp.pad(rows, ((0, 0), (0, 1)), constant_values=_INTERCEPT) for rows in (source, target))
    gram, sums = source.T @ source + _RIDGE * jnp.eye(source.shape[1]), source.T @ known
    from_source = target @ jnp.linalg.solve(gram, sums)
    solved = target @ jnp.linalg.inv(gram + target.T @ target)
    leverage = jnp.sum(solved * target, axis=1, keepdims=True)

    def vote(guess: jax.Array) -> jax.Array:
        from_both = (solved @ (sums + target.T @ guess) - leverage * guess) / (1 - leverage)
        return jnp.where(jnp.any(guess > 0), from_both, from_source)

    return vote


def _leaning(logits: jax.Array, prior: jax.Array, balance: float) -> jax.Array:
    """Weighs by the prior, and then moves the classes' shares part of the way towards it. At 1, that is Sinkhorn's."""
    log_prior = jnp.log(prior + _TINY)[None]

    def corrected(_: int, bias: jax.Array) -> jax.Array:
        shares = jax.nn.softmax(logits + log_prior + bias).mean(axis=0, keepdims=True)
        return balance * (bias + log_prior - jnp.log(shares + _TINY))

    return logits + log_prior + jax.lax.fori_loop(0, 4, corrected, jnp.zeros_like(log_prior))


def _scatter(rows: jax.Array, membership: jax.Array) -> jax.Array:
    sums = membership.T @ rows
    return (rows.T @ rows - sums.T @ (sums / (membership.sum(axis=0)[:, None] + 1e-6))) / len(rows)
