"""The part of a run that one host does for all: reading the user's files, and keeping the workdir."""

import contextlib
import logging
from typing import Any

import jax

from uda_jax.data.datasets import warn_of_skipped_images
from uda_jax.errors import InputError, first_few
from uda_jax.evaluation.health import ends_badly
from uda_jax.evaluation.validation import AUTO
from uda_jax.training import config, hosts
from uda_jax.training.checkpoints import Arrays, Checkpoints
from uda_jax.training.inputs import load_inputs
from uda_jax.training.outcome import Outcome, write_outcome
from uda_jax.training.recorder import LeadersRecorder
from uda_jax.training.state import as_arrays
from uda_jax.training.trainer import Trainer
from uda_jax.training.workdir import Workdir

_log = logging.getLogger(__name__)


class Leader:
    """Its methods are called in this order, and only on the leader. What they open is closed with `stack`."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack

    def open(self, given: config.Values, folder: str) -> tuple[config.Values, bool]:
        """The run's resolved config, and whether the run is finished. One that is not is locked."""
        self._workdir = workdir = Workdir(folder)
        # A finished run is only read, so it may lie on a disk that cannot be written.
        if not workdir.is_finished((workdir.stored_values | given).get("train.extra_steps", 0)):
            self._stack.enter_context(workdir.locked())
        as_begun = workdir.as_begun(given)
        for key in (key for key in given if as_begun[key] != given[key]):
            _log.warning("Keeping the workdir's %s=%s, though the config now has %s.", key, as_begun[key], given[key])
        self._values = config.resolve(as_begun, workdir.stored_values)
        workdir.refuse(config.changes_that_forbid_resuming(self._values, workdir.stored_values))
        self._settings = config.to_settings(self._values)
        return self._values, workdir.is_finished(self._settings.train.extra_steps)

    def stored_result(self) -> dict[str, Any] | None:
        self._load(will_train=False)
        _log.info("The run in %s is finished.", self._workdir.folder)
        return self._workdir.result

    def prepare(self) -> dict[str, Any]:
        """Fills the cache, and describes the examples in it."""
        self._load(will_train=True)
        self._workdir.warn_of_other_surroundings()
        self._announce()
        return self.inputs.examples(self._settings).described()

    def starting_state(self, trainer: Trainer) -> Arrays:
        workdir, inputs = self._workdir, self.inputs
        arrays, selected = as_arrays(trainer.initial_state(inputs.backbone)), None
        if stored := Checkpoints(workdir.checkpoints).resume(arrays):
            arrays, selected = stored
            _log.info("Resuming from step %d.", arrays["step"])
        elif workdir.result:
            raise InputError(
                f"{workdir.checkpoints} holds no checkpoint, so the finished run cannot be extended. "
                "Restore it from a copy, or choose a new --workdir."
            )
        elif inputs.warm_start:
            arrays = inputs.warm_start.applied_to(arrays, inputs.domains.classes)
        workdir.write_config(self._values, inputs.fingerprints)
        recorder = LeadersRecorder(workdir, self._settings, int(arrays["step"]), selected)
        self.recorder = self._stack.enter_context(contextlib.closing(recorder))
        return arrays

    def selected(self, num_targets: int) -> Arrays:
        """The selected checkpoint's step and variables, or nothing if it is the last. `num_targets` were judged."""
        best, records = self.recorder.selected, self.recorder.journal.records
        assert best
        if self._settings.train.validator == AUTO and not ends_badly(
            records, len(self.inputs.domains.classes), num_targets
        ):
            return {}
        return {} if best.step == self._settings.total_steps else best._asdict()

    def finish(self, outcome: Outcome) -> dict[str, Any]:
        return write_outcome(self._workdir, self._values, self.inputs, self.recorder.journal.records, outcome)

    def _load(self, *, will_train: bool) -> None:
        self.inputs = load_inputs(self._settings, will_train=will_train)
        self._workdir.refuse(self._workdir.changed_inputs(self.inputs.fingerprints))

    def _announce(self) -> None:
        settings, domains = self._settings, self.inputs.domains
        warn_of_skipped_images(domains)
        classes, model = domains.classes, settings.model
        names = first_few(classes, limit=4)
        _log.info("Source: %d images in %d classes (%s).", len(domains.source.paths), len(classes), names)
        labelled = sum(map(set(classes).__contains__, domains.scored.labels))
        test_set = f", and a test set of {len(domains.test.paths)}" if domains.test else ""
        _log.info(
            "Target: %d images%s, %d of them with a label to score against.",
            *(len(domains.target.paths), test_set, labelled),
        )
        extent = "frozen" if model.freeze_backbone else "part of" if model.frozen_blocks else "all of"
        network = f"{extent} {model.backbone} (weights: {settings.train.start_from or model.weights})"
        _log.info(
            "Training %s on %s in %s, on %d × %s%s.",
            *(settings.run.method, network if settings.data.has_images else "the features", settings.train.precision),
            *(jax.device_count(), jax.devices()[0].device_kind),
            f" in {hosts.count()} hosts" if hosts.count() > 1 else "",
        )
