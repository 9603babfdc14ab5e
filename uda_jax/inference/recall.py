"""`--recall=CLASS:SHARE` lowers one class's threshold, so that fewer of its images are missed."""

import dataclasses
import logging
import math
from collections.abc import Sequence

from uda_jax.data.classes import matcher
from uda_jax.errors import InputError, unknown
from uda_jax.feature_space.random_labels import Threshold
from uda_jax.inference.model_file import StoredModel

_log = logging.getLogger(__name__)


def with_recall(stored: StoredModel, flags: Sequence[str]) -> tuple[StoredModel, str]:
    """Returns the model with the threshold that the `--recall` flags ask for, and that threshold in words."""
    if not flags:
        return stored, ""
    if len(flags) > 1:
        raise InputError(
            "An image gets only one label, so only one class's recall can be promised. Give --recall once."
        )
    name, share = _parsed(flags[0], stored.predicted_classes)
    if stored.scores is None:
        raise InputError(
            "--recall needs the probabilities of the run's target, which this model lacks. Train it again."
        )
    threshold = stored.scores.threshold(stored.predicted_classes.index(name), share)
    _log.info("%s", words := _in_words(name, share, threshold))
    return dataclasses.replace(stored, thresholds={name: threshold.value}), words


def _parsed(flag: str, classes: Sequence[str]) -> tuple[str, float]:
    name, _, number = (part.strip() for part in flag.rpartition(":"))
    try:
        share = float(number.removesuffix("%").replace(",", ".")) / (100 if number.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not (name and 0 < share < 1):
        raise InputError(
            f"--recall is {flag!r}. Give a class and a share above 0 and below 1, such as --recall={classes[0]}:0.95."
        )
    if not (found := matcher(classes)(name)):
        raise InputError(f"--recall: {unknown('class', name, classes)}")
    return found, share


def _in_words(name: str, share: float, threshold: Threshold) -> str:
    effect = (
        "An image is labelled {name!r} if that is its most probable class, or has a probability of at least "
        "{value:.3g}. The share of that class that is found goes from about {:.0%} to {:.0%}. False alarms go from "
        "about {:.0%} to {:.0%} of the other images."
    ).format(*threshold.recall, *threshold.false_alarms, name=name, value=threshold.value)
    if threshold.is_conformal:
        return (
            f"{effect} The threshold is conformal: it rests on {threshold.labels} random labels of the class, so on "
            f"average it finds at least {100 * share:g}% of the class among images like the run's target."
        )
    return (
        f"{effect} This is a guess from the model's own confidence. For a guarantee, the run needs "
        f"{threshold.labels_needed} random labels of the class in data.target_labelled, and it has {threshold.labels}."
    )
