"""Chooses the target images whose labels would help most."""

import numpy as np

from uda_jax.feature_space.arrays import unit

USEFUL, RANDOM = "typical of uncertain images", "random"

_ROWS, _CANDIDATES = 100, 1000
_ENOUGH = 30  # After so many labels, measuring the model matters as much as improving it.


def choose(features: np.ndarray, confidence: np.ndarray, labelled: np.ndarray) -> list[tuple[int, str]]:
    """Returns rows of `features` and the reasons for them, the most useful first.

    Every fifth one is from a random sample, or every second once there are many `labelled` rows. Each of the others
    adds most to `Σ_j (1 − confidence_j) · max_chosen cos(j, chosen)²` (greedy facility location), where the labelled
    rows count as chosen. So it is typical of many uncertain images, and unlike those that came before.
    """
    if not (size := min(_ROWS, len(features))):
        return []
    centre, random_every = features.mean(axis=0), 2 if len(labelled) >= _ENOUGH else 5
    rows = unit(features - centre)
    # The random sample is set aside first, so that the other choices do not bias it.
    randoms, candidates = np.split(np.arange(len(rows))[:_CANDIDATES], [size // random_every])
    similarities, uncertainties = (rows[candidates] @ rows.T).clip(min=0) ** 2, (1 - confidence).astype(np.float32)
    covered, free = (unit(labelled - centre) @ rows.T).max(axis=0, initial=0) ** 2, np.ones(len(candidates), bool)
    chosen, remaining = [], iter(randoms)
    for number in range(1, size + 1):
        if number % random_every:
            best = np.where(free, np.maximum(similarities, covered) @ uncertainties, -1).argmax()
            covered, free[best] = np.maximum(covered, similarities[best]), False
            chosen.append((int(candidates[best]), USEFUL))
        else:
            chosen.append((int(next(remaining)), RANDOM))
    return chosen
