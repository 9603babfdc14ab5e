"""A target that is nearly all one class. Its rare images are often the point, so `auto` changes little there."""

import jax
import jax.numpy as jnp

from uda_jax.losses.rows import directions
from uda_jax.methods.consensus import DOMINANT, leads
from uda_jax.methods.probes import SIGNIFICANT, Probes, linear_probes, margins

_CLEARLY, _DECISIVE = 1.5, 0.7
_EDGE, _MAY_LEAK = 0.05, 0.05


def dominant_class(
    logits: jax.Array, probes: Probes, source: jax.Array, known: jax.Array, target: jax.Array, *, has_prior: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the leading class, whether it dominates the target, and whether the network's predictions show that.

    A shift can also make a network favour one class. So without a prior, the probe must confirm it: either its
    estimated shares agree and are significant, or it is clearly more decisive if it is centred by the predicted shares.
    Neither counts if the probe is decisive with the source's shares, since centring a single class leaves only noise.
    """
    shares, in_source = jax.nn.one_hot(logits.argmax(axis=1), logits.shape[1]).mean(axis=0), known.mean(axis=0)
    expected = leads(probes.shares if has_prior else shares, in_source)
    leader = expected.argmax()
    by_means = (probes.shares[leader] >= _CLEARLY * in_source[leader]) & (probes.support > SIGNIFICANT)
    even, uneven = (margins(linear_probes(source, known, target, it).centred).mean() for it in (in_source, shares))
    confirmed = has_prior | ((even < _DECISIVE) & (by_means | (uneven > _CLEARLY * margins(probes.centred).mean())))
    return leader, confirmed & (expected[leader] >= DOMINANT), leads(shares, in_source)[leader] >= DOMINANT


def with_strays_returned(
    guess: jax.Array, dominant: jax.Array, source: jax.Array, known: jax.Array, target: jax.Array
) -> jax.Array:
    """Gives the `dominant` class the images that lie inside its cluster, though `guess` has another class for them.

    The cluster's edge is the cosine to its centre that 95% of its members reach. A class keeps all its images if, in
    the source, more than 5% of them lie inside the dominant class's cluster: then the cluster proves nothing.
    """
    middle, predicted = directions(source).mean(axis=0, keepdims=True), guess.argmax(axis=1)

    def is_inside(features: jax.Array, is_member: jax.Array) -> jax.Array:
        rows = directions(directions(features) - middle)
        cosines = rows @ (is_member.astype(rows.dtype) @ rows)
        return cosines >= jnp.nanquantile(jnp.where(is_member, cosines, jnp.nan), _EDGE)

    leaks = is_inside(source, known[:, dominant] > 0).astype(known.dtype) @ known / known.sum(axis=0).clip(min=1)
    strays = is_inside(target, predicted == dominant) & (leaks[predicted] <= _MAY_LEAK)
    return jnp.where(strays[:, None], jax.nn.one_hot(dominant, guess.shape[1])[None], guess)
