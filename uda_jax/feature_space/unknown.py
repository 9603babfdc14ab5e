"""How likely each target image is to belong to no source class.

A logistic regression scores each image by how well it and its neighbours match the class that they were given. A shift
lowers every match, so most of the evidence is relative to the images that match best. A second regression moves the
threshold towards the valley between the scores, if there is a clear one.
"""

import numpy as np

from uda_jax.feature_space.arrays import margin, one_hot, sigmoid, top_k, unit
from uda_jax.feature_space.class_names import Names
from uda_jax.feature_space.features import MOST_IMAGES
from uda_jax.feature_space.linear import whitening, within_class_covariance
from uda_jax.feature_space.neighbours import within_target
from uda_jax.feature_space.vote import Numbers, Prepared

_SHRINKAGE, _BEST = 5.0, 0.95
_FROM_CORES = ("wanted by the source", "vote", "in a core", "linked to its core", "like its core")


def unknown_probabilities(evidence: np.ndarray, numbers: Numbers) -> np.ndarray:
    return sigmoid(evidence_of_scores(evidence, np.array(numbers["unknown"])) @ np.array(numbers["valley"]))


def evidence_of(
    source: np.ndarray, known: np.ndarray, prepared: Prepared, logits: np.ndarray, names: Names | None
) -> np.ndarray:
    """Returns `[targets, kinds of evidence]`. `prepared` was made from `source`, and gave the `logits`."""
    (size, classes), predicted, stride = logits.shape, logits.argmax(axis=1), -(-len(source) // MOST_IMAGES)
    sources, labels = source - prepared.probe.mean, known[::stride].argmax(axis=1)

    def of_its_class(scores: np.ndarray) -> np.ndarray:
        return scores[np.arange(size), predicted]

    def chosen(cosines: np.ndarray, count: int) -> np.ndarray:
        """How often the source images of each class have a target image among their nearest."""
        pairs = top_k(cosines, min(count, size))[1] * classes + labels[:, None]
        return np.bincount(pairs.ravel(), minlength=size * classes).reshape(size, classes).astype(np.float32)

    # The target's mean also moves with its unknown classes, so only a part of the difference counts as a shift.
    to_white = whitening(within_class_covariance(sources, known), _SHRINKAGE)
    whitened = unit((prepared.scaled.rows + prepared.shift / 4) @ to_white)
    smoothed = within_target(whitened).smoothed
    to_means = unit(smoothed(whitened)) @ unit(prepared.scaled.means @ to_white).T
    wanted = chosen(unit(sources[::stride] @ to_white) @ whitened.T, max(5, size // 40)).sum(axis=1, keepdims=True)
    best, typical = to_means.max(axis=1), _top(to_means.max(axis=1))
    evidence = {
        "cosine to a class mean": best,
        "the same, relative": best / typical,
        "its margin": margin(to_means) / typical,
        "wanted by the source": np.sqrt(smoothed(wanted / wanted.mean())[:, 0]),
    }

    # A class's core consists of the target images that are nearest to its source images.
    targets, lengths = unit(prepared.scaled.rows), prepared.whitened.squares**0.5 + 1e-3
    smoothed, cosines = within_target(targets).smoothed, unit(sources[::stride]) @ targets.T
    core, averaged = chosen(cosines, max(3, size // classes // 4)), unit(smoothed(targets))
    core /= core.sum(axis=0, keepdims=True).clip(min=1)
    reach = of_its_class(smoothed(smoothed(near_core := smoothed(core))))
    best_of_class = np.array([_top(reach[predicted == label]) if label in predicted else 1 for label in range(classes)])
    evidence |= {
        "plain probe": of_its_class(smoothed(prepared.plain_scores)),
        "centred probe": _relative(of_its_class(smoothed(targets @ prepared.probe.weights))),
        "vote": _relative(of_its_class(smoothed(logits - logits.mean(axis=1, keepdims=True)))),
        "nearest source image": _relative(smoothed(cosines.max(axis=0)[:, None])[:, 0]),
        "in a core": np.sqrt(near_core.sum(axis=1) * size / classes),
        "linked to its core": np.sqrt(reach / best_of_class[predicted]),
        "like its core": of_its_class(averaged @ unit(core.T @ averaged).T),
        "distance": smoothed(np.log(lengths / np.median(lengths)))[:, 0],
    }

    weight, by_names = (names.weight, smoothed(names.logits - names.logits.mean())) if names else (0, 0 * logits)
    # A class that the target lacks still has a core, made of unknown images. Class names that work are not fooled.
    evidence |= {name: (1 - weight) * evidence[name].clip(-1, 2) for name in _FROM_CORES}
    evidence |= {
        "names": weight * _relative(by_names.max(axis=1)),
        "their margin": weight * (margin(by_names, predicted) / _top(by_names.max(axis=1))).clip(-1, 1),
    }
    of_the_task = [1, 1 / classes, typical, weight]
    return np.column_stack([*(values.clip(-1, 2) for values in evidence.values()), np.tile(of_the_task, (size, 1))])


def evidence_of_scores(evidence: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Otsu's threshold splits the scores in two. It counts as far as the upper group looks unknown by itself."""
    scores, names, size = evidence @ weights, evidence[0, -1], len(evidence)
    beyond, explained, high = 0 * scores, 0.0, 0.0
    if np.ptp(scores):
        ordered, below = np.sort(scores), np.arange(1, size)
        sums = np.cumsum(ordered)[:-1]
        lower, upper = sums / below, (ordered.sum() - sums) / below[::-1]
        between = below * below[::-1] * ((upper - lower) / size) ** 2
        best = between.argmax()
        explained, high = between[best] / scores.var(), upper[best].clip(-4, 4)
        beyond = (
            sigmoid(high)
            * (scores - ordered[best : best + 2].mean())
            / (scores.std() * max(1 - explained, 0.01) ** 0.5)
        )
    return np.column_stack([scores, beyond, names * beyond, np.tile([explained, high, names, 1], (size, 1))])


def presence_of(labels: np.ndarray, num_classes: int) -> np.ndarray:
    """Shares for the classes that are even, but low for those that few of the `labels` name."""
    counts = one_hot(labels, num_classes).sum(axis=0) + 0.1
    presence = np.minimum(counts / (counts @ counts / counts.sum() / 2), 1)
    return presence / presence.sum()


def _relative(scores: np.ndarray) -> np.ndarray:
    return scores / _top(scores)


def _top(scores: np.ndarray) -> float:
    return max(float(np.quantile(scores, _BEST)), 1e-6)
