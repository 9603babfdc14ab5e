"""What a model remembers of the images that it has seen, so that it can be adapted again without them."""

from typing import NamedTuple

import numpy as np

from uda_jax.evaluation.feature_space import MOST_IMAGES

_RANK = 128
_MOST_TARGETS = 4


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
        members = (np.arange(num_classes)[:, None] == labels).astype(np.float32)
        counts, width = members.sum(axis=1), features.shape[1]
        means = members @ features / counts[:, None].clip(min=1)
        deviations = (features - means[labels]) / max(len(labels) - int(np.count_nonzero(counts)), 1) ** 0.5
        # Subspace iteration finds the directions in which the images of a class differ most.
        basis = np.random.default_rng(0).standard_normal((width, min(_RANK, width)), np.float32)
        for _ in range(3):
            basis = np.linalg.qr(deviations.T @ (deviations @ basis))[0]
        inside = deviations @ basis
        variances, rotation = np.linalg.eigh(inside.T @ inside)
        axes = (basis @ rotation * variances.clip(min=0) ** 0.5).T
        rest = np.linalg.norm(deviations - inside @ basis.T, axis=0)
        return cls(*(np.asarray(it[None], np.float32, order="C") for it in (counts, means, axes, rest)))

    def with_target(self, features: np.ndarray, labels: np.ndarray) -> "ClassStatistics":
        """Adds a target, and forgets the oldest one if there are too many."""
        added = self.of(features, labels, self.counts.shape[1])
        pairs = zip(self, added, strict=True)
        return ClassStatistics(*(np.concatenate([own[:1], own[1:][1 - _MOST_TARGETS :], new]) for own, new in pairs))

    def drawn(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns features that stand in for the images, in a random order, and their labels."""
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
