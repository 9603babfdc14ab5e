"""Refuses settings that do not fit together, before any slow work."""

import logging

from uda_jax.errors import InputError
from uda_jax.methods.registry import METHODS
from uda_jax.models.backbones import architecture_of
from uda_jax.models.checks import check_backbone
from uda_jax.models.texts import part_with_texts
from uda_jax.settings.sections import Settings
from uda_jax.tasks.backbone_weights import inherited_backbone
from uda_jax.tasks.warm_start import EarlierModel
from uda_jax.training.state import needs_source

_log = logging.getLogger(__name__)


def check_settings(settings: Settings, earlier: EarlierModel | None) -> None:
    model = settings.model
    inherits = bool(inherited_backbone(settings, earlier))
    check_backbone(model, settings.data.image_size, inherits=inherits)
    if model.lora_rank and model.freeze_backbone and not inherits:
        raise InputError(
            "model.lora_rank adds layers to train, but the backbone is frozen. Set model.freeze_backbone=False."
        )
    _check_texts(settings)
    _check_source_is_used(settings)
    if architecture_of(model).own_code and settings.run.parallel == "pmap" and not model.freeze_backbone:
        raise InputError("Under pmap, a backbone of your own would see one device's images alone. Set parallel=jit.")
    if not settings.data.source.strip() and (earlier or not needs_source(settings)):
        _check_without_source(settings, earlier)


def methods_lacking_texts(settings: Settings) -> list[str]:
    """The run's methods that need a text tower, if its backbone has none."""
    needing = [name for name, _ in settings.methods if "texts" in METHODS[name].needs]
    return [] if part_with_texts(settings.model) else needing


def _check_texts(settings: Settings) -> None:
    remedy = "Set model.backbone=siglip2_base, and keep it frozen and pretrained."
    if lacking := methods_lacking_texts(settings):
        raise InputError(f"{lacking[0]} compares images with class names, which this backbone cannot do. {remedy}")
    if settings.data.class_descriptions and not part_with_texts(settings.model):
        _log.warning("data.class_descriptions has no effect, because this backbone reads no texts. %s", remedy)


def _check_source_is_used(settings: Settings) -> None:
    if settings.data.target_labelled.strip() and not needs_source(settings):
        raise InputError(
            f"{settings.run.method} trains on no labels, so it cannot use data.target_labelled. Choose another method."
        )
    if settings.data.unknown_classes and not (settings.data.source.strip() or settings.model.freeze_backbone):
        raise InputError("data.unknown_classes compares the target with the source. Set data.source too.")


def _check_without_source(settings: Settings, earlier: EarlierModel | None) -> None:
    if needs_source(settings) and not settings.model.freeze_backbone:
        raise InputError(
            f"data.source is not set, but {settings.run.method} trains on the source. Set it, or set "
            "model.freeze_backbone=True, with which the earlier run's model can stand in for the source."
        )
    if earlier is None:
        raise InputError(
            f"{settings.run.method} uses no source data, so it needs a trained classifier to adapt. "
            "Set train.start_from to the workdir of a finished run."
        )
    if settings.train.baseline:
        raise InputError("train.baseline trains on the source, but data.source is not set. Set it, or turn that off.")
    if settings.train.holdout:
        raise InputError(
            "train.holdout, and the validators dev and source_accuracy, need source images, but data.source is not "
            "set. Choose other validators."
        )
