"""Linear classifiers on a backbone's features. Unlike Consensus's vote, they do not assume that classes are clusters.

`auto` uses them as candidates and as witnesses, and the `harm` warning uses them as witnesses. The notation is that of
voting.py, but here `s_i` and `t_j` are the backbone's own features, scaled to length 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from uda_jax.losses.rows import directions
from uda_jax.methods.voting import within_class_covariance

SIGNIFICANT = 1.0  # By Akaike's criterion, one more parameter must add this much to the log-likelihood.

_MOST_WIDTH = 2048  # Wider features are projected at random onto this many dimensions.
_RIDGE, _SHRINKAGE, _TINY = 1.0, 0.5, 1e-9


class Probes(NamedTuple):
    """The scores `[targets, classes]` of a ridge regression on the source. They are near 1 for a certain class."""

    plain: jax.Array  # For the target's features as they are.
    centred: jax.Array  # For the target's features less the shift between the domains.
    shares: jax.Array  # `[classes]`, the target's class shares that the shift was computed with.
    support: jax.Array  # How strongly the means speak for other shares than the source's. See `estimated_shares`.


def linear_probes(
    source: jax.Array, known: jax.Array, target: jax.Array, prior: ArrayLike | None = None, *, cautious: bool = False
) -> Probes:
    """Fits a ridge regression to the source's one-hot labels `known`, and applies it to the target in two ways.

    With `s̄`, `t̄` and `ȳ` the means over all images, and `μ_k` the source's mean of class `k`:

        W = argmin_W Σ_i ‖Wᵀ unit(s_i − s̄) + ȳ − y_i‖² + _RIDGE · ‖W‖²
        plain_j = Wᵀ unit(t_j − s̄) + ȳ
        centred_j = Wᵀ unit(t_j − δ − s̄) + ȳ,    δ = t̄ − Σ_k π_k μ_k

    `π` is `prior`, or else comes from `estimated_shares`. If it equals `ȳ`, each domain is centred on its own mean.
    With `cautious`, `π` is `ȳ` unless the estimate is significant.
    """
    source, target = _narrowed(source), _narrowed(target)
    middle, frequencies = source.mean(axis=0, keepdims=True), known.mean(axis=0, keepdims=True)
    rows = directions(source - middle)
    weights = jnp.linalg.solve(rows.T @ rows + _RIDGE * jnp.eye(rows.shape[1]), rows.T @ (known - frequencies))
    shares, support = estimated_shares(source, known, target) if prior is None else (jnp.asarray(prior), jnp.zeros(()))
    if cautious and prior is None:
        shares = jnp.where(support > SIGNIFICANT, shares, frequencies[0])
    shift = target.mean(axis=0, keepdims=True) - shares[None] @ _class_means(source, known)
    plain, centred = (directions(it - middle) @ weights + frequencies for it in (target, target - shift))
    return Probes(plain, centred, shares, support)


def estimated_shares(source: jax.Array, known: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Estimates the target's class shares from the difference `D` between the two domains' means.

    Other class shares can move the mean only within the span of the class means, but a domain shift moves it in any
    direction. So the part of `D` outside that span shows how large a part inside it the domain shift explains. Only the
    rest is put down to the shares. After whitening with the within-class covariance, the model is:

        D = δ + Mᵀ (π − ȳ),    δ ~ N(0, σ² I),    π − ȳ ~ N(0, τ² I)

    The rows of `M` are the centred class means. `σ²` is the mean square of `D` outside their span, and `τ²` has the
    greatest likelihood on a grid. It returns the posterior mean of `π`, without its negative entries, and the logarithm
    of the ratio between that likelihood and the one for `τ² = 0`.
    """
    classes, width = known.shape[1], source.shape[1]
    scatter = within_class_covariance(source, known)
    root = jnp.linalg.cholesky(scatter + (_SHRINKAGE * jnp.trace(scatter) / width).clip(min=1e-6) * jnp.eye(width))
    whitening = solve_triangular(root, jnp.eye(width), lower=True).T
    means, difference = _class_means(source, known), (target.mean(axis=0) - source.mean(axis=0)) @ whitening
    left, lengths, axes = jnp.linalg.svd((means - means.mean(axis=0, keepdims=True)) @ whitening, full_matrices=False)
    left, lengths, inside = left[:, : classes - 1], lengths[: classes - 1], axes[: classes - 1] @ difference

    # The shrinkage leaves the weakest dimensions below unit variance, so fewer than `width` of them count.
    whitened = whitening.T @ scatter @ whitening
    dimensions = jnp.trace(whitened) ** 2 / (jnp.sum(whitened**2) + _TINY) * (1 - len(inside) / width)
    of_shift = ((difference @ difference - inside @ inside) / dimensions.clip(min=1)).clip(min=_TINY)

    grid = jnp.append(0, jnp.geomspace(1e-3, 1, 30)) / classes
    variances = of_shift + jnp.outer(grid, lengths**2)
    likelihoods = -jnp.sum(jnp.log(variances) + inside[None] ** 2 / variances, axis=1) / 2
    best = likelihoods.argmax()
    shares = (known.mean(axis=0) + left @ (grid[best] * lengths / variances[best] * inside)).clip(min=0)
    return shares / shares.sum(), likelihoods[best] - likelihoods[0]


def overturned(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns how many of a classifier's confident predictions `labels` contradict, where guessing would give 1.

    The confident predictions are the half with the widest margin between the two best `scores`. Good adaptation
    changes the uncertain half. Labels that also contradict the confident half follow something other than the classes.
    """
    classes = scores.shape[1]
    if classes == 1:
        return jnp.zeros(())
    share = jnp.mean(scores.argmax(axis=1) != labels, where=margins(scores) >= jnp.median(margins(scores)))
    return share / (1 - 1 / classes)


def margins(scores: jax.Array) -> jax.Array:
    """The difference between each row's two best scores."""
    best = jax.lax.top_k(scores, min(2, scores.shape[1]))[0]
    return best[:, 0] - best[:, -1]


def reverse_validation(source: jax.Array, known: jax.Array, target: jax.Array) -> jax.Array:
    """Labels the target with the centred probe, fits a probe to those labels, and returns its accuracy on the source.

    The accuracy is high only if the features tell the classes apart in the same way in both domains (Zhong et al., ECML
    PKDD 2010).
    """
    guessed = jax.nn.one_hot(linear_probes(source, known, target).centred.argmax(axis=1), known.shape[1])
    back = linear_probes(target, guessed, source, known.mean(axis=0)).centred
    return jnp.mean(back.argmax(axis=1) == known.argmax(axis=1))


def _class_means(source: jax.Array, known: jax.Array) -> jax.Array:
    return known.T @ source / known.sum(axis=0)[:, None].clip(min=1)


def _narrowed(features: jax.Array) -> jax.Array:
    if features.shape[1] > _MOST_WIDTH:
        features = features @ jax.random.normal(jax.random.key(0), (features.shape[1], _MOST_WIDTH))
    return directions(features)
