"""`uda-jax compile`: a run's programs, compiled at full size for devices that are not there, and what they take."""

import argparse
import collections
import contextlib
import importlib.util
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.core import Jaxpr, jaxprs_in_params

from uda_jax.cli.terminal import show
from uda_jax.data.rows import Rows
from uda_jax.errors import InputError, unknown
from uda_jax.methods.base import DomainOutputs, Stage
from uda_jax.models.backbones import pooled_width
from uda_jax.models.checks import check_backbone
from uda_jax.progress import in_words
from uda_jax.settings.config_files import load_config
from uda_jax.settings.defaults import settings_of
from uda_jax.settings.sections import Settings
from uda_jax.tasks.domains import nominal_sizes
from uda_jax.training.data_loader import DataLoader, fits_on_devices, place_data
from uda_jax.training.precision import computing
from uda_jax.training.rounds import jit_begin_round, predict_with
from uda_jax.training.row_mapping import ROWS_PER_DEVICE
from uda_jax.training.sharding import Parallelism, make_parallelism
from uda_jax.training.snapshot import features_and_logits
from uda_jax.training.state import TrainState, seed_key, sizes_of, state_initialiser
from uda_jax.training.step import make_steps

_GRIDS = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# For each of gcloud's names: the compiler's name and a chip's memory. Simulated CPU devices stand in for v5e chips.
_KINDS = {"v5litepod": ("v5e", 16 * 2**30), "v6e": ("v6e", 32 * 2**30), "cpu": ("", 16 * 2**30)}
_COLLECTIVE = re.compile(r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\(")


class Transfer(NamedTuple):
    """A collective in a compiled program."""

    kind: str
    shapes: list[tuple[int, ...]]  # The shapes of its results on each device.
    size: int  # In bytes.


class AbstractRun(NamedTuple):
    """A run whose arrays are only shapes, so that it can be compiled but not run."""

    state: TrainState
    loader: DataLoader
    parallelism: Parallelism

    def steps(self, stage: Stage) -> tuple[jax.stages.Wrapped, tuple[object, ...]]:
        """The program that runs the steps of `stage`, and its arguments."""
        (batches,) = self.loader.load(range(1))
        program = make_steps(stage, self.state, self.loader.max_steps, self.parallelism)
        return program, (self.state, batches.sharded, batches.replicated)


def run(arguments: argparse.Namespace, overrides: dict[str, str]) -> None:
    """Reads no image and no weight. Raises a `TrainingError` if a program does not fit the chips."""
    config, devices_name = load_config(arguments.config, overrides), arguments.devices
    devices, memory = absent_devices(devices_name)
    settings = settings_of(config, for_tpu=True)
    with computing(settings):
        run = abstract_run(settings, devices, memory)
        data = run.loader.data
        show(
            f"{settings.run.method} on {settings.model.backbone}, in {settings.train.precision}, for {devices_name}, "
            f"with a batch of {settings.recipe.batch_size} for each domain. The data is taken to be "
            f"{data.source.shape[0]} source and {data.target.shape[0]} target images, "
            f"{'streamed' if data.streamed else 'kept on the devices'}."
        )
        if devices[0].platform == "cpu":
            show("The CPU's compiler splits the work as a TPU's does, but its memory is only a rough guide to a TPU's.")
        for name, compiled in programs(run):
            show(f"\n{name}, on each device:\n{_costs(compiled)}")
            if devices[0].platform != "cpu" and _memory(compiled) > memory:
                raise MemoryError
        if lengths := loops_in_steps(run):
            show(f"\nOn an accelerator, a step runs {len(lengths)} loops, with {sum(lengths)} iterations in all.")
        else:
            show("\nOn an accelerator, a step runs no loop of a fixed length.")
        if devices[0].platform != "cpu":
            show(f"\nEvery program fits a chip's {in_words(memory)}.")


def abstract_run(settings: Settings, devices: Sequence[jax.Device], memory: int) -> AbstractRun:
    model, data = settings.model, settings.data
    if not data.has_images:
        raise InputError("compile measures a backbone's work, and a run on features has none. Simply start the run.")
    check_backbone(model, data.image_size, inherits=True)
    parallelism = make_parallelism(settings.run.parallel, settings.recipe.batch_size, devices)
    row: tuple[tuple[int, ...], np.dtype] = (data.stored_side, data.stored_side, 3), np.dtype(np.uint8)
    if model.freeze_backbone:
        row = (pooled_width(model, data.image_size),), np.dtype(np.float32)
    *counts, num_classes = nominal_sizes(data)
    source, target = (Rows((), np.zeros((count, 2), int), *row) for count in counts)
    stream = data.stream or not fits_on_devices(source, target, memory)
    placed = place_data(source, np.zeros(len(source), np.int32), target, parallelism, stream=stream)
    initialise = state_initialiser(settings, target, sizes_of(settings, num_classes, len(target)), parallelism)
    state = parallelism.shard_state(jax.eval_shape(initialise, seed_key(settings), {}))
    return AbstractRun(state, DataLoader(placed, settings, parallelism), parallelism)


def programs(run: AbstractRun) -> Iterator[tuple[str, jax.stages.Compiled]]:
    """Compiles each program of the run, and yields it with a title."""
    state, data, parallelism = run.state, run.loader.data, run.parallelism
    chunk, variables = ROWS_PER_DEVICE * len(parallelism.devices), parallelism.unshard(state.variables)

    def rows(count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *data.target.shape[1:]), data.target.dtype, sharding=parallelism.by_rows)

    def start_of_a_round(stage: Stage) -> jax.stages.Lowered:
        program, number = jit_begin_round(stage, state, data, parallelism), parallelism.replicate(np.array(0, np.int32))
        if not data.streamed:
            return program.lower(state, data, number)
        padded = (rows(-(-len(domain) // chunk) * chunk) for domain in (data.source, data.target))
        source, target = (
            parallelism.shard_rows(jax.eval_shape(predict_with(state), variables, inputs)) for inputs in padded
        )
        return program.lower(state, DomainOutputs(number, source, data.source_labels, target))

    for number, stage in enumerate(state.stages, start=1):
        of_stage = f" of stage {number}" if len(state.stages) > 1 else ""
        program, arguments = run.steps(stage)
        yield f"A step{of_stage}", program.lower(*arguments).compile()
        if stage.begin_round:
            yield f"The start of a round{of_stage}", start_of_a_round(stage).compile()
    predict = features_and_logits(state, parallelism).on_rows
    yield f"Predicting {chunk} images", predict.lower(variables, rows(chunk)).compile()


def loops_in_steps(run: AbstractRun) -> list[int]:
    """The length of each loop in the stage with the most iterations. A compiler counts a loop's work only once."""
    traced = (jax.make_jaxpr(program)(*arguments) for program, arguments in map(run.steps, run.state.stages))
    return max((list(loop_lengths(each.jaxpr)) for each in traced), key=sum)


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


def absent_devices(name: str) -> tuple[Sequence[jax.Device], int]:
    """Returns devices that programs can be compiled for, and the memory of each."""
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
