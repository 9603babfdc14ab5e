"""The weights that a run's backbone starts from: those of `model.weights`, or those of an earlier model."""

from typing import NamedTuple

import jax
import numpy as np

from uda_jax.errors import InputError
from uda_jax.models.architectures import NO_WEIGHTS
from uda_jax.models.backbones import initial_variables, variable_shapes
from uda_jax.models.layers import Variables
from uda_jax.settings.sections import Settings
from uda_jax.tasks.fingerprints import weights_fingerprint
from uda_jax.tasks.warm_start import EarlierModel
from uda_jax.tasks.without_source import lacks_source


class BackboneWeights(NamedTuple):
    variables: Variables
    fingerprint: str


def load_backbone(settings: Settings, earlier: EarlierModel | None = None) -> BackboneWeights:
    model, side, seed = settings.model, settings.data.image_size, settings.run.seed
    if earlier and earlier.trained_backbone:
        expected = jax.tree.map(np.shape, variable_shapes(model, side))
        if jax.tree.map(np.shape, earlier.trained_backbone) != expected:
            raise InputError("train.start_from: that run's backbone takes another data.image_size. Set it as it did.")
        return BackboneWeights(earlier.trained_backbone, weights_fingerprint(earlier.trained_backbone))
    if earlier and (variables := inherited_backbone(settings, earlier)):
        return BackboneWeights(variables, earlier.backbone_fingerprint)
    variables = initial_variables(model, side, seed)
    # Random weights are identified by their seed, because their last bits depend on the hardware.
    fingerprint = f"seed {seed}" if model.weights == NO_WEIGHTS and variables else weights_fingerprint(variables)
    if earlier and fingerprint != earlier.backbone_fingerprint:
        raise InputError(
            "train.start_from: that run's layers were trained on a frozen backbone with other weights. "
            "Set model.weights as it did, and with random weights, the seed too."
        )
    return BackboneWeights(variables, fingerprint)


def inherited_backbone(settings: Settings, earlier: EarlierModel | None) -> Variables:
    """A backbone that the earlier run trained replaces `model.weights`. So does a frozen one, if there is no source."""
    if earlier is None:
        return {}
    return earlier.trained_backbone or (earlier.model.frozen_backbone if lacks_source(settings) else {})
