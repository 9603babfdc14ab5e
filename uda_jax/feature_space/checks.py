"""Two ways to judge labels for the target without knowing its true ones.

In reverse validation (Zhong et al., ECML PKDD 2010), a classifier learns those labels, and is scored on the source. The
vote never looks at that score. `disagreement` is more sensitive, but asks the probes from which the vote starts.
"""

import numpy as np

from uda_jax.feature_space.arrays import margin, one_hot, unit
from uda_jax.feature_space.class_names import skill
from uda_jax.feature_space.features import MOST_IMAGES, Features
from uda_jax.feature_space.linear import Probe
from uda_jax.feature_space.scaling import fit_scaler, narrowed


def reverse_validation(source: np.ndarray, known: np.ndarray, target: np.ndarray) -> float:
    """The score of a centred probe's labels. It is high only if the classes differ in the same way in both domains."""
    scaler = fit_scaler(source, target)
    source, target = narrowed(scaler(source)), narrowed(scaler(target))
    back = Probe.fit(target, one_hot(Probe.fit(source, known).centred(target).argmax(axis=1), known.shape[1]))
    return float(np.mean(back.centred(source).argmax(axis=1) == known.argmax(axis=1)))


def reverse_loss(features: Features, predicted: np.ndarray, unadapted: np.ndarray) -> float:
    """How much less the `predicted` labels teach of the source than the `unadapted` ones, in units of `skill`."""
    stride, scaler = -(-len(features.source) // MOST_IMAGES), fit_scaler(features.source, features.target)
    source, target = (narrowed(scaler(rows)) for rows in (features.source[::stride], features.target))
    known, classes = features.known[::stride], features.num_classes
    back = Probe.fit(target, np.concat([one_hot(labels, classes) for labels in (predicted, unadapted)], axis=1))
    # Without the classes' frequencies, which are the target's, only the directions that were learned count.
    after, before = np.split(unit(source - source.mean(axis=0)) @ back.weights, 2, axis=1)
    return float(skill(before, known) - skill(after, known))


def disagreement(features: Features, predicted: np.ndarray) -> float:
    """How many confident predictions of the plain and the centred probe are contradicted, where guessing would give 1.

    The confident predictions are the half with the widest margin. Good adaptation changes the other half.
    """
    scaler = fit_scaler(features.source, features.target)
    probe, target = Probe.fit(narrowed(scaler(features.source)), features.known), narrowed(scaler(features.target))
    shares = [
        np.mean(scores.argmax(axis=1) != predicted, where=margin(scores) >= np.median(margin(scores)))
        for scores in (probe.plain(target), probe.centred(target))
    ]
    return float(np.mean(shares) / (1 - 1 / features.num_classes))
