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
from uda_jax.methods.dominance import dominant_class, with_strays_returned
from uda_jax.methods.probes import linear_probes, overturned

CANDIDATES = ("source_only", "centred", "consensus", "dominant_class")
_NONE, _CENTRED, _CONSENSUS, _DOMINANT_CLASS = range(4)
_EVIDENCE = ("candidate", "vote_overturns", "centring_overturns", "one_class_dominates")

_VOTE_MAY_OVERTURN = 0.05
_CENTRING_MAY_OVERTURN = 0.5  # Halfway between agreeing with the unadapted network and guessing.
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
        2. If one class dominates the target, the network's predictions are kept, but for that class's strays.
        3. Consensus's vote is taken if it keeps the confident predictions of the centred probe.
        4. The centred probe is taken, blended with the network, if that or the plain probe shares its confident
           predictions.
        5. Otherwise nothing is adapted.

        Centring would remove a dominant class, and the vote would give it the rare images. But if a given prior says
        that a class dominates and the network does not see that, rule 4 applies, since the prior gives the true shift.
        """
        source, target, network = outputs.source.extras, outputs.target.extras, outputs.target.logits
        known, prior = jax.nn.one_hot(outputs.source_labels, self.sizes.num_classes), self.class_prior
        # The chance in drawing stand-ins can look like a change in the class shares.
        probes = linear_probes(source, known, target, prior, cautious=self.sizes.has_stand_ins)
        possible = 0.0 if prior is None else jnp.where(prior > 0, 0, -1e4)[None]
        dominant, dominates, is_seen = dominant_class(
            network + possible, probes, source, known, target, has_prior=prior is not None
        )
        voted, state = self.voted(outputs, self.settings.balance)
        centred = _SHARPNESS * probes.centred + state["names_weight"] * self.names_vote(target) + possible
        by_vote = overturned(centred, voted.argmax(axis=1))
        by_centring = jnp.minimum(*(overturned(centred, it.argmax(axis=1)) for it in (network, probes.plain)))
        rules = {
            _NONE: state["trust"] == 0,
            _DOMINANT_CLASS: dominates & is_seen,
            _CONSENSUS: ~dominates & (by_vote <= _VOTE_MAY_OVERTURN),
            _CENTRED: dominates | (by_centring <= _CENTRING_MAY_OVERTURN),
        }
        candidate = jnp.select([*rules.values()], [*rules], _NONE)

        unadapted = jax.nn.softmax(network + possible)
        blended = (2 * jax.nn.softmax(centred) + unadapted) / 3
        # The vote is nearly certain of every image. The blend lets the other two overrule it where they are sure.
        voted = (2 * voted + 3 * blended) / 5
        guesses = [unadapted, blended, voted, with_strays_returned(unadapted, dominant, source, known, target)]
        evidence = dict(zip(_EVIDENCE, jnp.array([candidate, by_vote, by_centring, dominates], float), strict=True))
        # Training on stand-ins alone would change the model. Its own labels for the target keep it as it is.
        trust = jnp.where(candidate == _NONE, self.sizes.has_stand_ins, state["trust"])
        state |= {"trust": trust, "evidence": evidence}
        return jnp.stack(guesses)[candidate], state

    def describe_round(self) -> RoundSummary:
        summary = super().describe_round()
        return summary._replace(figures=summary.figures | self.evidence.value)

    @classmethod
    def explain_choice(cls, figures: Mapping[str, float]) -> dict[str, Any] | None:
        if "candidate" not in figures:
            return None
        candidate, *evidence = (figures[name] for name in _EVIDENCE)
        reason = _reason(int(candidate), *evidence)
        if figures.get("names_weight") and candidate in (_CENTRED, _CONSENSUS):
            reason += " The class names voted too, because they classify the source well."
        shown = {name: figures[name] for name in (*_EVIDENCE[1:], "trust", "names_weight") if name in figures}
        return {"candidate": CANDIDATES[int(candidate)], "reason": reason, "evidence": shown}


def _reason(candidate: int, by_vote: float, by_centring: float, dominated: float) -> str:
    vote = f"the confident predictions of a linear classifier (disagreement {by_vote:.2f}, limit {_VOTE_MAY_OVERTURN})."
    start = f"The target's clusters do not follow the classes: voting on them contradicts {vote}"
    if candidate == _DOMINANT_CLASS:
        return (
            "One class seems to dominate the target. So the unadapted model's predictions were kept, except that "
            "images inside that class's cluster were given to it."
        )
    if candidate == _CONSENSUS:
        return f"The target's clusters follow the classes: voting on them keeps {vote}"
    if candidate == _CENTRED:
        start = "The prior says that one class dominates the target." if dominated else start
        return f"{start} So only the mean shift between the domains was removed."
    if not dominated and by_vote > _VOTE_MAY_OVERTURN and by_centring > _CENTRING_MAY_OVERTURN:
        return (
            f"{start} Removing the mean shift contradicts the unadapted models too (disagreement {by_centring:.2f}, "
            f"limit {_CENTRING_MAY_OVERTURN}). So nothing was adapted."
        )
    return "The features of the two domains already overlap, so there is no shift to adapt to."
