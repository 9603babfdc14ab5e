"""What the class names say of an image, if the backbone has a text tower."""

from typing import NamedTuple

from uda_jax.feature_space.arrays import Array, mean_row, one_hot, unit

# The weight of the class names rises from 0 to 1 between these two levels of their skill on the source.
_USELESS, _USEFUL = 0.5, 0.8


class Names(NamedTuple):
    logits: Array  # The target's zero-shot logits, less half of each class's mean.
    weight: Array  # From 0 to 1.


def names_of(source: Array, known: Array, target: Array, texts: Array) -> Names:
    """`texts` are `[classes, width]`. Their products with a backbone's features of length 1 are logits."""
    # A whole domain can lean towards one text. Removing all of the mean would also remove a class that is frequent.
    of_source, of_target = (
        logits - mean_row(logits) / 2 for logits in (unit(source) @ texts.T, unit(target) @ texts.T)
    )
    return Names(of_target, ((skill(of_source, known) - _USELESS) / (_USEFUL - _USELESS)).clip(0, 1))


def skill(logits: Array, known: Array) -> Array:
    """Returns the balanced accuracy of `logits` for the one-hot labels `known`, scaled so that guessing gives 0."""
    classes, counts = known.shape[1], known.sum(axis=0)
    recalls = (one_hot(logits.argmax(axis=1), classes) * known).sum(axis=0) / counts.clip(min=1)
    return (classes * recalls.mean(where=counts > 0) - 1) / max(classes - 1, 1)
