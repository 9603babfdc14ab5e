"""`uda-jax compile`: a run's programs, compiled at full size for devices that are not there, and what they take."""

import collections
import contextlib
import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.core import Jaxpr, jaxprs_in_params
from ml_collections import ConfigDict

from uda_jax.data.datasets import nominal_sizes
from uda_jax.data.rows import StoredRows
from uda_jax.errors import InputError, unknown
from uda_jax.methods.base import Stage
from uda_jax.models.backbones import NO_WEIGHTS, check_backbone, pooled_width
from uda_jax.progress import in_words
from uda_jax.training import config as config_module
from uda_jax.training import hardware
from uda_jax.training.dispatch import make_program
from uda_jax.training.examples import Examples
from uda_jax.training.feed import fits_on_devices, place
from uda_jax.training.settings import Settings
from uda_jax.training.sharding import make_layout
from uda_jax.training.step import make_step
from uda_jax.training.trainer import Trainer

_GRIDS = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# By gcloud's name: the compiler's name, and a chip's memory. Simulated CPU devices stand in for v5e chips.
_KINDS = {"v5litepod": ("v5e", 16 * 2**30), "v6e": ("v6e", 32 * 2**30), "cpu": ("", 16 * 2**30)}
_COLLECTIVE = re.compile(r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\(")


class Transfer(NamedTuple):
    """A collective in a compiled program."""

    kind: str
    shapes: list[tuple[int, ...]]  # Of its results, on each device.
    size: int  # In bytes.


def compile_and_report(config: ConfigDict, devices_name: str, show: Callable[[str], object]) -> None:
    """Reads no image and no weight. Raises a `TrainingError` if a program does not fit the chips."""
    given = config_module.flatten(config)
    devices, memory = imagined_devices(devices_name)
    settings = config_module.to_settings(config_module.resolve(given, {}, on_cpu=False))
    with hardware.computing(settings):
        trainer = imagined_trainer(settings, devices, memory)
        source, target = trainer.data.source.shape[0], trainer.data.target.shape[0]
        show(
            f"{settings.run.method} on {settings.model.backbone}, in {settings.train.precision}, for {devices_name}, "
            f"with a batch of {settings.recipe.batch_size} for each domain. The data is taken to be {source} source "
            f"and {target} target images, {'streamed' if trainer.data.streamed else 'kept on the devices'}."
        )
        if devices[0].platform == "cpu":
            show("The CPU's compiler splits the work as a TPU's does, but its memory is only a rough guide to a TPU's.")
        for name, compiled in trainer.programs():
            show(f"\n{name}, on each device:\n{_costs(compiled)}")
            if devices[0].platform != "cpu" and _memory(compiled) > memory:
                raise MemoryError
        if lengths := loops_in_steps(trainer):
            show(f"\nOn an accelerator, a step runs {len(lengths)} loops, with {sum(lengths)} iterations in all.")
        else:
            show("\nOn an accelerator, a step runs no loop of a fixed length.")
        if devices[0].platform != "cpu":
            show(f"\nEvery program fits a chip's {in_words(memory)}.")


def imagined_trainer(settings: Settings, devices: Sequence[Any], memory: int) -> Trainer:
    """One that can only compile."""
    model, data = settings.model, settings.data
    if not data.has_images:
        raise InputError("compile sizes a backbone's work, and a run on features has none. Simply start the run.")
    check_backbone(dataclasses.replace(model, weights=NO_WEIGHTS), data.image_size)
    layout = make_layout(settings.run.parallel, settings.recipe.batch_size, devices)
    row: tuple[tuple[int, ...], np.dtype] = (data.stored_side, data.stored_side, 3), np.dtype(np.uint8)
    if model.freeze_backbone:
        row = (pooled_width(model, data.image_size),), np.dtype(np.float32)
    *counts, num_classes = nominal_sizes(data)
    source, target = (StoredRows((), np.zeros((count, 2), np.int64), *row) for count in counts)
    examples = Examples(source, np.zeros(len(source), np.int32), target, None, num_classes)
    placed = place(examples, layout, stream=data.stream or not fits_on_devices(examples, memory))
    unbalanced = dataclasses.replace(settings, data=dataclasses.replace(data, balanced=False))  # That needs the labels.
    return Trainer(unbalanced, placed, num_classes, layout)


def loops_in_steps(trainer: Trainer) -> list[int]:
    """The length of each loop in the stage that has the most iterations. A compiler counts a loop's operations once."""
    state, (call,) = trainer.layout.replicate(trainer.state_shapes()), trainer.feed.calls(iter([range(1)]), None)

    def of_stage(stage: Stage) -> list[int]:
        program = make_program(
            make_step(stage, trainer.settings, trainer.layout), trainer.feed.max_steps, trainer.layout
        )
        return list(loop_lengths(jax.make_jaxpr(program)(state, call.share, call.common).jaxpr))

    return max(map(of_stage, trainer.stages), key=sum)


def loop_lengths(jaxpr: Jaxpr) -> Iterator[int]:
    """Where the code depends on the platform, it follows the branch for an accelerator."""
    for equation in jaxpr.eqns:
        inner = list(jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):
            inner = [branch for branch, its in zip(inner, platforms, strict=True) if its is None or "tpu" in its][:1]
        if equation.primitive.name == "scan":
            yield equation.params["length"]
        for each in inner:
            yield from loop_lengths(each)


def transfers(compiled: Any) -> list[Transfer]:
    found = []
    for results, kind in _COLLECTIVE.findall(compiled.as_text()):
        arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", results)
        shapes = [tuple(map(int, filter(None, lengths.split(",")))) for _, lengths in arrays]
        sizes = (math.prod(shape) * int(bits or 8) // 8 for shape, (bits, _) in zip(shapes, arrays, strict=True))
        found.append(Transfer(kind, shapes, sum(sizes)))
    return found


def _costs(compiled: Any) -> str:
    lines = [f"memory: {in_words(_memory(compiled))}", f"GFLOP: {compiled.cost_analysis().get('flops', 0) / 1e9:.1f}"]
    by_kind = collections.defaultdict(list)
    for transfer in transfers(compiled):
        by_kind[transfer.kind].append(transfer)
    for kind, each in sorted(by_kind.items()):
        largest = max((shape for transfer in each for shape in transfer.shapes), key=math.prod, default=())
        size = in_words(sum(transfer.size for transfer in each))
        lines.append(f"{kind}: {len(each)}, with {size} in all. The largest array is {list(largest)}")
    return "\n".join(f"  {line}" for line in lines)


def _memory(compiled: Any) -> int:
    use = compiled.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return held + use.temp_size_in_bytes + use.generated_code_size_in_bytes


def imagined_devices(name: str) -> tuple[Sequence[Any], int]:
    """Also returns the memory of each."""
    known = {f"{kind}-{count}": (kind, count) for kind in _KINDS for count in _GRIDS}
    if (spelt := name.lower().replace("v5e-", "v5litepod-")) not in known:
        raise unknown("--devices", name, known)
    kind, count = known[spelt]
    generation, memory = _KINDS[kind]
    jax.config.update("jax_platforms", "cpu")
    if kind == "cpu":
        with contextlib.suppress(RuntimeError):  # In a program that has used JAX, the number is fixed.
            jax.config.update("jax_num_cpu_devices", count)
        if jax.device_count() < count:
            raise InputError(f"--devices={name} must come before any other use of JAX. Run it as a command.")
        return jax.devices()[:count], memory
    if not importlib.util.find_spec("libtpu"):
        raise InputError(
            f"--devices={name} needs the TPU's compiler, which runs on x86 Linux: pip install '.[tpu]'. "
            f"Elsewhere, --devices=cpu-{count} shows the operations and the traffic."
        )
    # Without these, libtpu would ask Google Cloud's metadata server what machine this is.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE=spelt, TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0"
    )
    return topologies.get_topology_desc(platform="tpu", topology_name=f"{generation}:{_GRIDS[count]}").devices, memory
