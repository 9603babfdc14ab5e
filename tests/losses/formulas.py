"""Each loss as plain NumPy loops over unpadded rows, under the name that it has in `uda_jax.losses`.

The tests differentiate these by a complex step: add `ih` to an input, and the result's imaginary part is `h` times the
derivative. So `.real` holds a value constant, and comparisons look at real parts.
"""

import itertools

import numpy as np

SCALES = (0.125, 0.25, 0.5, 1, 2)


def softmax(row):
    return np.exp(row) / np.exp(row).sum()


def h(p):
    return -np.sum(p * np.log(p))


def js(a, b):
    p, q = softmax(a), softmax(b)
    return h((p + q) / 2) - (h(p) + h(q)) / 2


def absolute(x):
    return x * np.sign(x.real)


def distance(a, b):
    return np.sum((a - b) ** 2)


def mean_distance(*batches):
    return np.mean([distance(a, b) for a, b in itertools.product(np.concatenate(batches), repeat=2)]).real


def gaussians(a, b, scales, bandwidth):
    return sum(np.exp(-distance(a, b) / (2 * scale * bandwidth)) for scale in scales)


def squared_singular_values(matrix):
    return np.sort(np.linalg.eigvals(matrix.T @ matrix))


def squared_mmd(source, target, k, estimator):
    if estimator == "linear":
        neighbours = [(i, (i + 1) % len(source)) for i in range(len(source))]
        s, t = source, target
        return np.mean([k(s[i], s[j]) + k(t[i], t[j]) - k(s[i], t[j]) - k(s[j], t[i]) for i, j in neighbours])
    within = sum(np.mean([k(a, b) for a, b in itertools.permutations(rows, 2)]) for rows in (source, target))
    return within - 2 * np.mean([k(a, b) for a in source for b in target])


def maximum_mean_discrepancy(source_features, target_features, scales=SCALES, bandwidth=None, estimator="quadratic"):
    used = min(len(source_features), len(target_features)) if estimator == "linear" else None
    source, target = source_features[:used], target_features[:used]
    bandwidth = bandwidth or mean_distance(source, target)
    return squared_mmd(source, target, lambda a, b: gaussians(a, b, scales, bandwidth), estimator)


def joint_maximum_mean_discrepancy(
    source_features,
    source_logits,
    target_features,
    target_logits,
    scales=SCALES,
    probability_width=0.92,
    estimator="quadratic",
):
    used = min(len(source_features), len(target_features)) if estimator == "linear" else None
    bandwidth = mean_distance(source_features[:used], target_features[:used])

    def kernel(a, b):
        of_probabilities = np.exp(-distance(softmax(a[1]), softmax(b[1])) / (2 * probability_width**2))
        return gaussians(a[0], b[0], scales, bandwidth) * of_probabilities

    source = list(zip(source_features, source_logits, strict=True))
    target = list(zip(target_features, target_logits, strict=True))
    return squared_mmd(source[:used], target[:used], kernel, estimator)


def correction_discrepancy(rows, corrected_rows, labels, subsets, scales=SCALES, bandwidth=None):
    bandwidth = bandwidth or mean_distance(rows, corrected_rows)

    def inner(first, second):
        return np.mean([gaussians(a, b, scales, bandwidth) for a in first for b in second])

    sets = [(rows[labels == k], corrected_rows[subset]) for k, subset in enumerate(subsets)]
    return sum(inner(a, a) + inner(b, b) - 2 * inner(a, b) for a, b in sets if len(a) and len(b)) / 2 / len(subsets)


def mean_discrepancy(source_features, target_features):
    return distance(sum(source_features) / len(source_features), sum(target_features) / len(target_features))


def correlation_alignment(source_features, target_features):
    def covariance(rows):
        return sum(np.outer(row, row) for row in rows - rows.mean(axis=0)) / (len(rows) - 1)

    return distance(covariance(source_features), covariance(target_features)) / (4 * source_features.shape[1] ** 2)


def batch_spectral_penalty(source_features, target_features):
    return squared_singular_values(source_features)[-1] + squared_singular_values(target_features)[-1]


def batch_nuclear_norm(logits, prior=1):
    scaled = np.array([softmax(row) * np.sqrt(prior / np.mean(prior)) for row in logits])
    return np.sum(np.sqrt(squared_singular_values(scaled))) / len(logits)


def js_divergence(logits_p, logits_q):
    return np.array([js(a, b) for a, b in zip(logits_p, logits_q, strict=True)])


def prediction_distribution_discrepancy(source_logits, source_labels, target_logits):
    source = list(zip(source_logits, source_labels, strict=True))
    target = [(row, row.real.argmax()) for row in target_logits if softmax(row.real).max() >= 0.8]
    return tuple(
        100 * np.mean([js(a / 10, b / 10) for (a, label), (b, other) in pairs if label == other])
        for pairs in (itertools.combinations(source, 2), itertools.product(source, target))
    )


def mutual_information(logits, prior=None):
    mean = np.mean([softmax(row) for row in logits], axis=0)
    if prior is None:
        return h(mean) - entropy(logits)
    return h(prior / prior.sum()) - np.sum(mean * np.log(mean * prior.sum() / prior)) - entropy(logits)


def entropy(logits, weights=1):
    return np.mean(weights * np.array([h(softmax(row)) for row in logits]))


def certainty(logits):
    return np.array([np.exp(-h(softmax(row))) for row in logits])


def class_imbalance(logits, prior=None):
    return -np.average(np.log(sum(softmax(row) for row in logits) / len(logits) + 1e-6), weights=prior)


def minimum_class_confusion(logits, prior=None):
    confusion = sum((1 + np.exp(-h(p.real))) * np.outer(p, p) for p in map(softmax, logits / 2.5))
    return np.average([np.delete(row, j).sum() / row.sum() for j, row in enumerate(confusion)], weights=prior)


def margin_disparity_discrepancy(source_logits, source_aux_logits, target_logits, target_aux_logits, offset=1e-6):
    def agreements(main, aux):
        return [softmax(b)[a.real.argmax()] for a, b in zip(main, aux, strict=True)]

    source = np.mean([-np.log(p) for p in agreements(source_logits, source_aux_logits)])
    return 4 * source + np.mean(
        [-np.log(1 - p + offset) if p.real > offset else 0 for p in agreements(target_logits, target_aux_logits)]
    )


def classifier_discrepancy(first_logits, second_logits):
    return np.mean([absolute(softmax(a) - softmax(b)) for a, b in zip(first_logits, second_logits, strict=True)])


def weight_overlap(first_kernel, second_kernel):
    return sum(absolute(np.sum(a * b)) for a in first_kernel for b in second_kernel) / len(first_kernel)


def multilinear_map(features, probabilities, projections=None):
    rows = zip(features, probabilities, strict=True)
    if projections is None:
        return np.array([np.concatenate([share * f for share in p]) for f, p in rows])
    return np.array([(f @ projections[0]) * (p @ projections[1]) for f, p in rows]) / np.sqrt(projections[0].shape[1])


def domain_cross_entropy(source_scores, target_scores, source_weights=1, target_weights=1):
    def mean(probabilities, weights):
        weights = weights * np.ones(len(probabilities))
        return sum(-w * np.mean(np.log(p)) for p, w in zip(probabilities, weights, strict=True)) / weights.sum().real

    source, target = 1 / (1 + np.exp(-source_scores)), 1 / (1 + np.exp(-target_scores))
    return (mean(source, source_weights) + mean(1 - target, target_weights)) / 2


def symmetric_classification(source_logits, source_labels, target_logits):
    k = source_logits.shape[1] // 2
    source = zip(source_logits, source_labels, strict=True)
    task = np.mean([-np.log(softmax(row[:k])[y]) - np.log(softmax(row[k:])[y]) for row, y in source])
    log_a = np.mean([np.log(softmax(row)[:k].sum()) for row in source_logits])
    log_b = np.mean([np.log(softmax(row)[k:].sum()) for row in target_logits])
    return task, -log_a - log_b


def symmetric_confusion(source_logits, source_labels, target_logits):
    k = source_logits.shape[1] // 2
    source, target = [softmax(row) for row in source_logits], [softmax(row) for row in target_logits]
    return (
        -np.mean([np.log(p[y]) + np.log(p[k + y]) for p, y in zip(source, source_labels, strict=True)]) / 2,
        -np.mean([np.log(p[:k].sum()) + np.log(p[k:].sum()) for p in target]) / 2,
        np.mean([h(p[:k] + p[k:]) for p in target]),
    )


def discriminative_clustering(vectors, labels, margin=30.0):
    total = 0
    for i, j in itertools.product(range(len(vectors)), repeat=2):
        delta = distance(vectors[i], vectors[j]) / vectors.shape[1]
        if labels[i] == labels[j]:
            total += delta
        elif delta.real < margin:
            total += margin - delta
    return total / len(vectors) ** 2


def prototype_alignment(source_prototypes, target_prototypes, reduction="sum"):
    total = sum(distance(a, b) for a, b in zip(source_prototypes, target_prototypes, strict=True))
    return total if reduction == "sum" else total / source_prototypes.size
