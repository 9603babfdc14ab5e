"""Signs that a run went wrong, found without target labels and put in plain words."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from uda_jax.evaluation.validation import Sample

SOURCE_ACCURACY = "source_accuracy"
CONFIDENT_SHARE = "target_confident_share"
MAIN_CLASSES = "target_main_classes"
EVENNESS = "target_evenness"

CONFIDENT = 0.8  # SCDA's threshold.
_MOST = 0.9  # The share of the predictions that the main classes take.
_ALMOST_NONE = 0.05
_FALL = 0.1
_NARROWING = 0.8  # Of the evenness that the run had before.
_UNEVEN, _VERY_UNEVEN = 0.8, 0.6

Record = Mapping[str, float]


def vital_signs(sample: Sample) -> dict[str, float]:
    """What an evaluation logs, for `warnings_of` to read."""
    logits = sample.target.logits
    counts = np.sort(np.bincount(logits.argmax(axis=1), minlength=logits.shape[1]))[::-1]
    # A small sample of equally frequent classes looks uneven too, by about this much (Miller and Madow).
    spread = special.entr(counts / len(logits)).sum() + (len(counts) - 1) / (2 * len(logits))
    return {
        SOURCE_ACCURACY: float(np.mean(sample.source.logits.argmax(axis=1) == sample.source_labels)),
        CONFIDENT_SHARE: float(np.mean(special.softmax(logits, axis=1).max(axis=1) >= CONFIDENT)),
        MAIN_CLASSES: int(np.searchsorted(np.cumsum(counts), _MOST * len(logits))) + 1,
        EVENNESS: min(1.0, float(np.exp(spread)) / len(counts)),
    }


def ends_badly(records: Sequence[Record], num_classes: int, num_targets: int) -> bool:
    """Whether the last evaluation shows a collapse, or a fall in source accuracy."""
    at_the_end = warnings_of(records, int(records[-1]["step"]), num_classes, num_targets, ())
    return any(warning["kind"] in ("collapse", "source_accuracy") for warning in at_the_end)


def warnings_of(
    records: Sequence[Record], selected_step: int, num_classes: int, num_targets: int, balancing: Sequence[str]
) -> list[dict[str, str]]:
    """Each has a `kind` and a `message`. `balancing` names the run's methods that assume equally frequent classes."""
    evaluations = [record for record in records if MAIN_CLASSES in record]
    last, selected = evaluations[-1], next(record for record in evaluations if record["step"] == selected_step)
    kept = "" if selected is last else f" The model that is kept is from step {selected_step}."

    def collapsed(record: Record) -> bool:
        widest = max(each[EVENNESS] for each in evaluations if each["step"] <= record["step"])
        few = num_targets > 1 and record[MAIN_CLASSES] <= max(1, min(num_classes, num_targets) // 4)
        return few or record[EVENNESS] < _NARROWING * widest

    found = {}
    if worst := next(filter(collapsed, (selected, last)), None):
        found["collapse"] = (
            f"The predictions are collapsing onto few classes: at step {worst['step']}, nine in ten target images get "
            f"{worst[MAIN_CLASSES]} of the {num_classes} classes. Unless the target is really like that, lower "
            f"train.learning_rate or the method's weights.{kept}"
        )
    best = max(evaluations, key=lambda record: record[SOURCE_ACCURACY])
    if last[SOURCE_ACCURACY] < best[SOURCE_ACCURACY] - _FALL:
        found["source_accuracy"] = (
            f"Accuracy on the source fell from {best[SOURCE_ACCURACY]:.0%} at step {best['step']} to "
            f"{last[SOURCE_ACCURACY]:.0%} at the end: training is undoing what the labels taught. Lower "
            f"train.learning_rate or the method's weights.{kept}"
        )
    if selected[CONFIDENT_SHARE] < _ALMOST_NONE:
        found["unconfident"] = (
            f"The model is confident of almost no target image: {selected[CONFIDENT_SHARE]:.1%} have a class with a "
            f"probability of {CONFIDENT} or more. Train for longer, or check that both domains have the same classes."
        )
    for name, share in last.items():
        if name.endswith("/selected_share") and share < _ALMOST_NONE:
            found["unselected"] = (
                f"{name.partition('/')[0]} selected almost no target image in its last round ({share:.1%}), so its "
                "pseudo-labels did little. Lower its threshold, or train for longer."
            )
    if not collapsed(selected) and selected[EVENNESS] < (_UNEVEN if balancing else _VERY_UNEVEN):
        found["imbalance"] = (
            f"The predictions are spread as if over {selected[EVENNESS] * num_classes:.1f} of the {num_classes} "
            "classes. Either the target's classes are far from equally frequent, or the model favours some wrongly."
        ) + bool(balancing) * (
            f" A term of {' and '.join(balancing)} assumes an even spread, and may push images into classes that are "
            "rare or absent. Set data.class_prior, or compare with a run in which its weight is 0."
        )
    return [{"kind": kind, "message": message} for kind, message in found.items()]
