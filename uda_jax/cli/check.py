"""`uda-jax check`: whether these devices and hosts compute, train and save as they should. It downloads nothing."""

import argparse
import contextlib
import functools
import logging
import math
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from uda_jax.cli import timing
from uda_jax.cli.start import start_on_all_hosts
from uda_jax.cli.terminal import show
from uda_jax.errors import InputError, TrainingError
from uda_jax.inference.model_file import read_model
from uda_jax.losses.reference import reference_cases, value_and_gradients
from uda_jax.models.architectures import BACKBONES
from uda_jax.models.layers import Variables
from uda_jax.run import train_and_evaluate
from uda_jax.runtime import distributed
from uda_jax.runtime.backend import check_backend
from uda_jax.runtime.cluster import lost_host_as_preemption
from uda_jax.runtime.workdir import surroundings
from uda_jax.settings.config_files import load_config
from uda_jax.settings.defaults import settings_of
from uda_jax.settings.keys import Values
from uda_jax.storage.buckets import failures_as_os_errors
from uda_jax.storage.files import located, output_folder, remove_folder
from uda_jax.training.precision import computing
from uda_jax.training.sharding import make_parallelism

# Each difference is a share of the largest value in what is compared. bfloat16 keeps 8 bits of each input.
_LOSS_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
_WEIGHT_TOLERANCE, _TRANSFORMER_TOLERANCE = 1e-3, 0.1
_LEAST_GAIN = 0.1
_SHORT_STEPS = 10
_TIMED_BACKBONE = "resnet50"

_log = logging.getLogger(__name__)


class _Finding(NamedTuple):
    holds: bool | None  # None for a measurement that has no limit.
    text: str


def run(arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    """Every host calls it, and the primary host shows the table. Raises a `TrainingError` if a check fails."""
    start_on_all_hosts(arguments, lambda: None)
    check_backend()
    findings: dict[str, _Finding] = {}
    with lost_host_as_preemption(), failures_as_os_errors(), _scratch_folder(arguments.workdir) as folder:
        checks: dict[str, Callable[[], _Finding]] = {
            **{f"Losses in {dtype}": functools.partial(_losses_match, dtype) for dtype in _LOSS_TOLERANCES},
            "A transformer runs": _a_transformer_runs,
            "A short run adapts": functools.partial(_a_run_adapts, folder),
            "`jit` and `pmap` agree": functools.partial(_jit_and_pmap_agree, folder),
            "A checkpoint resumes": functools.partial(_a_checkpoint_resumes, folder),
            "Speed": _speed,
        }
        try:
            for number, (name, check) in enumerate(checks.items(), start=1):
                _log.info("Check %d of %d: %s", number, len(checks), name)
                findings[name] = _attempted(check)
        finally:
            if findings and distributed.is_primary_host():
                show(_table(findings))
    if failed := [name for name, finding in findings.items() if finding.holds is False]:
        raise TrainingError(f"These checks failed: {'; '.join(failed)}. Please put the table above in a bug report.")


def _losses_match(dtype: str) -> _Finding:
    cases, differences = reference_cases(), []
    for case in cases:
        value, gradients = value_and_gradients(case, dtype)
        pairs = [(value, case["value"]), *zip(gradients, case["grads"].values(), strict=True)]
        differences += [(_difference([ours], [np.array(theirs)]), case["function"]) for ours, theirs in pairs]
    worst, name = max(map(tuple, distributed.all_gather(max(differences))))
    limit = _LOSS_TOLERANCES[dtype]
    return _Finding(
        worst <= limit,
        f"{len(cases)} reference values and their gradients are met within {worst:.1e} (`{name}`; limit {limit:g})",
    )


def _a_transformer_runs() -> _Finding:
    """Both precisions must work on every device, because a stored model keeps the one that it was trained in."""
    build, random = functools.partial(BACKBONES["dinov2_small"].build, depth=2), np.random.default_rng(0)
    images = random.standard_normal((4, 56, 56, 3), np.float32)
    variables = jax.jit(functools.partial(build().init, train=False))(jax.random.key(0), images)

    def features_and_gradients(dtype: str) -> list[list[jax.Array]]:
        def projected(variables: Variables) -> tuple[jax.Array, jax.Array]:
            encoding: Any = build(dtype=dtype).apply(variables, images, train=False)
            return (encoding.pooled * np.cos(np.arange(encoding.pooled.shape[1]))).sum(), encoding.pooled

        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            gradients, features = jax.jit(jax.grad(projected, has_aux=True))(variables)
        return [[features], jax.tree.leaves(gradients)]

    differences = map(_difference, features_and_gradients("bfloat16"), features_and_gradients("float32"))
    worst = max(distributed.all_gather(max(differences)))
    return _Finding(
        worst <= _TRANSFORMER_TOLERANCE,
        f"Two blocks of DINOv2 give the same features and gradients in bfloat16 as in float32, within {worst:.1e} "
        f"(limit {_TRANSFORMER_TOLERANCE:g})",
    )


def _a_run_adapts(folder: str) -> _Finding:
    result = train_and_evaluate(_quickstart({}), os.path.join(folder, "adapts"))
    before, after = (accuracy["last"] for accuracy in (result["baseline_accuracy"], result["accuracy"]) if accuracy)
    return _Finding(
        after - before >= _LEAST_GAIN,
        f"SCDA raises the quickstart from {before:.1%} to {after:.1%} (at least {100 * _LEAST_GAIN:.0f} points)",
    )


def _jit_and_pmap_agree(folder: str) -> _Finding:
    with_jit, with_pmap = (_short_run(folder, parallel, {"parallel": parallel}) for parallel in ("jit", "pmap"))
    return _same_weights(with_jit, with_pmap, f"After {2 * _SHORT_STEPS} steps in float32")


def _a_checkpoint_resumes(folder: str) -> _Finding:
    _short_run(folder, "resumed", {"train.extra_steps": 0})  # A finished run is extended only from its checkpoint.
    resumed, unbroken = (_short_run(folder, name, {}) for name in ("resumed", "jit"))
    return _same_weights(resumed, unbroken, f"Resumed from step {_SHORT_STEPS}, beside an unbroken run")


def _speed() -> _Finding:
    side, per_device, steps = (96, 4, 2) if jax.default_backend() == "cpu" else (224, 16, 40)
    changes = {"model.backbone": _TIMED_BACKBONE, "model.weights": "none", "data.image_size": side}
    config = _changed("scda_office31", changes | {"train.batch_size": per_device * jax.device_count()})
    settings = settings_of(config)
    parallelism, stored = make_parallelism("jit", settings.recipe.batch_size), settings.data.stored_side
    pixels = np.random.default_rng(0).integers(0, 256, (512, stored, stored, 3), np.uint8)

    def images_per_second(make: Callable[[], timing.Steps]) -> float:
        run, rates = distributed.on_all_hosts(make), []
        for _ in range(4):  # The first also warms up.
            started = time.perf_counter()
            run()
            rates.append(2 * settings.recipe.batch_size * steps / (time.perf_counter() - started))
        return float(np.median(rates[1:]))

    with computing(settings):
        step = images_per_second(lambda: timing.training_steps(settings, parallelism, pixels, steps))
        bare = images_per_second(lambda: timing.bare_backbone_steps(settings, parallelism, steps))
    return _Finding(
        None,
        f"SCDA on {_TIMED_BACKBONE} trains on {step:.0f} images a second, and the bare backbone on {bare:.0f} "
        f"({step / bare:.0%}; {side} pixels, {2 * per_device} images a device, {settings.train.precision})",
    )


def _short_run(folder: str, name: str, changes: Values) -> str:
    short = {"train.steps": _SHORT_STEPS, "train.extra_steps": _SHORT_STEPS, "train.precision": "float32"}
    train_and_evaluate(_quickstart(short | {"train.baseline": False} | changes), workdir := os.path.join(folder, name))
    return workdir


def _same_weights(first: str, second: str, when: str) -> _Finding:
    def difference() -> float:
        models = (read_model(located("--workdir", workdir), "last") for workdir in (first, second))
        return _difference(*(jax.tree.leaves(model.variables["params"]) for model in models))

    found = distributed.from_primary(difference)
    return _Finding(found <= _WEIGHT_TOLERANCE, f"{when}, weights differ by {found:.1e} (limit {_WEIGHT_TOLERANCE:g})")


def _difference(arrays: Sequence[ArrayLike], expected: Sequence[ArrayLike]) -> float:
    """The largest, as a share of the largest expected value. Infinite if anything is not finite."""
    ours, theirs = (np.concatenate([np.asarray(array, float).ravel() for array in each]) for each in (arrays, expected))
    found = float(np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1e-3))
    return found if math.isfinite(found) else math.inf


def _quickstart(changes: Values) -> ConfigDict:
    batch_size = math.ceil(32 / jax.device_count()) * jax.device_count()
    return _changed("quickstart", {"train.batch_size": batch_size, "train.report": False} | changes)


def _changed(name: str, changes: Values) -> ConfigDict:
    return load_config(name, {key: str(value) for key, value in changes.items()})


def _attempted(check: Callable[[], _Finding]) -> _Finding:
    """The runs of a check say nothing, and an error in one check leaves the others to be made."""
    log = logging.getLogger("uda_jax")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        return check()
    except Exception as error:
        # Hosts share a `TrainingError`. After any other error they may no longer be in step.
        if isinstance(error, InputError) or (distributed.num_hosts() > 1 and not isinstance(error, TrainingError)):
            raise
        return _Finding(False, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    finally:
        log.setLevel(level)


@contextlib.contextmanager
def _scratch_folder(workdirs: list[str]) -> Iterator[str]:
    """A new folder in the workdir, which is removed afterwards. A run that lies there is left alone."""
    if not (workdir := next(iter(workdirs), None)) and distributed.num_hosts() > 1:
        raise InputError("With several hosts, check needs --workdir: a gs:// path, or a folder that they all share.")
    parent = distributed.on_all_hosts(lambda: output_folder("--workdir", workdir or tempfile.gettempdir()))
    folder, is_new = parent / distributed.all_gather(f"self-check-{uuid.uuid4().hex[:8]}")[0], not parent.exists()
    try:
        yield str(folder)
    finally:
        with contextlib.suppress(OSError), failures_as_os_errors():
            if distributed.is_primary_host():
                remove_folder(folder)
                if is_new and isinstance(parent, Path):
                    parent.rmdir()


def _table(findings: dict[str, _Finding]) -> str:
    found = surroundings()
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    hosts = f"{found['hosts']} hosts" if found["hosts"] > 1 else "1 host"
    verdicts = {True: "passed", False: "**FAILED**", None: "measured"}
    rows = [(name, verdicts[holds], text.replace("|", "\\|")) for name, (holds, text) in findings.items()]
    lines = [f"| {' | '.join(row)} |" for row in [("Check", "Result", "Details"), ("---",) * 3, *rows]]
    return "\n".join([f"\n{len(found['devices'])} × {found['devices'][0]} in {hosts}; {versions}\n", *lines])
