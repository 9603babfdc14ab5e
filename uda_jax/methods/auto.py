"""`auto` chooses, without target labels, between Consensus, a linear classifier on centred features, and no adaptation.

Each way of adapting rests on an assumption. Consensus assumes that the classes are the target's main clusters. Centring
assumes that the shift moves all classes alike. When an assumption fails, the result contradicts even the confident
predictions of a classifier that does not make it, which `probes.overturned` measures.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from uda_jax.methods.base import STATE, DomainOutputs, RoundSummary
from uda_jax.methods.consensus import Consensus
from uda_jax.methods.probes import Probes, linear_probes, overturned

CANDIDATES = ("source_only", "centred", "consensus")
_NONE, _CENTRED, _CONSENSUS = range(3)
_EVIDENCE = ("candidate", "vote_overturns", "centring_overturns", "one_class_dominates")

_VOTE_MAY_OVERTURN = 0.05
_CENTRING_MAY_OVERTURN = 0.5  # Halfway between agreeing with the unadapted network and guessing.
# A class dominates the target if its predicted share has gone this far from its share of the source towards 1.
_DOMINANT = 0.4
_SIGNIFICANT = 1.0  # By Akaike's criterion, one more parameter must add this much to the log-likelihood.
_SHARPNESS = 10.0  # It turns a probe's scores into logits.


class Auto(Consensus):
    section = "consensus"
    starts_as_baseline = True  # So if it adapts nothing, it gives the model that `source_only` would.

    def setup(self) -> None:
        super().setup()
        self.evidence = self.variable(STATE, "evidence", lambda: {name: jnp.zeros(()) for name in _EVIDENCE})

    def labelled(self, outputs: DomainOutputs) -> tuple[jax.Array, dict[str, Any]]:
        """Returns the chosen candidate's probabilities for the target, and the new state. The first true rule wins:

        1. If the domains' features already mix, nothing is adapted.
        2. Consensus's vote is taken if it keeps the confident predictions of the centred probe.
        3. The centred probe is taken, blended with the network, if that or the plain probe shares its confident
           predictions.
        4. Otherwise nothing is adapted.

        If one class dominates the target, centring would remove that class. Then rule 2 compares the vote with the
        network, rule 3 is skipped, and the vote does not balance the classes.
        """
        known, network = jax.nn.one_hot(outputs.source_labels, self.sizes.num_classes), outputs.target.logits
        probes = linear_probes(outputs.source.extras, known, outputs.target.extras, self.class_prior)
        dominated = _one_class_dominates(network, probes, known.mean(axis=0))
        voted, state = self.voted(outputs, jnp.where(dominated, 0, self.settings.balance))
        centred = _SHARPNESS * probes.centred + state["names_weight"] * self.names_vote(outputs.target.extras)
        by_vote = overturned(jnp.where(dominated, network, centred), voted.argmax(axis=1))
        by_centring = jnp.minimum(*(overturned(centred, it.argmax(axis=1)) for it in (network, probes.plain)))
        rules = state["trust"] == 0, by_vote <= _VOTE_MAY_OVERTURN, ~dominated & (by_centring <= _CENTRING_MAY_OVERTURN)
        candidate = jnp.select(rules, [_NONE, _CONSENSUS, _CENTRED], _NONE)

        blended = (2 * jax.nn.softmax(centred) + jax.nn.softmax(network)) / 3
        # The vote is nearly certain of every image. The blend lets the other two overrule it where they are sure.
        voted = jnp.where(dominated, voted, (2 * voted + 3 * blended) / 5)
        evidence = dict(zip(_EVIDENCE, jnp.array([candidate, by_vote, by_centring, dominated], float), strict=True))
        state |= {"trust": jnp.where(candidate == _NONE, 0, state["trust"]), "evidence": evidence}
        return jnp.where(candidate == _CONSENSUS, voted, blended), state

    def describe_round(self) -> RoundSummary:
        summary = super().describe_round()
        return summary._replace(figures=summary.figures | self.evidence.value)

    @classmethod
    def explain_choice(cls, figures: Mapping[str, float]) -> dict[str, Any] | None:
        if "candidate" not in figures:
            return None
        candidate, *evidence = (figures[name] for name in _EVIDENCE)
        reason = _reason(int(candidate), *evidence)
        if figures.get("names_weight") and candidate != _NONE:
            reason += " The class names voted too, because they classify the source well."
        shown = {name: figures[name] for name in (*_EVIDENCE[1:], "trust", "names_weight") if name in figures}
        return {"candidate": CANDIDATES[int(candidate)], "reason": reason, "evidence": shown}


def _one_class_dominates(logits: jax.Array, probes: Probes, in_source: jax.Array) -> jax.Array:
    """A shift can also make a network favour one class, so the estimated shares must agree, and be significant."""
    predicted = jax.nn.one_hot(logits.argmax(axis=1), logits.shape[1]).mean(axis=0)
    favoured = predicted >= in_source + _DOMINANT * (1 - in_source)
    return jnp.any(favoured & (probes.shares >= 1.5 * in_source)) & (probes.support > _SIGNIFICANT)


def _reason(candidate: int, by_vote: float, by_centring: float, dominated: float) -> str:
    witness = "the unadapted model" if dominated else "a linear classifier"
    start = "One class seems to dominate the target. " if dominated else ""
    vote = f"the confident predictions of {witness} (disagreement {by_vote:.2f}, limit {_VOTE_MAY_OVERTURN})."
    if candidate == _CONSENSUS:
        return f"{start}The target's clusters follow the classes: voting on them keeps {vote}"
    start += f"The target's clusters do not follow the classes: voting on them contradicts {vote}"
    if candidate == _CENTRED:
        return f"{start} So only the mean shift between the domains was removed."
    if by_vote > _VOTE_MAY_OVERTURN and dominated:
        return f"{start} So nothing was adapted."
    if by_vote > _VOTE_MAY_OVERTURN and by_centring > _CENTRING_MAY_OVERTURN:
        return (
            f"{start} Removing the mean shift contradicts the unadapted models too (disagreement {by_centring:.2f}, "
            f"limit {_CENTRING_MAY_OVERTURN}). So nothing was adapted."
        )
    return "The features of the two domains already overlap, so there is no shift to adapt to."
