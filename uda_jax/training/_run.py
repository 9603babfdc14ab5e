"""A run, from a config to its result."""

import contextlib
import logging
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from uda_jax._errors import first_few
from uda_jax.data._datasets import warn_of_skipped_images
from uda_jax.data._domain import Domains
from uda_jax.methods._registry import BASELINE
from uda_jax.training import _config, _hardware
from uda_jax.training._checkpoints import Checkpoints
from uda_jax.training._feed import place
from uda_jax.training._inputs import Inputs, load_inputs
from uda_jax.training._journal import Journal
from uda_jax.training._loop import TARGET_ACCURACY, Loop
from uda_jax.training._scorer import Scorer
from uda_jax.training._settings import Settings
from uda_jax.training._sharding import Layout, make_layout
from uda_jax.training._trainer import Trainer
from uda_jax.training._workdir import Workdir

_log = logging.getLogger(__name__)


def train_and_evaluate(config: ConfigDict | Mapping[str, Any], workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains the model that `config` describes, scores it on the target, and writes everything to `workdir`.

    The same call again resumes from the newest checkpoint, or returns the result if the run is finished.

    Args:
        config: A config from `uda_jax.configs`, or one that starts from its `base_config()`. It is not changed.
        workdir: The run's folder, which is created if need be.

    Returns:
        The content of `result.json`.

    Raises:
        InputError: Before training, if a setting, the data, the weights or the workdir cannot be used.
        TrainingError: If a loss becomes non-finite or memory or disk space runs out. Checkpoints are kept.
    """
    given = _config.flatten(config)
    _hardware.check_backend()
    folder = Workdir(workdir)
    values = _config.resolve(given, folder.stored_values)
    result = _run(values, folder)
    if values["train.baseline"] and values["method"] != BASELINE:
        baseline_values = _config.resolve(given | values | {"method": BASELINE, "train.baseline": False}, {})
        baseline = _run(baseline_values, Workdir(folder.folder / BASELINE))
        result = folder.write_result(result | {"baseline_accuracy": baseline["accuracy"]})
    return result


def _run(values: _config.Values, workdir: Workdir) -> dict[str, Any]:
    workdir.refuse(_config.changes_that_forbid_resuming(values, workdir.stored_values))
    settings = _config.to_settings(values)
    layout = None if workdir.result else make_layout(settings.run.parallel, settings.recipe.batch_size)

    with _hardware.computing(settings):
        inputs = load_inputs(settings, will_train=layout is not None)
        workdir.refuse(workdir.changed_inputs(inputs.fingerprints))
        if layout is None:
            _log.info("The run in %s is finished.", workdir.folder)
            return dict(workdir.result or {})
        workdir.write_config(values, inputs.fingerprints)
        _announce(settings, inputs.domains)
        return workdir.write_result(_train(*_assemble(settings, inputs, layout), inputs, workdir))


def _announce(settings: Settings, domains: Domains) -> None:
    warn_of_skipped_images(domains)
    classes, target = domains.classes, domains.target
    _log.info(
        "Source: %d images in %d classes (%s).", len(domains.source.paths), len(classes), first_few(classes, limit=4)
    )
    labelled = sum(map(set(classes).__contains__, domains.scored.labels))
    test_set = f", and a test set of {len(domains.test.paths)}" if domains.test else ""
    _log.info("Target: %d images%s, %d of them with a label to score against.", len(target.paths), test_set, labelled)
    model, device = settings.model, jax.devices()[0]
    _log.info(
        "Training %s on %s %s (weights: %s) in %s, on %d × %s.",
        *(settings.run.method, "frozen" if model.freeze_backbone else "all of", model.backbone, model.weights),
        *(settings.train.precision, jax.device_count(), device.device_kind),
    )


def _assemble(settings: Settings, inputs: Inputs, layout: Layout) -> tuple[Trainer, Scorer]:
    domains = inputs.domains
    source, target, test = inputs.rows(settings, layout)
    index_of = {name: index for index, name in enumerate(domains.classes)}
    labels = np.array([index_of[str(label)] for label in domains.source.labels], np.int32)
    data = place(source, labels, target, layout, stream=settings.data.stream)
    if data.streamed:
        _log.info("The data is streamed from the cache.")
    trainer = Trainer(settings, data, len(domains.classes), layout)
    return trainer, Scorer(trainer, data.target if test is None else test, domains)


def _train(trainer: Trainer, scorer: Scorer, inputs: Inputs, workdir: Workdir) -> dict[str, Any]:
    with contextlib.closing(Checkpoints(workdir.checkpoints)) as checkpoints:
        state = trainer.layout.replicate(checkpoints.restore(trainer.initial_state(inputs.backbone)))
        if step := int(state.step):
            _log.info("Resuming from step %d.", step)
        with contextlib.closing(Journal(workdir.folder, step)) as journal:
            state = Loop(trainer, checkpoints, journal, scorer).run(state)

    scorer.write_predictions(workdir.folder / "predictions.csv", state)
    last = scorer.accuracy(state)
    history = [record[TARGET_ACCURACY] for record in journal.records if TARGET_ACCURACY in record]
    settings = trainer.settings
    return {
        "method": settings.run.method,
        "source": settings.data.source,
        "target": settings.data.target,
        "seed": settings.run.seed,
        "steps": settings.recipe.steps,
        "classes": list(inputs.domains.classes),
        "accuracy": None if last is None else {"last": last, "selected": last, "oracle": max([last, *history])},
    }
