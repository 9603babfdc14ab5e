"""Measures what the losses' gradients cost on segmentation maps.

    python benchmarks/losses_on_maps.py memory   # Two maps of 128 × 128 a domain. It compiles, and runs nothing.
    python benchmarks/losses_on_maps.py time     # Eight maps of 512 × 512, with sampling, beside the example's U-Net.

For "cuda", the program is lowered for a GPU, and then compiled for the CPU. So it has a GPU's blocks, but the CPU
compiler decides which arrays are stored. A program that calls one of CUDA's libraries cannot be compiled in this way.
"""

import argparse
import functools
import math
import re
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from uda_jax import losses

CLASSES = 19
Loss = Callable[..., Any]  # Takes the source's maps, the target's maps, the source's labels, and keywords.


def _correction(source: jax.Array, target: jax.Array, labels: jax.Array, **options: Any) -> jax.Array:
    subsets = jnp.moveaxis(target > 0, -1, 0)
    return losses.correction_discrepancy(source, target, labels, subsets, **options)


def _pfan(source: jax.Array, target: jax.Array, labels: jax.Array) -> jax.Array:
    state, _, _ = losses.pfan_round(losses.pfan_state(CLASSES, CLASSES), source, labels, target)
    return losses.pfan_loss(state, lambda rows: rows[:, 0], source, source, labels, target, 0.5)[0]


def _of_one(loss: Loss) -> Loss:
    return lambda source, target, labels: loss(target)


def _of_two(loss: Loss) -> Loss:
    return lambda source, target, labels, **options: loss(source, target, **options)


def _of_four(loss: Loss) -> Loss:
    return lambda source, target, labels, **options: loss(source, 2 * source, target, 2 * target, **options)


def _of_two_heads(loss: Loss) -> Loss:
    return lambda source, target, labels: loss(jnp.tile(source, 2), labels, jnp.tile(target, 2))


SAMPLED: dict[str, Loss] = {
    "prediction_distribution_discrepancy": lambda source, target, labels, **options: (
        losses.prediction_distribution_discrepancy(source, labels, target, **options)
    ),
    "maximum_mean_discrepancy": _of_two(losses.maximum_mean_discrepancy),
    "joint_maximum_mean_discrepancy": _of_four(losses.joint_maximum_mean_discrepancy),
    "correction_discrepancy": _correction,
    "discriminative_clustering": lambda source, target, labels, **options: losses.discriminative_clustering(
        source, labels, **options
    ),
    "scda_loss": lambda source, target, labels, **options: losses.scda_loss(
        lambda maps: maps, source, labels, target, 0.5, **options
    )[0],
}
_ONE = "batch_nuclear_norm certainty class_imbalance entropy minimum_class_confusion mutual_information"
_TWO = """batch_spectral_penalty classifier_discrepancy correlation_alignment domain_cross_entropy js_divergence
mean_discrepancy multilinear_map prototype_alignment weight_overlap"""
LOSSES: dict[str, Loss] = {
    **SAMPLED,
    **{name: _of_one(getattr(losses, name)) for name in _ONE.split()},
    **{name: _of_two(getattr(losses, name)) for name in _TWO.split()},
    "margin_disparity_discrepancy": _of_four(losses.margin_disparity_discrepancy),
    "symmetric_classification": _of_two_heads(losses.symmetric_classification),
    "symmetric_confusion": _of_two_heads(losses.symmetric_confusion),
    "pfan_loss": _pfan,
}


def gradient_of(loss: Loss) -> Any:
    def total(*arrays: jax.Array, **options: Any) -> jax.Array:
        return jnp.asarray(sum(jnp.sum(part) for part in jax.tree.leaves(loss(*arrays, **options))))

    return jax.jit(jax.value_and_grad(total, (0, 1)))


def memory(loss: Loss) -> dict[str, int | None]:
    """Returns the bytes of temporary memory for each platform, and of the largest array in the program for a GPU."""
    maps = jax.ShapeDtypeStruct((2, 128, 128, CLASSES), jnp.float32)
    arguments = maps, maps, jax.ShapeDtypeStruct(maps.shape[:-1], jnp.int32)

    def temporary(function: Any) -> int:
        return function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    for_gpu = jax.export.export(gradient_of(loss), platforms=["cuda"], disabled_checks=anywhere)(*arguments)
    text = for_gpu.mlir_module()
    arrays = re.findall(r"tensor<((?:\d+x)+)[a-z]+(\d+)>", text)
    return {
        "cpu": temporary(gradient_of(loss)),
        "cuda": None if "@cusolver" in text else temporary(jax.jit(for_gpu.call)),
        "largest": max(math.prod(map(int, shape[:-1].split("x"))) * -(-int(bits) // 8) for shape, bits in arrays),
    }


def print_memory() -> None:
    print("| Loss | CPU, MB | Lowered for cuda, MB | Its largest array, MB |\n|---|---|---|---|")
    for name, loss in LOSSES.items():
        sizes = ("" if size is None else f"{size / 1e6:.0f}" for size in memory(loss).values())
        print(f"| `{name}` | {' | '.join(sizes)} |", flush=True)


def seconds(runs: dict[str, Callable[[], object]]) -> dict[str, np.ndarray]:
    """Times the runs in turn, so that a change in the machine's speed affects all alike. The first round compiles."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(8):
        for name, run in runs.items():
            started = time.perf_counter()
            jax.block_until_ready(run())
            times[name].append(time.perf_counter() - started)
    return {name: np.array(each[1:]) for name, each in times.items()}


def print_times(classes: int) -> None:
    example = runpy.run_path(str(Path(__file__).resolve().parents[1] / "docs" / "examples" / "segmentation.py"))
    random, key = np.random.default_rng(0), jax.random.key(0)
    images, labels = (
        random.integers(256, size=(8, 512, 512, 3), dtype=np.uint8),
        random.integers(classes, size=(8, 512, 512)),
    )
    model = example["UNet"](3, classes, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    def step() -> object:
        example["train_step"](model, optimizer, "source_only", (images, labels, None), 0.5, key)
        return nnx.state(model)

    runs: dict[str, Callable[[], object]] = {"The U-Net's step, with a cross-entropy": step}
    logits = jnp.asarray(random.standard_normal((*labels.shape, classes), np.float32) + 8 * np.eye(classes)[labels])
    arrays = logits[:4], logits[4:], jnp.asarray(labels[:4])
    runs |= {f"`{name}`": functools.partial(gradient_of(loss), *arrays, key=key) for name, loss in SAMPLED.items()}
    times = seconds(runs)
    print(f"| With {classes} classes | Seconds | Share of the step: median (range) |\n|---|---|---|")
    for name, each in times.items():
        shares = np.quantile(each / next(iter(times.values())), [0.5, 0, 1])
        print(f"| {name} | {np.median(each):.2f} | " + "{:.1%} ({:.1%} to {:.1%}) |".format(*shares))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["memory", "time"])
    parser.add_argument("--classes", type=int, default=CLASSES, help="The number of classes when measuring time.")
    flags = parser.parse_args()
    if flags.measure == "memory":
        print_memory()
    else:
        print_times(flags.classes)
