"""The public function, which checks its arguments."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uda_jax.errors import InputError
from uda_jax.feature_space.adaptation import solve
from uda_jax.feature_space.arrays import in_blocks
from uda_jax.feature_space.decision import Decision
from uda_jax.feature_space.estimate import Estimate, estimated_accuracy, is_uncertain
from uda_jax.feature_space.features import MOST_IMAGES, Features
from uda_jax.feature_space.head import Head
from uda_jax.feature_space.random_labels import guaranteed, within


class Adaptation(NamedTuple):
    """The result of `adapt`.

    Attributes:
        probabilities: `[targets, classes]`, calibrated. With `unknown_classes`, a last column is for `unknown`.
        classifier: A function from new rows to such probabilities. It is a pytree, and also works under `jax.jit`.
        decision: How the target was adapted to.
        estimated_accuracy: The `value` that can be expected on the target, and its likely `interval`.
        is_uncertain: Whether the evidence is too weak to say that the classifier works.
    """

    probabilities: np.ndarray
    classifier: Head
    decision: Decision
    estimated_accuracy: Estimate
    is_uncertain: bool


def adapt(
    source: ArrayLike,
    source_labels: ArrayLike,
    target: ArrayLike,
    *,
    unknown_classes: bool = False,
    prior: ArrayLike | None = None,
    labelled: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    labels_are_random: bool = False,
    class_texts: ArrayLike | None = None,
) -> Adaptation:
    """Finds a classifier for the target's features. It trains no network, and draws no seed.

    Args:
        source: `[sources, width]`, the features of the labelled domain.
        source_labels: `[sources]`, class numbers from 0.
        target: `[targets, width]`, the features of the unlabelled domain.
        unknown_classes: Whether a row may be of no source class.
        prior: `[classes]`, how frequent each class is in the target, if that is known.
        labelled: `[rows, width]`, the features of a few target images that have labels.
        labels: `[rows]`, those labels. With `unknown_classes`, the number of classes means unknown.
        labels_are_random: Whether `labelled` was drawn from the target at random. The range of the estimated accuracy
            is then a 95% confidence interval.
        class_texts: `[classes, width]`, embeddings of the class names whose products with features of length 1 are
            logits.

    Raises:
        InputError: If an argument has another shape, or is not finite.

    Example:
        >>> import numpy as np
        >>> from uda_jax import feature_space
        >>> labels = np.arange(90) % 3
        >>> source, target = 5 * np.eye(8)[labels] + np.random.default_rng(0).normal(size=(2, 90, 8))
        >>> adapted = feature_space.adapt(source, labels, target + 4)
        >>> bool(np.mean(adapted.probabilities.argmax(axis=1) == labels) > 0.95)
        True
    """
    source = _checked("source", source, ("sources", "width"))
    width, source_labels = source.shape[1], _labels("source_labels", source_labels, len(source), len(source))
    if len(set(source_labels.tolist())) < 2:
        raise InputError("source_labels has only one class. Give examples of at least two classes.")
    target, classes = _checked("target", target, ("targets", width)), int(source_labels.max()) + 1
    if (labelled is None) != (labels is None):
        raise InputError("labelled and labels belong together. Give both, or neither.")
    rows = target[:0] if labelled is None else _checked("labelled", labelled, ("rows", width))
    given = source_labels[:0] if labels is None else _labels("labels", labels, len(rows), classes + unknown_classes)
    shares = None if prior is None else _checked("prior", prior, (classes,))
    if shares is not None and (shares.min() < 0 or not shares.any()):
        raise InputError("prior has a negative entry, or only zeros. Give a count or a share for each class.")
    texts = None if class_texts is None else _checked("class_texts", class_texts, (classes, width))

    sample = target[np.linspace(0, len(target) - 1, min(len(target), MOST_IMAGES)).round().astype(int)]
    shares = None if shares is None else shares / shares.sum()
    features = Features(
        source, source_labels, sample, rows, given, classes, texts, shares, len(rows) if labels_are_random else 0
    )
    solution = solve(features, unknown_classes)
    (probabilities,) = in_blocks(lambda block: (solution.head(block),), target)
    guessed = estimated_accuracy(probabilities.max(axis=1), solution.deviation)
    estimate = guaranteed(guessed, solution.checked, len(target) - features.num_random)
    uncertain = is_uncertain(within(guessed, estimate), classes)
    return Adaptation(probabilities, solution.head, solution.decision, estimate, uncertain)


def _checked(name: str, values: ArrayLike, shape: tuple[int | str, ...]) -> np.ndarray:
    array = np.asarray(values)
    fits = array.ndim == len(shape) and all(
        isinstance(a, str) or a == b for a, b in zip(shape, array.shape, strict=True)
    )
    if not (fits and array.size and array.dtype.kind in "fiub"):
        raise InputError(f"{name} is {array.dtype}{list(array.shape)}. Give numbers as [{', '.join(map(str, shape))}].")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        raise InputError(f"{name} has values that are not finite. Replace them, or leave out their rows.")
    return array


def _labels(name: str, values: ArrayLike, count: int, limit: int) -> np.ndarray:
    array = _checked(name, values, (count,))
    if (array % 1).any() or array.min() < 0 or array.max() >= limit:
        raise InputError(
            f"{name} runs from {array.min():g} to {array.max():g}. Give class numbers from 0 to {limit - 1}."
        )
    return array.astype(np.int32)
