"""Finds the target images that belong to no source class, and recognises new images of that kind.

Each image gets a score for how well its neighbourhood matches the nearest source class. Shifts lower all scores, so the
threshold is relative: to the scores of the best-matching images, and to the valley in the scores' density, which
appears when there are many unknown images.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special

from uda_jax.evaluation.feature_space import Features, smoother, unit
from uda_jax.methods.consensus import weight_of_names

_MOST_WIDTH, _SHRINKAGE = 2048, 5.0
_DISTINCT = 0.4  # The classes differ only in details if few images reach this cosine with a prototype.
# These are in units of the scores' 95th percentile.
_LOWEST, _HIGHEST, _BANDWIDTH, _SOFTNESS = 0.3, 0.6, 0.06, 0.05
_ABOVE_DECOYS = 1.4
_MANY, _LEAST_IMAGES = 0.2, 50  # For the warning.
_IMAGES_PER_ANCHOR, _MOST_ANCHORS, _SHARPNESS = 3, 1024, 30.0


class Suspicion(NamedTuple):
    unknown: np.ndarray  # For each target image, the probability that it belongs to no source class.
    has_valley: bool
    presence: np.ndarray  # Shares for the classes that are even, but low for those that seem absent. May be empty.
    centre: np.ndarray  # The point from which directions were measured.


class Rejector(NamedTuple):
    """Anchors in the feature space. An image is as likely to be unknown as the anchors nearest to it.

    A model's file holds these arrays.
    """

    centre: np.ndarray  # [width]
    anchors: np.ndarray  # [width, anchors]
    unknown: np.ndarray  # [anchors]
    floor: np.ndarray  # A scalar. An image with a lower cosine than this to all anchors is unknown too.

    def probability(self, features: Any) -> Any:
        """The probability that each image is unknown. It takes the arrays of NumPy and of JAX."""
        xp = features.__array_namespace__()
        weights = xp.exp(_SHARPNESS * (unit(unit(features) - self.centre[None]) @ self.anchors - self.floor))
        return ((weights * self.unknown[None]).sum(axis=1) + 1) / (weights.sum(axis=1) + 1)


def suspicion_of(features: Features, class_texts: np.ndarray | None) -> Suspicion:
    """Scores the target. `class_texts` are the class names' embeddings, if the features have a text tower."""
    source, rows = unit(features.source), unit(np.concatenate([features.target, features.labelled]))
    whitened, size = _whitener(source - features.class_means(source)[features.source_labels]), len(features.target)
    middle = source.mean(axis=0)
    # The target's mean also moves with its unknown classes, so only part of the difference counts as a shift.
    centre = (middle + 3 * rows.mean(axis=0)) / 4
    sources = unit(whitened(source - middle))
    prototypes = unit(features.class_means(sources))
    targets = unit(whitened(rows - centre))
    smoothed = smoother(targets)
    scores = unit(smoothed(targets)) @ prototypes.T
    typical = max(np.median(np.max(sources @ prototypes.T, axis=1)), np.quantile(scores.max(axis=1), 0.95))
    if not (distinct := typical >= _DISTINCT):
        # Then known images match no single class well, and an unknown image is one that is unlike the whole source.
        centre, prototypes = np.zeros_like(centre), unit(features.class_means(unit(whitened(source))))
        targets = unit(whitened(rows))
        smoothed = smoother(targets)

    targets = unit(smoothed(targets))
    scores = _relative(targets @ prototypes.T)
    if class_texts is not None and distinct:
        by_names = smoothed(rows @ class_texts.T)
        weight = float(weight_of_names(source @ class_texts.T, features.one_hot(features.source_labels)))
        scores = _relative(scores + weight * _relative(by_names - by_names.mean()))
    best = scores.max(axis=1)
    # A known image's second-best score shows how well an image can match a class that is not its own.
    decoys = np.partition(scores[best >= np.median(best)], -2, axis=1)[:, -2]
    highest = np.clip(_ABOVE_DECOYS * np.quantile(decoys, 0.9), _LOWEST, _HIGHEST)
    valley = _valley(best[:size], highest)
    unknown = special.expit((np.clip(valley or 0, _LOWEST, highest) - best) / _SOFTNESS)

    # What the user's labels correct is passed on to similar images, as in `methods.few_labels`.
    similar = np.exp(4 * (targets @ targets[size:].T - 1))
    errors = (features.labels == features.num_classes) - unknown[size:]
    unknown = np.clip(unknown + similar @ np.linalg.solve(similar[size:] + 0.1 * np.eye(len(errors)), errors), 0, 1)

    counts = features.one_hot(scores.argmax(axis=1))[unknown < 0.5].sum(axis=0) + 0.1
    presence = np.minimum(counts / (counts @ counts / counts.sum() / 2), 1)
    return Suspicion(unknown[:size], valley is not None, (presence / presence.sum())[: len(counts) * distinct], centre)


def fit_rejector(features: Features, unknown: np.ndarray, centre: np.ndarray) -> Rejector:
    """Summarises the target's images by anchors. `unknown` holds the probability that each of them is unknown.

    The source's class means and the images that the user labelled are anchors too.
    """
    source, rows = unit(features.source), unit(unit(features.target) - centre)
    prototypes = unit(features.class_means(unit(source - source.mean(axis=0) * centre.any())))
    anchors = [prototypes, unit(unit(features.labelled) - centre)]
    values = [np.zeros(len(prototypes)), features.labels == features.num_classes]
    for group in filter(np.any, (unknown < 0.5, unknown >= 0.5)):
        count = -(-group.sum() // max(_IMAGES_PER_ANCHOR, len(rows) // _MOST_ANCHORS))
        members = _clusters(rows[group], count)
        anchors.append(unit(members @ rows[group]))
        values.append(members @ unknown[group] / members.sum(axis=1))
    floor = 0.7 * np.quantile(np.max(rows @ prototypes.T, axis=1), 1 - np.mean(unknown < 0.5) / 2)
    arrays = centre, np.concatenate(anchors).T, np.concatenate(values), floor
    return Rejector(*(np.asarray(array, np.float32, order="C") for array in arrays))


def unknown_warnings(features: Features, class_texts: np.ndarray | None) -> list[dict[str, str]]:
    """Returns the `unknown_classes` warning, or nothing."""
    if len(features.target) < _LEAST_IMAGES:
        return []
    suspicion = suspicion_of(features, class_texts)
    if not suspicion.has_valley or (share := np.mean(suspicion.unknown >= 0.5)) < _MANY:
        return []
    message = (
        f"About {share:.0%} of the target images look like none of the source's classes. If they are of other classes, "
        "the estimated accuracy is too high: set data.unknown_classes=True to label them as unknown."
    )
    return [{"kind": "unknown_classes", "message": message}]


def _whitener(deviations: np.ndarray) -> Any:
    """Returns a function that shrinks the directions in which images of one class differ most."""
    width = deviations.shape[1]
    if width > _MOST_WIDTH:
        projection = np.random.default_rng(0).standard_normal((width, _MOST_WIDTH), np.float32)
        narrow = _whitener(deviations @ projection)
        return lambda rows: narrow(rows @ projection)
    scatter = deviations.T @ deviations / len(deviations)
    scatter += max(_SHRINKAGE * np.trace(scatter) / width, 1e-6) * np.eye(width, dtype=np.float32)
    root = np.linalg.cholesky(scatter)
    return lambda rows: linalg.solve_triangular(root, rows.T, lower=True).T


def _relative(scores: np.ndarray) -> np.ndarray:
    return scores / max(np.quantile(scores.max(axis=1), 0.95), 1e-6)


def _valley(scores: np.ndarray, highest: float) -> float | None:
    """Where the peak of unknown images ends, or None if there is none. Known images alone give a rising density."""
    grid = np.linspace(0, 0.8, 81)
    density = np.exp(-(((grid[:, None] - scores.clip(min=0)) / _BANDWIDTH) ** 2) / 2).sum(axis=1)
    lowest_after = np.minimum.accumulate(density[::-1])[::-1]
    excess = ((density - 1.5 * lowest_after) / np.sqrt(density + 1))[
        grid <= highest - _BANDWIDTH
    ]  # In standard errors.
    if excess[peak := excess.argmax()] < 1:
        return None
    end = peak + np.argmax(density[peak:] <= 0.97 * lowest_after[peak] + 0.03 * density[peak])
    return float(grid[end])


def _clusters(rows: np.ndarray, count: int) -> np.ndarray:
    """Spherical k-means from the first rows. Returns which rows each non-empty cluster has, as `[clusters, rows]`."""
    centres = rows[:count]
    for _ in range(4):
        nearest = np.argmax(rows @ centres.T, axis=1)
        members = (np.unique(nearest)[:, None] == nearest).astype(np.float32)
        centres = unit(members @ rows)
    return members
