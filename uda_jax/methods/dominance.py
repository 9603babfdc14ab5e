"""A target that is nearly all one class. Its rare images are often the point, so `auto` changes little there."""

import jax
import jax.numpy as jnp

from uda_jax.losses.rows import directions
from uda_jax.methods.consensus import DOMINANT, leads
from uda_jax.methods.probes import Probes

_OVERWHELMING = 0.75
_SIGNIFICANT = 1.0  # By Akaike's criterion, one more parameter must add this much to the log-likelihood.
_EDGE, _MAY_LEAK = 0.05, 0.05


def dominant_class(
    logits: jax.Array, probes: Probes, in_source: jax.Array, has_prior: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the leading class, whether it dominates the target, and whether the network's predictions show that.

    A shift can also make a network favour one class. So without a prior, the estimated shares must agree and be
    significant, unless the lead is overwhelming.
    """
    predicted = leads(jax.nn.one_hot(logits.argmax(axis=1), logits.shape[1]).mean(axis=0), in_source)
    expected = leads(probes.shares, in_source) if has_prior else predicted
    leader = expected.argmax()
    confirmed = (probes.shares[leader] >= 1.5 * in_source[leader]) & (probes.support > _SIGNIFICANT)
    dominates = expected[leader] >= jnp.where(has_prior | confirmed, DOMINANT, _OVERWHELMING)
    return leader, dominates, predicted[leader] >= DOMINANT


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
