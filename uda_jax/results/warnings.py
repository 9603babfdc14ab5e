"""The warnings that come from the features: `uncertain`, `harm` and `unknown_classes`."""

import numpy as np

from uda_jax.feature_space import fitted
from uda_jax.feature_space.adaptation import Solution
from uda_jax.feature_space.checks import disagreement, reverse_loss
from uda_jax.feature_space.estimate import Estimate, is_uncertain
from uda_jax.feature_space.features import Features

_LEAST_IMAGES = 50  # With fewer, chance alone would raise the last two.
_MOST_DISAGREEMENT = 0.33

Warnings = list[dict[str, str]]


def uncertain_warnings(estimate: Estimate | None, num_classes: int, rejected: float) -> Warnings:
    if not (estimate and is_uncertain(estimate, num_classes)):
        return []
    rejection = f" Some of the {rejected:.0%} that were called unknown may belong to a class." if rejected else ""
    advice = "label about 30 of the images that to_label.csv suggests"
    if count := estimate.get("labels_to_halve"):
        advice = f"label more of the images that to_label.csv suggests, with about {count} random ones"
    message = (
        "There is too little evidence to say whether this model works. It may be right on as few as "
        f"{estimate['interval'][0]:.0%} of the target images.{rejection} Before you rely on it, {advice}, and run "
        "again with the file as data.target_labelled."
    )
    return [{"kind": "uncertain", "message": message}]


def harm_warnings(features: Features, predicted: np.ndarray, unadapted: np.ndarray, *, used_probes: bool) -> Warnings:
    """`features` are the pretrained backbone's, and both arrays hold a class for each row of their target.

    A method that has `used_probes` to label the target cannot be judged by them.
    """
    if len(predicted) < _LEAST_IMAGES:
        return []
    if used_probes:
        is_harmed = reverse_loss(features, predicted, unadapted) > fitted.NUMBERS["harm"]
        cause = (
            "As a check, a classifier learned this model's predictions, and was tested on the source's labelled "
            "images. It did clearly worse than one that learned from predictions without adaptation."
        )
    else:
        is_harmed = disagreement(features, predicted) > _MOST_DISAGREEMENT
        cause = "The model contradicts many predictions of which classifiers that know only the source are confident."
    remedy = "Label a few target images, and compare this model with source_only."
    return [{"kind": "harm", "message": f"Adaptation may have done harm. {cause} {remedy}"}] if is_harmed else []


def unknown_warnings(solution: Solution) -> Warnings:
    unknown = solution.unknown
    if len(unknown) < _LEAST_IMAGES or np.mean(unknown**2) <= fitted.NUMBERS["unknown_warning"]:
        return []
    message = (
        f"About {np.mean(unknown >= 0.5):.0%} of the target images look like none of the source's classes. Look at the "
        "least certain images. If they are of other classes, the estimated accuracy is too high, and "
        "data.unknown_classes=True labels them as unknown. If they are not, that setting would lower the accuracy."
    )
    return [{"kind": "unknown_classes", "message": message}]
