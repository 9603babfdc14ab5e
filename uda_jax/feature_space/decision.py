"""Says in words what the vote did, by comparing its labels with those of two simpler classifiers."""

from typing import NamedTuple

from uda_jax.feature_space.arrays import Array
from uda_jax.feature_space.class_names import Names
from uda_jax.feature_space.vote import Prepared, Voted

_FEW = 0.02


class Decision(NamedTuple):
    """How the target was adapted to.

    Attributes:
        candidate: The simplest of `source_only`, `dominant_class`, `centred` and `consensus` that describes the result,
            or `labels` if the user's labels have overruled them all.
        reason: The same in sentences.
        evidence: The figures from which that follows.
    """

    candidate: str
    reason: str
    evidence: dict[str, float]


def decision_of(prepared: Prepared, voted: Voted, predicted: Array, names: Names | None) -> Decision:
    probes = prepared.plain_scores, prepared.centred_scores(voted.excess)
    by_adapting, by_clusters = (float((scores.argmax(axis=1) != predicted).mean()) for scores in probes)
    evidence = {"changed_by_adapting": by_adapting, "changed_by_clusters": by_clusters, "match": float(voted.match)}
    if names:
        evidence["names_weight"] = float(names.weight)
    if by_adapting <= _FEW:
        reason = (
            "A linear classifier that knows only the source predicts nearly the same, so there was little to adapt to."
        )
        return Decision("source_only", reason, evidence)
    if voted.keeps_shares:
        reason = (
            "Other class shares seem to explain much of the difference between the domains, as when one class "
            "dominates the target. So the shares that an unadapted classifier predicts were kept."
        )
        return Decision("dominant_class", reason, evidence)
    if by_clusters <= _FEW:
        return Decision(
            "centred", "Removing the mean shift between the domains made nearly all of the change.", evidence
        )
    reason = (
        "The mean shift between the domains was removed. Then similar target images voted on each other's labels, "
        f"which changed {by_clusters:.0%} of them."
    )
    if names and names.weight:
        reason += " The class names voted too, because they classify the source well."
    return Decision("consensus", reason, evidence)


def with_labels(decision: Decision, weights: Array, changed: float) -> Decision:
    """`weights` say how far the vote and the unadapted classifier counted, in the light of the user's labels."""
    adapted, unadapted = map(float, weights)
    evidence = decision.evidence | {
        "changed_by_labels": changed,
        "adapted_weight": adapted,
        "unadapted_weight": unadapted,
    }
    effect = f"Your labels changed {changed:.0%} of the predictions."
    if adapted + unadapted < 0.25:
        return Decision(
            "labels", f"The source says little that your labels bear out, so they decide. {effect}", evidence
        )
    if unadapted > adapted:
        reason = f"A classifier that knows only the source fits your labels better than the adapted one. {effect}"
        return Decision("source_only", reason, evidence)
    return Decision(decision.candidate, f"{decision.reason} {effect}", evidence)
