"""Passes what a few labelled target images teach on to the images near them."""

import jax
import jax.numpy as jnp

from uda_jax.losses.rows import directions
from uda_jax.methods.neighbours import mutual_neighbours

_NEIGHBOURS, _FROM_NEIGHBOURS, _PASSES = 20, 0.8, 10
_SHARPNESS, _NOISE = 2.0, 0.2


def corrected(guess: jax.Array, features: jax.Array, labels: jax.Array) -> jax.Array:
    """Corrects the probabilities `guess`, whose first rows are for images with the given `labels`.

    A Gaussian process is fitted to the errors at the labelled images `L`. With `z` the target's centred features,
    averaged over mutual neighbours and scaled to length 1:

        k(a, b) = exp(_SHARPNESS · (z_a · z_b − 1))
        result = guess + k(·, L) (k(L, L) + _NOISE · I)⁻¹ (one_hot(labels) − guess_L)

    The result is clipped at 0 and scaled to sum to 1.
    """
    rows, count = directions(directions(features) - directions(features).mean(axis=0, keepdims=True)), len(labels)
    graph = mutual_neighbours(rows[:0], rows, _NEIGHBOURS)

    def smoothed(_: int, values: jax.Array) -> jax.Array:
        return (1 - _FROM_NEIGHBOURS) * rows + _FROM_NEIGHBOURS * graph.votes(rows[:0], values)

    rows = directions(jax.lax.fori_loop(0, _PASSES, smoothed, rows))
    kernel = jnp.exp(_SHARPNESS * (rows @ rows[:count].T - 1))
    errors = jax.nn.one_hot(labels, guess.shape[1]) - guess[:count]
    result = (guess + kernel @ jnp.linalg.solve(kernel[:count] + _NOISE * jnp.eye(count), errors)).clip(min=1e-9)
    # The labelled images are in the target too, where they must not be taught anything but their labels.
    is_labelled = kernel.max(axis=1, keepdims=True) > 1 - 1e-5
    result = jnp.where(is_labelled, jax.nn.one_hot(labels[kernel.argmax(axis=1)], guess.shape[1]), result)
    return result / result.sum(axis=1, keepdims=True)
