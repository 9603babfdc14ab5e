"""With `data.unknown_classes`, target images of no source class are left out before training begins."""

import logging

import numpy as np

from uda_jax.data.task import Task
from uda_jax.feature_space.adaptation import solve
from uda_jax.feature_space.features import MOST_IMAGES
from uda_jax.feature_space.unknown import presence_of
from uda_jax.settings.sections import Settings
from uda_jax.training.sampled_features import Reader, features_of

_log = logging.getLogger(__name__)


def find_unknown(settings: Settings, task: Task, read: Reader) -> dict[str, np.ndarray]:
    """Returns the positions of the images to leave out, and the `presence` of each class among the others."""
    features = features_of(settings, task, read, size=MOST_IMAGES)
    head = solve(features, rejects=True).head
    predicted = head.logits(features.target).argmax(axis=1)[head.unknown(features.target) < 0.5]
    is_whole = len(features.target) == len(task.target)
    parts = [features.target] if is_whole else (read(rows) for _, rows in task.target.in_parts())
    rejected = np.flatnonzero(np.concatenate([head.unknown(part) >= 0.5 for part in parts]))
    message = "%d of the %d target images seem to be of unknown classes, and will not train."
    _log.info(message, len(rejected), len(task.target))
    return {"rejected": rejected, "presence": presence_of(predicted, task.num_classes)}


def without_unknown(task: Task, rejected: np.ndarray, presence: np.ndarray) -> Task:
    """A prior that the user gave takes precedence over the classes' presence."""
    kept = np.setdiff1d(np.arange(len(task.target)), rejected)
    if len(kept):  # Training needs a target, even if every image is rejected.
        task = task._replace(target=task.target.selection(kept), target_ids=task.target_ids[kept])
    return task if len(task.class_prior) else task._replace(class_prior=presence)
