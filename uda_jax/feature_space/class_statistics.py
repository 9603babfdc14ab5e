"""What a model remembers of the images that it has seen, so that it can be adapted again without them."""

import hashlib
from typing import NamedTuple

import numpy as np

from uda_jax.feature_space.arrays import one_hot
from uda_jax.feature_space.features import MOST_IMAGES
from uda_jax.feature_space.linear import class_means
from uda_jax.feature_space.scaling import fit_scaler

_RANK = 128
_MOST_TARGETS = 4
_FEWEST_TO_SHARE = 3  # The mean of fewer images than this says too much of each.


class ClassStatistics(NamedTuple):
    """A Gaussian for each class of each domain, over a frozen backbone's features. A model's file holds these arrays.

    The first domain is the source. The others are the latest targets, with the labels that the model gave them. The
    classes of a domain share the covariance `axesᵀ axes + diag(rest²)`.
    """

    counts: np.ndarray  # [domains, classes]
    means: np.ndarray  # [domains, classes, width]
    axes: np.ndarray  # [domains, rank, width]
    rest: np.ndarray  # [domains, width]

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, num_classes: int) -> "ClassStatistics":
        """The statistics of one domain."""
        is_ordinary = fit_scaler(features, features).is_ordinary(features)
        features, labels = features[is_ordinary], labels[is_ordinary]
        known, width = one_hot(labels, num_classes), features.shape[1]
        counts, means = known.sum(axis=0), class_means(features, known)
        deviations = (features - means[labels]) / max(len(labels) - int(np.count_nonzero(counts)), 1) ** 0.5
        # Subspace iteration finds the directions in which the images of a class differ most.
        basis = np.random.default_rng(0).standard_normal((width, min(_RANK, width)), np.float32)
        for _ in range(3):
            basis = np.linalg.qr(deviations.T @ (deviations @ basis))[0]
        inside = deviations @ basis
        variances, rotation = np.linalg.eigh(inside.T @ inside)
        axes = (basis @ rotation * variances.clip(min=0) ** 0.5).T
        rest = np.linalg.norm(deviations - inside @ basis.T, axis=0)
        return cls(*(np.asarray(array[None], np.float32, order="C") for array in (counts, means, axes, rest)))

    def with_target(self, features: np.ndarray, labels: np.ndarray) -> "ClassStatistics":
        """Adds a target, and forgets the oldest one if there are too many."""
        added = self.of(features, labels, self.counts.shape[1])
        pairs = zip(self, added, strict=True)
        return ClassStatistics(*(np.concatenate([own[:1], own[1:][1 - _MOST_TARGETS :], new]) for own, new in pairs))

    def without_single_images(self) -> "ClassStatistics":
        """Moves the mean of each very small class at random, by about as much as the images of a class differ."""
        means = self.means.copy()
        for domain, label in zip(*np.nonzero((self.counts > 0) & (self.counts < _FEWEST_TO_SHARE)), strict=True):
            # The seed comes from what is to be hidden, so a reader of this code cannot undo the move.
            random = np.random.default_rng(list(hashlib.sha256(means[domain, label].tobytes()).digest()))
            spread = np.sqrt((self.axes[domain] ** 2).sum(axis=0) + self.rest[domain] ** 2)
            spread = spread if spread.any() else self.means[domain].std(axis=0)
            means[domain, label] += spread * random.standard_normal(len(spread), np.float32)
        return self._replace(means=means)

    def drawn(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns synthetic features, in a random order, and their labels."""
        random, features, labels = np.random.default_rng(seed), [], []
        counts = np.ceil(self.counts * min(MOST_IMAGES / self.counts.sum(), 1)).astype(int)
        for own_counts, means, axes, rest in zip(counts, *self[1:], strict=True):
            for label in np.flatnonzero(own_counts):
                count = own_counts[label]
                noise = random.normal(size=(count, len(axes))) @ axes + random.normal(size=(count, len(rest))) * rest
                # The stored mean is already that of a sample, so the new sample gets exactly that mean.
                features.append(means[label] + noise - noise.mean(axis=0))
                labels += [label] * count
        order = random.permutation(len(labels))
        return np.concatenate(features, dtype=np.float32)[order], np.array(labels, np.int32)[order]
