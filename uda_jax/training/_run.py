"""A run, from a config to its result."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from uda_jax._errors import first_few
from uda_jax.data._cache import digest
from uda_jax.data._datasets import Domains, load_domains
from uda_jax.methods._registry import BASELINE
from uda_jax.models._backbones import NO_WEIGHTS, check_backbone, initial_variables
from uda_jax.training import _config, _hardware
from uda_jax.training._checkpoints import Checkpoints
from uda_jax.training._dispatch import TrainingData
from uda_jax.training._features import frozen_features, weights_fingerprint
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


@dataclasses.dataclass(frozen=True)
class _Inputs:
    domains: Domains
    classes: list[str]
    backbone: dict[str, Any]
    fingerprints: dict[str, str]


def _run(values: _config.Values, workdir: Workdir) -> dict[str, Any]:
    workdir.refuse(_config.changes_that_forbid_resuming(values, workdir.stored_values))
    settings = _config.to_settings(values)
    layout = None if workdir.result else make_layout(settings.run.parallel, settings.recipe.batch_size)

    # Without "highest", accelerators would round the operands of a float32 run's matrix products.
    precision = jax.default_matmul_precision("highest" if settings.train.precision == "float32" else "default")
    with _hardware.explaining_lack_of_memory(settings), precision:
        inputs = _load_inputs(settings)
        workdir.refuse(workdir.changed_inputs(inputs.fingerprints))
        if layout is None:
            _log.info("The run in %s is finished.", workdir.folder)
            return dict(workdir.result or {})
        workdir.write_config(values, inputs.fingerprints)
        _announce(settings, inputs)
        return workdir.write_result(_train(*_assemble(settings, inputs, layout), inputs, workdir))


def _load_inputs(settings: Settings) -> _Inputs:
    check_backbone(settings.model, settings.data.image_size)
    # The data comes first, so that a mistyped folder does not wait for the weights' download.
    source, target, scored = domains = load_domains(settings.data, settings.run.seed)
    backbone = initial_variables(settings.model, settings.data.image_size, settings.run.seed)
    drawn_from_seed = settings.model.weights == NO_WEIGHTS  # Their last bits depend on the hardware.
    fingerprints = {
        "source_images": source.fingerprint,
        "source_classes": digest(source.labels),
        "target_images": target.fingerprint,
        "target_classes": digest(target.labels),
        "backbone_weights": f"seed {settings.run.seed}" if drawn_from_seed else weights_fingerprint(backbone),
    }
    if scored is not target:
        fingerprints |= {"test_images": scored.fingerprint, "test_classes": digest(scored.labels)}
    return _Inputs(domains, sorted(set(map(str, source.labels))), backbone, fingerprints)


def _announce(settings: Settings, inputs: _Inputs) -> None:
    source, target, scored = inputs.domains
    _log.info(
        "Source: %d images in %d classes (%s).",
        len(source.paths),
        len(inputs.classes),
        first_few(inputs.classes, limit=4),
    )
    if scored is target:
        labelled = sum(label is not None for label in target.labels)
        _log.info("Target: %d images, %d of them with a label to score against.", len(target.paths), labelled)
    else:
        _log.info("Target: %d images, and a test split of %d to score on.", len(target.paths), len(scored.paths))
    model, device = settings.model, jax.devices()[0]
    _log.info(
        "Training %s on %s %s (weights: %s) in %s, on %d × %s.",
        *(settings.run.method, "frozen" if model.freeze_backbone else "all of", model.backbone, model.weights),
        *(settings.train.precision, jax.device_count(), device.device_kind),
    )
    if device.platform == "cpu" and not model.freeze_backbone and model.weights != NO_WEIGHTS:
        _log.info("Fine-tuning is slow on a CPU. With model.freeze_backbone=True a run takes minutes.")


def _assemble(settings: Settings, inputs: _Inputs, layout: Layout) -> tuple[Trainer, Scorer]:
    domains = inputs.domains
    source, target, scored = (domain.pixels for domain in domains)
    if settings.model.freeze_backbone:
        named = dict(zip(("source", "target", "the test split"), domains, strict=True))
        source, target, scored = frozen_features(
            named, inputs.backbone, inputs.fingerprints["backbone_weights"], settings, layout
        )
    index_of = {name: index for index, name in enumerate(inputs.classes)}
    labels = np.array([index_of[str(label)] for label in domains.source.labels], np.int32)
    data = TrainingData(*layout.replicate((source, labels, target)))
    trainer = Trainer(settings, data, len(inputs.classes), layout)
    return trainer, Scorer(
        trainer, data.target if domains.scored is domains.target else scored, domains, inputs.classes
    )


def _train(trainer: Trainer, scorer: Scorer, inputs: _Inputs, workdir: Workdir) -> dict[str, Any]:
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
        "classes": inputs.classes,
        "accuracy": None if last is None else {"last": last, "selected": last, "oracle": max([last, *history])},
    }
