"""A run, from a config to its result. Every host goes through it, and leaves the files to the leader."""

import contextlib
import logging
import os
from collections.abc import Mapping
from typing import Any

import flax.serialization
from ml_collections import ConfigDict

from uda_jax.buckets import failures_as_os_errors
from uda_jax.data.eviction import claims_released_afterwards
from uda_jax.methods.registry import BASELINE
from uda_jax.training import agreement, hardware, hosts
from uda_jax.training import config as config_module
from uda_jax.training.baseline import baseline_values, compare_with_baseline, reuse_baseline
from uda_jax.training.cluster import lost_host_as_preemption
from uda_jax.training.examples import Examples
from uda_jax.training.feed import fits_on_devices, place
from uda_jax.training.finished import complete_with_report
from uda_jax.training.leader import Leader
from uda_jax.training.loop import Loop
from uda_jax.training.outcome import Outcome
from uda_jax.training.recorder import Recorder
from uda_jax.training.scorer import Scorer
from uda_jax.training.selection import Judge
from uda_jax.training.settings import Settings
from uda_jax.training.sharding import Layout, make_layout
from uda_jax.training.state import as_arrays, restored
from uda_jax.training.trainer import Trainer

_log = logging.getLogger(__name__)


def train_and_evaluate(config: ConfigDict | Mapping[str, Any], workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains the model that `config` describes, scores it on the target, and writes everything to `workdir`.

    The same call again resumes from the newest checkpoint, or returns the result if the run is finished. With several
    hosts, each calls `jax.distributed.initialize()` and then this, and each gets the result or the error.

    Args:
        config: A config from `uda_jax.configs`, or one that starts from its `base_config()`. It is not changed.
        workdir: The run's folder, on a disk or under `gs://`. It is created if need be.

    Returns:
        The content of `result.json`.

    Raises:
        InputError: Before training, if a setting, the data, the weights or the workdir cannot be used.
        TrainingError: If a loss becomes non-finite or memory or disk space runs out. Checkpoints are kept.
        Preempted: If SIGTERM arrived during training, once the state is saved; or if another host was lost.
    """
    given, folder = config_module.flatten(config), os.fspath(workdir)
    hardware.check_backend()
    with lost_host_as_preemption(), failures_as_os_errors(), claims_released_afterwards():
        agreement.require_one_config(given)
        values, result = _run(given, folder)
        if values["train.baseline"] and values["method"] != BASELINE:
            hosts.from_leader(lambda: reuse_baseline(folder))
            _run(baseline_values(values), os.path.join(folder, BASELINE))
            result = hosts.from_leader(lambda: compare_with_baseline(folder))
        if values["train.report"]:
            hosts.from_leader(lambda: complete_with_report(folder))
    for warning in result["warnings"] if hosts.is_leader() else ():
        _log.warning("%s", warning["message"])
    return result


def _run(given: config_module.Values, folder: str) -> tuple[config_module.Values, dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        leader = Leader(stack)
        values, finished = hosts.from_leader(lambda: leader.open(given, folder))
        settings = config_module.to_settings(values)
        with hardware.computing(settings):
            if finished:
                return values, hosts.from_leader(leader.stored_result)
            layout = make_layout(settings.run.parallel, settings.recipe.batch_size)
            agreement.require_shared_folders(folder)
            described = hosts.arrays_from_leader(leader.prepare)
            examples = hosts.together(lambda: Examples.on_this_host(described))
            return values, _train(settings, examples, layout, leader)


def _train(settings: Settings, examples: Examples, layout: Layout, leader: Leader) -> dict[str, Any]:
    stream = settings.data.stream or not all(hosts.exchange(fits_on_devices(examples, layout.memory_limit())))
    if stream:
        _log.info("The data is streamed from the cache.")
    data = hosts.together(lambda: place(examples, layout, stream=stream))
    trainer = Trainer(settings, data, examples.num_classes, layout, tuple(examples.class_prior.tolist()))
    arrays = hosts.arrays_from_leader(lambda: leader.starting_state(trainer))
    state = layout.replicate(flax.serialization.from_state_dict(trainer.state_shapes(), arrays))

    domains, recorder = (leader.inputs.domains, leader.recorder) if hosts.is_leader() else (None, Recorder())
    scorer = Scorer(trainer, examples.target if examples.test is None else examples.test, domains)
    judge = Judge(trainer, examples)
    state = last = Loop(trainer, recorder, judge, scorer).run(state)
    if earlier := hosts.arrays_from_leader(lambda: leader.selected(len(judge.target_indices))):
        state = restored(last, earlier["step"], layout.replicate(earlier["variables"]))
    selected = int(state.step), as_arrays(state.variables), scorer.logits(state), judge.sample(state)
    outcome = Outcome(*selected, judge.target_indices, last=as_arrays(last.variables))
    return hosts.from_leader(lambda: leader.finish(outcome))
