"""Scores that rank a run's checkpoints without target labels. Higher is better.

Each score is a pure function that takes arrays and returns a float. It computes with NumPy in float64, so it cannot be
used under `jit`. Give it the outputs for a whole sample of images, without augmentation, because the average of the
scores of several batches is not the score of the sample. If an input contains NaN or infinity, the score is NaN, which
you should rank last.
"""

import warnings

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_mutual_info_score
from sklearn.neural_network import MLPClassifier

__all__ = [
    "class_ami",
    "dev",
    "entropy",
    "importance_weights",
    "information_maximisation",
    "nuclear_norm",
    "soft_neighbourhood_density",
    "source_accuracy",
]

_BLOCK_ROWS = 1024
_WEIGHT_DECAYS = (1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5)
_BATCH_ROWS = 32


def source_accuracy(logits: ArrayLike, labels: ArrayLike) -> float:
    """Returns the accuracy on held-out source images. This score does not use the target at all.

    Args:
        logits: `[rows, classes]`.
        labels: `[rows]`.

    Example:
        >>> source_accuracy([[1, 0], [1, 0]], [0, 1])
        0.5
    """
    logits = _matrix("logits", logits)
    right = logits.argmax(axis=1) == _one_per_row("labels", labels, logits)
    return float(right.mean()) if _finite(logits) else np.nan


def entropy(logits: ArrayLike) -> float:
    """Returns the negative mean entropy, `−mean_i H(p_i)`, of the target's predictions `p = softmax(logits)`.

    A model that confidently predicts the same class for every image gets the best score.

    Args:
        logits: `[rows, classes]`.

    Example:
        >>> round(entropy([[0, 0]]), 4)
        -0.6931

    Reference:
        Morerio et al., "Minimal-Entropy Correlation Alignment for Unsupervised Deep Domain Adaptation", ICLR 2018.
    """
    return -float(special.entr(_probabilities(logits)).sum(axis=1).mean())


def information_maximisation(logits: ArrayLike) -> float:
    """Returns IM, `H(mean_i p_i) − mean_i H(p_i)`, for the target's predictions `p = softmax(logits)`.

    It assumes that the target's classes are about equally frequent.

    Args:
        logits: `[rows, classes]`.

    Example:
        >>> round(information_maximisation([[99, 0], [0, 99]]), 4)
        0.6931

    Reference:
        Musgrave et al., "Unsupervised Domain Adaptation: A Reality Check", 2021.
    """
    return float(special.entr(_probabilities(logits).mean(axis=0)).sum()) + entropy(logits)


def nuclear_norm(logits: ArrayLike) -> float:
    """Returns BNM, the sum of the singular values of the target's predictions `p = softmax(logits)`.

    The sum is divided by its largest possible value, `√(rows · min(rows, classes))`.

    Args:
        logits: `[rows, classes]`.

    Example:
        >>> round(nuclear_norm([[99, 0], [0, 99]]), 4)
        1.0

    Reference:
        Musgrave et al., "Three New Validators and a Large-Scale Benchmark Ranking for Unsupervised Domain
        Adaptation", 2022.
    """
    p = _probabilities(logits)
    return float(np.linalg.norm(p, "nuc") / np.sqrt(len(p) * min(p.shape))) if _finite(p) else np.nan


def soft_neighbourhood_density(logits: ArrayLike, *, temperature: float = 0.05) -> float:
    """Returns SND, which is high when each of the target's predictions `p = softmax(logits)` has many similar ones.

        SND = mean_a H(softmax_{b ≠ a}(cos(p_a, p_b) / temperature))

    A model that makes the same prediction for every image gets the best score.

    Args:
        logits: `[rows, classes]`.
        temperature: The temperature of the softmax over the neighbours.

    Example:
        >>> round(soft_neighbourhood_density([[1, 0]] * 3), 4)
        0.6931

    Reference:
        Saito et al., "Tune it the Right Way: Unsupervised Validation of Domain Adaptation via Soft Neighborhood
        Density", ICCV 2021.
    """
    p = _probabilities(logits)
    if not _finite(p):
        return np.nan
    if len(p) == 1:
        return 0.0
    directions, total = p / np.linalg.norm(p, axis=1, keepdims=True), 0.0
    for start in range(0, len(p), _BLOCK_ROWS):
        similarities = directions[start : start + _BLOCK_ROWS] @ directions.T / temperature
        np.fill_diagonal(similarities[:, start : start + _BLOCK_ROWS], -np.inf)
        total += special.entr(special.softmax(similarities, axis=1)).sum()
    return float(total / len(p))


def class_ami(features: ArrayLike, logits: ArrayLike) -> float:
    """Returns ClassAMI, the adjusted mutual information between the predicted classes and clusters of the features.

    The clusters come from k-means, with one cluster for each class. Each centre starts at the mean feature of a
    predicted class, or at 0 if that class is never predicted, so no seed is needed. A model that predicts the same
    class for every image scores 0.

    Args:
        features: `[rows, width]`.
        logits: `[rows, classes]`.

    Example:
        >>> class_ami([[0.0], [0.1], [5.0], [5.1]], [[1, 0], [1, 0], [0, 1], [0, 1]])
        1.0

    Reference:
        Musgrave et al., "Three New Validators and a Large-Scale Benchmark Ranking for Unsupervised Domain
        Adaptation", 2022.
    """
    features, logits = _matrix("features", features), _matrix("logits", logits)
    predicted = _one_per_row("logits", logits.argmax(axis=1), features)
    if not _finite(features, logits):
        return np.nan
    members = np.eye(logits.shape[1])[predicted]
    counts = members.sum(axis=0)
    if np.count_nonzero(counts) == 1:
        return 0.0
    centres = members.T @ features / counts.clip(min=1)[:, None]
    centres = centres[np.argsort(-counts, kind="stable")[: len(features)]]  # There may be fewer rows than classes.
    with warnings.catch_warnings():
        # scikit-learn warns if the features have collapsed, or if few rows share a class. Both can happen here.
        warnings.simplefilter("ignore")
        clusters = KMeans(len(centres), init=centres, n_init=1).fit_predict(features)
        return float(adjusted_mutual_info_score(predicted, clusters))


def dev(logits: ArrayLike, labels: ArrayLike, weights: ArrayLike) -> float:
    """Returns DEV, the negative of the target's risk, estimated from importance-weighted held-out source images.

    With each image's cross-entropy `l`, and `η = −Cov(w l, w) / Var(w)`, or 0 if the weights are all equal:

        DEV = −(mean(w l) + η · (mean(w) − 1))

    Args:
        logits: `[rows, classes]`, of held-out source images.
        labels: `[rows]`.
        weights: `[rows]`, from `importance_weights`.

    Example:
        >>> round(dev([[0, 0], [0, 0]], [0, 1], [1, 1]), 4)
        -0.6931

    Reference:
        You et al., "Towards Accurate Model Selection in Deep Unsupervised Domain Adaptation", ICML 2019.
    """
    logits = _matrix("logits", logits)
    labels, weights = _one_per_row("labels", labels, logits), _one_per_row("weights", weights, logits).astype(float)
    if not _finite(logits, weights):
        return np.nan
    weighted = -weights * special.log_softmax(logits, axis=1)[np.arange(len(logits)), labels]
    control = -np.cov(weighted, weights)[0, 1] / weights.var(ddof=1) if weights.var() > 0 else 0.0
    return -float(weighted.mean() + control * (weights.mean() - 1))


def importance_weights(
    source_features: ArrayLike, target_features: ArrayLike, held_out_features: ArrayLike, *, seed: int = 0
) -> np.ndarray:
    """Returns DEV's weight for each held-out source image: `(sources / targets) · P(target | f) / P(source | f)`.

    The probabilities come from the best of nine domain classifiers, with two hidden layers and weight decays from 0.1
    to 1e-5. Each is trained on four fifths of both domains. The last fifth is used for early stopping, and to choose
    the best classifier.

    Args:
        source_features: `[sources, width]`, of images that the model was trained on.
        target_features: `[targets, width]`.
        held_out_features: `[rows, width]`.
        seed: The random seed for the split and the classifiers.

    Returns:
        `[rows]`. They are all 1 if a domain has fewer than 10 rows, which is too few to train a classifier.

    Example:
        >>> importance_weights([[0.0]], [[1.0]], [[0.5], [0.7]]).tolist()
        [1.0, 1.0]
    """
    source, target = _matrix("source_features", source_features), _matrix("target_features", target_features)
    held_out = _matrix("held_out_features", held_out_features)
    if not _finite(source, target, held_out):
        return np.full(len(held_out), np.nan)
    if min(len(source), len(target)) < 10:
        return np.ones(len(held_out))
    features, is_target = np.concatenate([source, target]), np.repeat([0, 1], [len(source), len(target)])
    width = min(features.shape[1], 256)
    options = {"early_stopping": True, "validation_fraction": 0.2, "n_iter_no_change": 2, "max_iter": 100}

    def fitted(decay: float) -> MLPClassifier:
        batch = min(_BATCH_ROWS, len(features) // 2)
        # scikit-learn divides its penalty by the batch's size.
        classifier = MLPClassifier((width, width), alpha=decay * batch, batch_size=batch, random_state=seed, **options)
        return classifier.fit(features.astype(np.float32), is_target)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        best = max(map(fitted, _WEIGHT_DECAYS), key=lambda classifier: classifier.best_validation_score_)
    # The log odds are computed from the layers, because they cannot be recovered from a probability that rounds to 1.
    log_odds = held_out
    for number, (kernel, bias) in enumerate(zip(best.coefs_, best.intercepts_, strict=True)):
        log_odds = (log_odds.clip(min=0) if number else log_odds) @ kernel + bias
    return len(source) / len(target) * np.exp(log_odds[:, 0].clip(max=100))


def _matrix(name: str, values: ArrayLike) -> np.ndarray:
    matrix = np.asarray(values, np.float64)
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"{name} must have shape [rows, columns] and not be empty, but has shape {matrix.shape}.")
    return matrix


def _one_per_row(name: str, values: ArrayLike, matrix: np.ndarray) -> np.ndarray:
    values = np.asarray(values)
    if values.shape != matrix.shape[:1]:
        raise ValueError(f"{name} must have one entry for each of {len(matrix)} rows, but has shape {values.shape}.")
    return values


def _probabilities(logits: ArrayLike) -> np.ndarray:
    logits = _matrix("logits", logits)
    return special.softmax(logits, axis=1) if _finite(logits) else np.full_like(logits, np.nan)


def _finite(*arrays: np.ndarray) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
