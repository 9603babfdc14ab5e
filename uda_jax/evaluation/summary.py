"""Describes a run's result in sentences, for the terminal, the report and the model card."""

from typing import TypeGuard

from uda_jax.data.domain import UNKNOWN
from uda_jax.evaluation.result_types import Gain, Result, Scores
from uda_jax.evaluation.validation import AUTO, LAST
from uda_jax.feature_space.estimate import Estimate, says_nothing

GOOD_RECALL = 0.9


def task_in_words(result: Result) -> str:
    task = f"{result['source']} -> {result['target']}" if result["source"] else f"{result['target']} (no source data)"
    return f"{task}, seed {result['seed']}" + (f", {result['steps']} steps" if result["steps"] else "")


def selection_in_words(result: Result) -> str:
    validator, step = result["selection"]["validator"], result["selection"]["step"]
    if not result["steps"]:
        return "The classifier was computed directly from the features, without training steps."
    if validator == LAST:
        return "The model is from the last step."
    if validator != AUTO:
        return f"The model is from step {step}, which the validator {validator} chose without target labels."
    if step == result["steps"]:
        return "The model is from the last step, because no earlier checkpoint looks better."
    return f"The run ended badly, so the model is from step {step}, which was chosen without target labels."


def choice_in_words(result: Result) -> list[str]:
    """Returns one line if the method chose how to adapt, and otherwise none."""
    chosen = result["chosen"]
    return [f"{result['method']} chose {chosen['candidate']}. {chosen['reason']}"] if chosen else []


def zero_shot_in_words(result: Result) -> list[str]:
    """Returns one line if the backbone has a text tower and the target has labels, and otherwise none."""
    accuracy = result["zero_shot_accuracy"]
    return [] if accuracy is None else [f"Target accuracy from the class names alone (zero_shot): {accuracy:.1%}."]


def estimate_in_words(result: Result) -> list[str]:
    """Returns what can be said without target labels."""

    def in_words(estimate: Estimate) -> str:
        return "{:.0%} (likely range {:.0%} to {:.0%})".format(estimate["value"], *estimate["interval"])

    def is_informative(estimate: Estimate | None) -> TypeGuard[Estimate]:
        return bool(estimate and not says_nothing(estimate))

    lines, estimate = [], result["estimated_accuracy"]
    if estimate and "random_labels" in estimate:
        lines.append(interval_in_words(estimate))
    elif is_informative(estimate):
        lines.append(f"The accuracy is estimated at {in_words(estimate)}, without the labels that score it.")
    elif estimate:
        lines.append("There is no estimate of the accuracy, because without labels the evidence is too weak.")
    if result["classes"][-1] == UNKNOWN and result["estimated_shares"]:
        lines.append(f"{result['estimated_shares'][UNKNOWN]:.0%} of the images were labelled unknown.")
    if before := result["before_adaptation"]:
        names = {"linear_probe": "a linear classifier", "start_from": "the starting model"}
        model = names.get(before["model"], before["model"])
        changed = f"Adaptation changed {before['changed_share']:.0%} of the predictions."
        if is_informative(estimate) and is_informative(before["estimated_accuracy"]):
            changed = f"Before adaptation, {model} is estimated at {in_words(before['estimated_accuracy'])}. {changed}"
        lines.append(changed)
    for name, target in result.get("targets", {}).items():
        measured = [f"accuracy {target['scores']['accuracy']:.1%}"] if target["scores"] else []
        its = target["estimated_accuracy"]
        estimated = [f"estimated at {in_words(its)}"] if is_informative(its) else []
        lines.append(", ".join([f"{name} alone: {target['images']} images", *measured, *estimated]) + ".")
    return lines


def interval_in_words(estimate: Estimate) -> str:
    (low, high), count = estimate["interval"], estimate["random_labels"]
    return (
        f"The accuracy is estimated at {estimate['value']:.0%}. By your {count} random label{'s' * (count > 1)}, it is "
        f"between {low:.0%} and {high:.0%} (95% confidence interval). About {estimate['labels_to_halve']} more random "
        "labels would halve that range."
    )


def has_usable_estimate(result: Result) -> bool:
    estimate = result["estimated_accuracy"]
    return bool(estimate and (estimate.get("random_labels") or not says_nothing(estimate)))


def recalls_of(result: Result) -> dict[str, float]:
    """Each class's measured recall if the target has labels, and otherwise its estimated one. The lowest is first."""
    per_class = result["scores"]["per_class"] if result["scores"] else result["estimated_per_class"] or {}
    recalls = {name: recall for name, its in per_class.items() if (recall := its["recall"]) is not None}
    return dict(sorted(recalls.items(), key=lambda item: item[1]))


def often_missed(result: Result) -> dict[str, float]:
    """The part of `recalls_of` that is known to be low."""
    recalls = recalls_of(result) if result["scores"] or has_usable_estimate(result) else {}
    return {name: recall for name, recall in recalls.items() if recall < GOOD_RECALL and name != UNKNOWN}


def missed_in_words(result: Result) -> list[str]:
    """Returns one line on the class with the lowest recall, if many of its images are missed."""
    if not (low := often_missed(result)):
        return []
    name, only = next(iter(low)), "only" if result["scores"] else "by the estimate, only"
    return [
        f"The class {name!r} is missed most often: {only} {low[name]:.0%} of its images are found. To find more, at "
        "the cost of false alarms, give --recall to predict or export."
    ]


def scores_in_words(scores: Scores) -> str:
    low, high = scores["interval"]
    open_set = ""
    if scores.get("h_score") is not None:
        open_set = (
            f" The H-score is {scores['h_score']:.1%}: the known classes' mean accuracy is "
            f"{scores['known_accuracy']:.1%}, and {scores['unknown_recall']:.1%} of the unknown images are rejected."
        )
    return (
        f"On {scores['images']} labelled images: accuracy {scores['accuracy']:.1%} (95% interval {low:.1%} to "
        f"{high:.1%}), balanced accuracy {scores['balanced_accuracy']:.1%}.{open_set}"
    )


def gain_in_words(gain: Gain) -> str:
    low, high = gain["interval"]
    verdict = (
        "Adaptation helped" if low > 0 else "Adaptation did harm" if high < 0 else "Adaptation had no clear effect"
    )
    return f"{verdict}: {100 * gain['accuracy']:+.1f} points (95% interval {100 * low:+.1f} to {100 * high:+.1f})."


def lines_of(result: Result) -> list[str]:
    """Returns the lines that summarise a result: which checkpoint was selected, and how accurate it is."""
    accuracy, scores = result["accuracy"], result["scores"]
    lines = [*choice_in_words(result), selection_in_words(result), *estimate_in_words(result)]
    if accuracy is None or scores is None:
        return [*lines, "The target has no labels, so the accuracy cannot be measured."]
    if (baseline := result.get("baseline_accuracy")) and (gain := result.get("gain")):
        lines.append(f"Target accuracy before adaptation (source_only): {baseline['selected']:.1%}")
        lines.append(f"Target accuracy after adaptation ({result['method']}): {accuracy['selected']:.1%}")
        lines.append(gain_in_words(gain))
    else:
        lines.append(f"Target accuracy ({result['method']}): {accuracy['selected']:.1%}")
    lines += [*zero_shot_in_words(result), scores_in_words(scores)]
    if not result["steps"]:
        return lines
    lines.append(
        f"Accuracy at the last step: {accuracy['last']:.1%}. "
        f"At the best evaluation, picked with target labels (oracle): {accuracy['oracle']:.1%}."
    )
    return lines
