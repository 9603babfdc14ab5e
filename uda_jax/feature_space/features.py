"""The input of this package."""

from typing import NamedTuple

import numpy as np

from uda_jax.feature_space.arrays import Array, namespace, one_hot

MOST_IMAGES = 8192  # So many target images are labelled together. The head that is fitted to them labels the others.
MOST_LABELS = 2048


class Features(NamedTuple):
    """One network's features of some images of each domain, and of the target images that the user labelled."""

    source: Array
    source_labels: Array
    target: Array
    labelled: Array
    labels: Array  # Those of `labelled`. The label `num_classes` means unknown.
    num_classes: int
    class_texts: Array | None = None  # `[classes, width]`, if the network has a text tower.
    prior: Array | None = None  # The shares of the target's classes, if the user gives them.
    num_random: int = 0  # So many of the first labelled images were drawn from the target at random.

    @property
    def known(self) -> Array:
        return one_hot(self.source_labels, self.num_classes)

    def whole_target(self) -> tuple[Array, np.ndarray]:
        """The target followed by the labelled images that it lacks, and the place of each labelled image in that."""
        xp, labelled = namespace(self.target), self.labelled[:MOST_LABELS]
        places = np.full(len(labelled), -1)
        if xp is np and len(labelled):  # Under `jit`, the number of rows cannot depend on their values.
            place_of = {row.tobytes(): place for place, row in enumerate(self.target)}
            places = np.array([place_of.get(row.tobytes(), -1) for row in labelled])
        lacking = np.flatnonzero(places < 0)
        places[lacking] = len(self.target) + np.arange(len(lacking))
        return xp.concat([self.target, labelled[lacking]]), places
