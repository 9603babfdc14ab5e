"""What a run can say of its model without target labels: how sure each prediction is, and which images are unknown."""

from typing import Any, NamedTuple

import numpy as np

from uda_jax.evaluation.calibration import DOUBT, estimated_accuracy, fit_witnesses
from uda_jax.evaluation.feature_space import Features, unit
from uda_jax.evaluation.head import Head
from uda_jax.evaluation.rejection import Rejector, fit_rejector, suspicion_of
from uda_jax.training.inputs import Examples
from uda_jax.training.stand_ins import Start

_DOUBT_OF_OWN_FEATURES = 3 * DOUBT  # Features that the run learned from nothing share the model's mistakes.
_SURE = 0.98  # The probability with which an image that was left out of training counts as unknown.


class Assessment(NamedTuple):
    head: Head
    doubt: float
    known: np.ndarray  # Marks the images of the target's sample that are not rejected.
    before: dict[str, Any]  # The result's `before_adaptation`.


def assess(
    own: Features,
    pretrained: Features | None,
    predicted: np.ndarray,
    examples: Examples,
    rejects: bool,
    start: Start | None,
) -> Assessment:
    """Fits the head that turns a model's logits into calibrated probabilities.

    Args:
        own: The features that the head will get: a frozen backbone's, or else the input of the classification layer.
        pretrained: The same images' features from the backbone as it was before the run. For a frozen backbone, that
            is `own`. If the backbone trained, `own` only ranks the predictions, and these set their mean confidence.
        predicted: The model's classes for the target's sample.
        examples: The run's examples.
        rejects: Whether the model may predict `unknown`.
        start: What the starting model knows, if the source consists of stand-ins.
    """
    rejector = _rejector(own, pretrained, examples) if rejects else None
    known = np.ones(len(predicted), bool)
    if rejector and (accepted := rejector.probability(own.target) < 0.5).any():
        known = accepted
    predicted, has_source = predicted[known], len(own.source) > 0

    def for_witnesses(features: Features) -> Features:
        """Without a source, the model's own predictions stand in for its labels."""
        features = features._replace(target=features.target[known])
        return features if has_source else features._replace(source=features.target, source_labels=predicted)

    judged = for_witnesses(pretrained or own)
    fitted = fit_witnesses(judged, examples.class_prior)
    is_independent = pretrained and has_source and not (start and start.is_guessed)
    calibration, doubt = fitted.calibration, fitted.doubt if is_independent else _DOUBT_OF_OWN_FEATURES
    if pretrained and pretrained is not own:
        accuracy = calibration.confidence(judged.target, predicted).mean()
        calibration = fit_witnesses(for_witnesses(own), examples.class_prior).calibration
        calibration = calibration.with_mean(accuracy, own.target[known], predicted)

    before = {}
    if pretrained and has_source:
        unadapted = start.predicted[known] if start else fitted.unadapted
        confidence = fitted.calibration.confidence(judged.target, unadapted)
        if rejector:  # The unadapted classifier is given the same rejection.
            unknown = rejector.probability(own.target)
            unknown[known], confidence = (1 - unknown[known]) * confidence, unknown
        before = {
            "model": "start_from" if start else "linear_probe",
            "estimated_accuracy": estimated_accuracy(confidence, doubt),
            "changed_share": float(np.sum(unadapted != predicted) / len(known)),
        }
    return Assessment(Head(calibration, rejector), doubt, known, before)


def _rejector(own: Features, pretrained: Features | None, examples: Examples) -> Rejector:
    if pretrained is None or pretrained is own:
        suspicion = suspicion_of(own, examples.class_texts)
        return fit_rejector(own, suspicion.unknown, suspicion.centre)
    unknown = np.where(np.isin(np.arange(len(own.target)), examples.kept), 1 - _SURE, _SURE)
    return fit_rejector(own, unknown, unit(own.target).mean(axis=0))
