"""Chooses the target images whose labels would help most."""

import numpy as np

from uda_jax.feature_space.arrays import unit

USEFUL, RANDOM = "typical of uncertain images", "random"

_ROWS, _RANDOM_EVERY, _CANDIDATES = 100, 5, 1000


def choose(features: np.ndarray, confidence: np.ndarray) -> list[tuple[int, str]]:
    """Returns rows and the reasons for them, the most useful first. Every fifth one is from a random sample.

    Each of the others adds most to `Σ_j (1 − confidence_j) · max_chosen cos(j, chosen)²` (greedy facility location). So
    it is typical of many uncertain images, and unlike those that were chosen before.
    """
    if not (size := min(_ROWS, len(features))):
        return []
    rows = unit(features - features.mean(axis=0))
    # The random sample is set aside first, so that the other choices do not bias it.
    randoms, candidates = np.split(np.arange(len(rows))[:_CANDIDATES], [size // _RANDOM_EVERY])
    similarities, uncertainties = (rows[candidates] @ rows.T).clip(min=0) ** 2, (1 - confidence).astype(np.float32)
    covered, free = np.zeros(len(rows), np.float32), np.ones(len(candidates), bool)
    chosen, remaining = [], iter(randoms)
    for number in range(1, size + 1):
        if number % _RANDOM_EVERY:
            best = np.where(free, np.maximum(similarities, covered) @ uncertainties, -1).argmax()
            covered, free[best] = np.maximum(covered, similarities[best]), False
            chosen.append((int(candidates[best]), USEFUL))
        else:
            chosen.append((int(next(remaining)), RANDOM))
    return chosen
