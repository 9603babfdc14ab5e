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
from uda_jax.methods.probes import linear_probes, overturned

CANDIDATES = ("source_only", "centred", "consensus")
_NONE, _CENTRED, _CONSENSUS = range(3)
_EVIDENCE = ("candidate", "vote_overturns", "centring_overturns")

_VOTE_MAY_OVERTURN = 0.05
_CENTRING_MAY_OVERTURN = 0.5  # Halfway between agreeing with the unadapted network and guessing.
_SHARPNESS = 10.0  # It turns a probe's scores into logits.


class Auto(Consensus):
    section = "consensus"

    def setup(self) -> None:
        super().setup()
        self.evidence = self.variable(STATE, "evidence", lambda: {name: jnp.zeros(()) for name in _EVIDENCE})

    def labelled(self, outputs: DomainOutputs) -> tuple[jax.Array, dict[str, Any]]:
        """Returns the chosen candidate's probabilities for the target, and the new state. The first true rule wins:

        1. If the domains' features already mix, nothing is adapted.
        2. Consensus's vote is taken if it keeps the confident predictions of the centred probe.
        3. The centred probe is taken, blended with the network, if the network shares its confident predictions.
        4. Otherwise nothing is adapted.
        """
        voted, state = super().labelled(outputs)
        known = jax.nn.one_hot(outputs.source_labels, self.sizes.num_classes)
        scores = linear_probes(outputs.source.extras, known, outputs.target.extras, self.class_prior).centred
        logits = _SHARPNESS * scores + state["names_weight"] * self.names_vote(outputs.target.extras)
        by_vote, by_centring = (overturned(logits, it.argmax(axis=1)) for it in (voted, outputs.target.logits))
        rules = [state["trust"] == 0, by_vote <= _VOTE_MAY_OVERTURN, by_centring <= _CENTRING_MAY_OVERTURN]
        candidate = jnp.select(rules, [_NONE, _CONSENSUS, _CENTRED], _NONE)

        blended = (2 * jax.nn.softmax(logits) + jax.nn.softmax(outputs.target.logits)) / 3
        evidence = dict(zip(_EVIDENCE, (jnp.float32(candidate), by_vote, by_centring), strict=True))
        state |= {"trust": jnp.where(candidate == _NONE, 0, state["trust"]), "evidence": evidence}
        return jnp.where(candidate == _CONSENSUS, voted, blended), state

    def describe_round(self) -> RoundSummary:
        summary = super().describe_round()
        return summary._replace(figures=summary.figures | self.evidence.value)

    @classmethod
    def explain_choice(cls, figures: Mapping[str, float]) -> dict[str, Any] | None:
        if "candidate" not in figures:
            return None
        candidate, by_vote, by_centring = (figures[name] for name in _EVIDENCE)
        clusters = (
            "The target's clusters do not follow the classes: voting on them contradicts the confident predictions of "
            f"a linear classifier (disagreement {by_vote:.2f}, limit {_VOTE_MAY_OVERTURN})."
        )
        if candidate == _CONSENSUS:
            reason = (
                "The target's clusters follow the classes: voting on them keeps the confident predictions of a linear "
                f"classifier (disagreement {by_vote:.2f}, limit {_VOTE_MAY_OVERTURN})."
            )
        elif candidate == _CENTRED:
            reason = f"{clusters} So only the mean shift between the domains was removed."
        elif by_vote > _VOTE_MAY_OVERTURN and by_centring > _CENTRING_MAY_OVERTURN:
            reason = (
                f"{clusters} Removing the mean shift contradicts the unadapted model too (disagreement "
                f"{by_centring:.2f}, limit {_CENTRING_MAY_OVERTURN}). So nothing was adapted."
            )
        else:
            reason = "The features of the two domains already overlap, so there is no shift to adapt to."
        if figures.get("names_weight") and candidate != _NONE:
            reason += " The class names voted too, because they classify the source well."
        evidence = {name: figures[name] for name in (*_EVIDENCE[1:], "trust", "names_weight") if name in figures}
        return {"candidate": CANDIDATES[int(candidate)], "reason": reason, "evidence": evidence}
