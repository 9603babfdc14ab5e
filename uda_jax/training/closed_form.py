"""On a frozen backbone, `auto` trains nothing: the head from `uda_jax.feature_space` is the whole model."""

import numpy as np

from uda_jax.data.rows import Rows
from uda_jax.data.task import Task
from uda_jax.feature_space.adaptation import solve
from uda_jax.models.layers import Variables
from uda_jax.progress import elapsed_shown
from uda_jax.settings.sections import Settings
from uda_jax.training.hooks import Hooks
from uda_jax.training.sampled_features import features_of, read_as_they_are
from uda_jax.training.snapshot import Fitted, Snapshot, validation_figures


def fit_in_closed_form(settings: Settings, task: Task, hooks: Hooks) -> Fitted:
    """The log gets one line, for step 0."""
    with elapsed_shown("Adapting"):
        solution = solve(features_of(settings, task, read_as_they_are), settings.data.unknown_classes)

    def predict(variables: Variables, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        features = rows[:]
        return solution.head.rows(features), solution.head.logits(features)

    model = Snapshot(settings, task, 0, {}, predict)
    with hooks.training(0), elapsed_shown("Evaluating"):
        hooks.log({"step": 0, **validation_figures(settings, model.sample)}, model, None)
    return Fitted(model, model, solution)
