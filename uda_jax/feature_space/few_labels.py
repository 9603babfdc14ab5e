"""Passes what a few labelled target images teach on to the other images. The labels can overrule the source."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from uda_jax.feature_space.arrays import Array, mean_row, namespace, repeat, softmax, unit
from uda_jax.feature_space.linear import Ridge

_WEIGHTS = np.array([[0.0], [0.5], [1.0]], np.float32)  # How far a guess may count.
_PASSES = 5


class Corrected(NamedTuple):
    probabilities: Array
    left_out: Array  # What the other labels predict for each labelled image.
    weights: Array  # How far each guess counted. Their sum is at most 1.


def regressed(
    guesses: Sequence[Array], rows: Array, places: Array, known: Array, numbers: Mapping[str, Array]
) -> Corrected:
    """Gaussian process regression to the one-hot labels `known` of the images `rows[places]`, or `L`.

    `guesses` are probabilities that were found without labels, the most trusted first. Each candidate for the mean `m`
    moves the first guess's class shares all the way to one guess, half of the way, or not at all. The candidates are
    averaged by their marginal likelihood, so a guess that the labels contradict loses its weight. With `z` the centred
    rows, scaled to length 1:

        k(a, b) = exp(sharpness · (z_a · z_b − 1))
        result = m + k(·, L) (k(L, L) + noise · I)⁻¹ (known − m_L)
    """
    xp, directions = namespace(guesses, rows), unit(rows - mean_row(rows))
    sharpness, noise, certainty, preference = numbers["label_kernel"]
    cosines = directions @ directions[places].T
    kernel = xp.exp(sharpness * (cosines - 1))
    inverse = xp.linalg.inv(kernel[places] + noise * xp.eye(len(places), dtype=np.float32))

    shares = mean_row(guesses[0])
    candidates = np.kron(np.eye(len(guesses), dtype=np.float32), _WEIGHTS)
    leanings = xp.stack(guesses) - shares
    errors = known - shares - xp.tensordot(candidates, leanings[:, places], 1)
    # This is the log likelihood if the process has the variance that suits each candidate best.
    likelihoods = -len(places) / 2 * xp.log((errors * (inverse @ errors)).sum(axis=(1, 2)) + 1e-3)
    weights = softmax((certainty * likelihoods + preference * candidates[:, 0])[None])[0] @ candidates

    mean = shares + xp.tensordot(weights, leanings, 1)
    solved = inverse @ (known - mean[places])
    result = _with_labels(mean + kernel @ solved, cosines, known).clip(min=1e-9)
    return Corrected(
        result / result.sum(axis=1, keepdims=True), known - solved / xp.diagonal(inverse)[:, None], weights
    )


def corrected(
    guesses: Sequence[Array], rows: Array, places: Array, known: Array, numbers: Mapping[str, Array]
) -> Corrected:
    """As `regressed`, whose result `f` is then spread through the target's clusters.

    With `R` a ridge regression on the target that leaves each image's own value out, this is repeated:

        q ← softmax(a · f + b · R (q − mean q)),  and q_L = known
    """
    first, directions = regressed(guesses, rows, places, known, numbers), unit(rows - mean_row(rows))
    cosines, regression = directions @ directions[places].T, Ridge.on(directions).leaving_out()
    of_labels, of_clusters = numbers["label_spread"]

    def spread(guess: Array) -> Array:
        logits = of_labels * first.probabilities + of_clusters * regression(guess - mean_row(guess))
        return _with_labels(softmax(logits), cosines, known)

    return first._replace(probabilities=repeat(_PASSES, spread, first.probabilities))


def _with_labels(probabilities: Array, cosines: Array, known: Array) -> Array:
    """A labelled image keeps its label, and so do its copies."""
    xp, is_labelled = namespace(probabilities), cosines.max(axis=1, keepdims=True) > 1 - 1e-5
    return xp.where(is_labelled, xp.asarray(known)[cosines.argmax(axis=1)], probabilities)
