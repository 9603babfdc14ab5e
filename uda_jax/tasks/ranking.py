"""`model.backbone=auto` ranks the backbones on a sample of the user's images, without target labels."""

import dataclasses
import logging
import time
from collections.abc import Callable

import numpy as np

from uda_jax.data.domain import Domains
from uda_jax.data.rows import Rows, concatenated
from uda_jax.errors import InputError
from uda_jax.evaluation.scores import positions
from uda_jax.feature_space.arrays import one_hot
from uda_jax.feature_space.checks import reverse_validation
from uda_jax.models.backbones import AUTO_BACKBONE, initial_variables
from uda_jax.progress import progress_bar
from uda_jax.settings.defaults import BACKBONES_TO_RANK, resolve
from uda_jax.settings.keys import OwnOptimiser, Values, to_settings
from uda_jax.settings.sections import Settings
from uda_jax.tasks.checks import methods_lacking_texts
from uda_jax.tasks.features import feature_extractor

_IMAGES, _MOST_CLASSES = 256, 64  # The sample has this many images of each domain.
_SECONDS = 300  # For extracting the sample with all backbones together. Downloads do not count.

_log = logging.getLogger(__name__)


class _OutOfTimeError(Exception):
    pass


def with_best_backbone(given: Values, optimiser: OwnOptimiser, load: Callable[[Settings], Domains]) -> Values:
    """Replaces `model.backbone=auto` by the backbone with the best score. Of equal scores, the faster backbone wins."""
    if given.get("model.backbone") != AUTO_BACKBONE:
        return given
    candidates = [to_settings(resolve(given | {"model.backbone": name}, {}), optimiser) for name in BACKBONES_TO_RANK]
    if not candidates[0].data.has_images:
        return given
    if conflicting := [key for key in ("model.weights", "train.start_from") if given.get(key)]:
        raise InputError(f"{conflicting[0]} belongs to one backbone, but model.backbone is auto. Name the backbone.")
    # A method that needs a text tower leaves fewer candidates.
    candidates = [settings for settings in candidates if not methods_lacking_texts(settings)] or candidates[:1]
    scores = _scores(candidates, load(candidates[0])) if len(candidates) > 1 else {}
    best = max(scores, key=scores.__getitem__, default=candidates[0].model.backbone)
    listed = "".join(f" {name} scores {score:.1%}." for name, score in scores.items())
    _log.info("model.backbone=auto chose %s.%s", best, listed)
    return given | {"model.backbone": best}


def _scores(candidates: list[Settings], domains: Domains) -> dict[str, float]:
    """All backbones see the images as the first one does, so that the images are decoded only once."""
    pixels, labels = _sample(domains)
    scores, seconds_left = {}, float(_SECONDS)
    for settings in (dataclasses.replace(candidate, data=candidates[0].data) for candidate in candidates):
        model = dataclasses.replace(settings.model, lora_rank=0)
        extract = feature_extractor(initial_variables(model, settings.data.image_size, 0), model, settings)
        deadline = time.monotonic() + seconds_left

        def count(done: int, deadline: float = deadline) -> None:
            bar.update(done)
            if time.monotonic() > deadline:
                raise _OutOfTimeError

        try:
            with progress_bar(f"Trying {model.backbone}", len(pixels), "image") as bar:
                features = extract(pixels, count)
        except _OutOfTimeError:
            _log.warning("The %d seconds for ranking the backbones ran out at %s.", _SECONDS, model.backbone)
            break
        seconds_left = deadline - time.monotonic()
        source, target = np.split(features, [len(labels)])
        scores[model.backbone] = reverse_validation(source, one_hot(labels, labels.max() + 1), target)
    return scores


def _sample(domains: Domains) -> tuple[Rows, np.ndarray]:
    """Returns the pixels of some source images and then of some target images, and the labels of the former."""
    labels = positions(domains.source.labels, domains.classes)
    classes = min(len(domains.classes), _MOST_CLASSES)
    # Images are ordered by their hashes, so the first ones of a class are a random sample.
    chosen = np.concatenate([np.flatnonzero(labels == label)[: _IMAGES // classes] for label in range(classes)])
    target = np.arange(min(_IMAGES, len(domains.target.paths)))
    pixels = concatenated([domains.source.pixels.selection(chosen), domains.target.pixels.selection(target)])
    return pixels, labels[chosen]
