"""The uda-jax workloads that `speed.py` times. Weights and inputs are random, since their values do not affect time."""

import atexit
import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from stopwatch import Stretch, serve

from uda_jax import losses
from uda_jax.cli.timing import NUM_CLASSES, bare_backbone_steps, training_steps
from uda_jax.data.rows import ROWS_FILE, Rows, stored_rows
from uda_jax.models.backbones import initial_variables
from uda_jax.settings.config_files import load_config
from uda_jax.settings.defaults import settings_of
from uda_jax.settings.sections import Settings
from uda_jax.tasks.features import feature_extractor
from uda_jax.training.data_loader import DataLoader, TrainingData
from uda_jax.training.sharding import Parallelism

_random = np.random.default_rng(0)


def settings_with(changes: dict[str, Any]) -> Settings:
    flags = {key: str(value) for key, value in (changes | {"model.weights": "none"}).items()}
    settings = settings_of(load_config("scda_office31", flags))
    jax.config.update("jax_default_matmul_precision", "highest" if settings.train.precision == "float32" else "default")
    return settings


def one_device() -> Parallelism:
    return Parallelism(tuple(jax.devices()[:1]))


def pixels_on_disk(count: int, side: int = 256) -> Rows:
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    np.save(Path(folder.name, ROWS_FILE), _random.integers(0, 256, (count, side, side, 3), np.uint8))
    return stored_rows(Path(folder.name))


def training(settings: Settings, inputs: np.ndarray, steps: int) -> Stretch:
    run = training_steps(settings, one_device(), inputs, steps)
    return Stretch(run, 2 * settings.recipe.batch_size * steps)


def on_features(method: str, steps: int) -> Stretch:
    settings = settings_with({"method": method, "model.freeze_backbone": True})
    return training(settings, _random.random((2048, 2048), np.float32), steps)


def fine_tuning(backbone: str, batch: int, steps: int) -> Stretch:
    settings = settings_with({"model.backbone": backbone, "train.batch_size": batch})
    return training(settings, _random.integers(0, 256, (256, 256, 256, 3), np.uint8), steps)


def bare_backbone(backbone: str, batch: int, steps: int) -> Stretch:
    settings = settings_with({"model.backbone": backbone, "train.batch_size": batch})
    return Stretch(bare_backbone_steps(settings, one_device(), steps), 2 * batch * steps)


def bare_bottleneck(steps: int) -> Stretch:
    """The limit for a step on cached features: a scan of only the bottleneck's two products and its update."""
    batches, optimiser = jnp.asarray(_random.random((32, 64, 2048), np.float32)), optax.sgd(1e-6, 0.9, nesterov=True)
    kernel = jnp.asarray(_random.standard_normal((2048, 256), np.float32))

    def step(carry: tuple[Any, Any], number: jax.Array) -> tuple[tuple[Any, Any], None]:
        (kernel, state), rows = carry, batches[number % len(batches)]
        changes, state = optimiser.update(rows.T @ (rows @ kernel) + 1e-3 * kernel, state)
        return (kernel + changes, state), None

    scan = jax.jit(lambda kernel: jax.lax.scan(step, (kernel, optimiser.init(kernel)), jnp.arange(steps))[0])
    return repeated(functools.partial(scan, kernel), 1, 64 * steps)


def extraction(images: int, **changes: str) -> Stretch:
    """Extracts features as a run does, from the cache's files."""
    settings = settings_with(changes)
    extract = feature_extractor(initial_variables(settings.model, 224, 0), settings.model, settings)
    return Stretch(functools.partial(extract, pixels_on_disk(images, settings.data.stored_side)), images)


def pdd(batch: int, steps: int) -> Stretch:
    """Computes PDD and its gradient on logits as they are late in training: nearly every target row is confident."""
    labels = _random.integers(0, NUM_CLASSES, (2, batch))
    source, target = jnp.asarray(_random.standard_normal((2, batch, NUM_CLASSES)) + 8 * np.eye(NUM_CLASSES)[labels])
    gradients = jax.value_and_grad(lambda *inputs: sum(losses.prediction_distribution_discrepancy(*inputs)), (0, 2))
    return repeated(functools.partial(jax.jit(gradients), source, jnp.asarray(labels[0]), target), steps, 2 * batch)


def streaming(steps: int) -> Stretch:
    """Streams batches from the cache's files to the device. The time is the processor time of all threads together."""
    parallelism, rows = one_device(), pixels_on_disk(2048)
    data = TrainingData(rows, parallelism.replicate(np.zeros(len(rows), np.int32)), rows)
    loader = DataLoader(data, settings_with({}), parallelism)

    def run() -> None:
        for batches in loader.load(range(steps)):
            jax.block_until_ready(batches.sharded)

    return Stretch(run, 64 * steps, time.process_time)


def repeated(function: Any, steps: int, images: int) -> Stretch:
    def run() -> None:
        for _ in range(steps):
            outputs = function()
        jax.block_until_ready(outputs)

    return Stretch(run, steps * images)


if __name__ == "__main__":
    makers: list[Any] = [on_features, fine_tuning, bare_backbone, bare_bottleneck, extraction, pdd, streaming]
    serve({f.__name__: f for f in makers}, lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0))
