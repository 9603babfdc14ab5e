"""Detects, without target labels, that a run went wrong, and writes the warnings that explain it."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from uda_jax.evaluation.validation import Sample

SOURCE_ACCURACY, TARGET_ACCURACY = "source_accuracy", "target_accuracy"
CONFIDENT_SHARE = "target_confident_share"
MAIN_CLASSES = "target_main_classes"
EVENNESS = "target_evenness"

CONFIDENT = 0.8  # SCDA's threshold.
_MOST = 0.9  # The main classes are the fewest classes that together receive this share of the predictions.
_ALMOST_NONE = 0.05
_FALL = 0.1  # The largest fall in source accuracy that gives no warning.
_NARROWING = 0.8  # It counts as a collapse if the evenness falls below this fraction of its best value so far.
_UNEVEN, _VERY_UNEVEN = 0.8, 0.6

Record = Mapping[str, float]


def vital_signs(sample: Sample) -> dict[str, float]:
    """Returns the metrics that every evaluation logs and that `warnings_of` reads.

    The source accuracy is left out if the sample has no source images.
    """
    logits = sample.target.logits
    counts = np.sort(np.bincount(logits.argmax(axis=1), minlength=logits.shape[1]))[::-1]
    # A small sample underestimates the entropy, so the Miller-Madow correction is added.
    entropy = special.entr(counts / len(logits)).sum() + (len(counts) - 1) / (2 * len(logits))
    metrics = {}
    if len(sample.source.logits):
        metrics[SOURCE_ACCURACY] = float(np.mean(sample.source.logits.argmax(axis=1) == sample.source_labels))
    return metrics | {
        CONFIDENT_SHARE: float(np.mean(special.softmax(logits, axis=1).max(axis=1) >= CONFIDENT)),
        MAIN_CLASSES: int(np.searchsorted(np.cumsum(counts), _MOST * len(logits))) + 1,
        EVENNESS: min(1.0, float(np.exp(entropy)) / len(counts)),
    }


def ends_badly(records: Sequence[Record], num_classes: int, num_targets: int) -> bool:
    """Returns whether the last evaluation shows a collapse of the predictions or a fall in source accuracy."""
    at_the_end = warnings_of(records, int(records[-1]["step"]), num_classes, num_targets, ())
    return any(warning["kind"] in ("collapse", "source_accuracy") for warning in at_the_end)


def warnings_of(
    records: Sequence[Record], selected_step: int, num_classes: int, num_targets: int, balancing: Sequence[str]
) -> list[dict[str, str]]:
    """Returns a run's warnings, each as a dictionary with a `kind` and a `message`.

    Args:
        records: The run's logged metrics, in the order of their steps.
        selected_step: The step of the selected checkpoint.
        num_classes: The number of classes.
        num_targets: The number of target images that each evaluation used.
        balancing: The names of the run's methods that assume equally frequent classes.
    """
    evaluations = [record for record in records if MAIN_CLASSES in record]
    last, selected = evaluations[-1], next(record for record in evaluations if record["step"] == selected_step)
    trained = last["step"] > 0  # A model in closed form has no training that could have gone wrong.
    kept = "" if selected is last else f" The selected model is from step {selected_step}."

    def collapsed(record: Record) -> bool:
        widest = max(each[EVENNESS] for each in evaluations if each["step"] <= record["step"])
        few = num_targets > 1 and record[MAIN_CLASSES] <= max(1, min(num_classes, num_targets) // 4)
        return trained and (few or record[EVENNESS] < _NARROWING * widest)

    found = {}
    if worst := next(filter(collapsed, (selected, last)), None):
        found["collapse"] = (
            f"The predictions are collapsing onto few classes: at step {worst['step']}, 90% of the target images are "
            f"assigned to only {worst[MAIN_CLASSES]} of the {num_classes} classes. Unless the target really has so "
            f"few classes, lower train.learning_rate or the weights of the method's losses.{kept}"
        )
    best = max(evaluations, key=lambda record: record.get(SOURCE_ACCURACY, 0))
    if SOURCE_ACCURACY in last and last[SOURCE_ACCURACY] < best[SOURCE_ACCURACY] - _FALL:
        found["source_accuracy"] = (
            f"Accuracy on the source fell from {best[SOURCE_ACCURACY]:.0%} at step {best['step']} to "
            f"{last[SOURCE_ACCURACY]:.0%} at the end, so the model is forgetting what it learned from the labels. "
            f"Lower train.learning_rate or the weights of the method's losses.{kept}"
        )
    if trained and selected[CONFIDENT_SHARE] < _ALMOST_NONE:
        found["unconfident"] = (
            f"The model is unsure about almost all target images: only {selected[CONFIDENT_SHARE]:.1%} of them have a "
            f"class with a probability of {CONFIDENT} or more. Train for longer, or check that the target has the "
            "same classes as the model."
        )
    for name, share in last.items():
        if name.endswith("/selected_share") and share < _ALMOST_NONE:
            found["unselected"] = (
                f"{name.partition('/')[0]} selected only {share:.1%} of the target images in its last round, so its "
                "pseudo-labels had little effect. Lower its threshold, or train for longer."
            )
    if not collapsed(selected) and selected[EVENNESS] < (_UNEVEN if balancing else _VERY_UNEVEN):
        found["imbalance"] = (
            f"The predictions are uneven: in effect, they use only {selected[EVENNESS] * num_classes:.1f} of the "
            f"{num_classes} classes. Either some classes are much more frequent than others in the target, or the "
            "model wrongly favours them."
        )
    if "imbalance" in found and balancing:
        found["imbalance"] += (
            f" A loss term of {' and '.join(balancing)} assumes that all classes are equally frequent, and may push "
            "images into classes that are rare or absent. Set data.class_prior, or compare with a run in which the "
            "weight of that term is 0."
        )
    return [{"kind": kind, "message": message} for kind, message in found.items()]
