"""The batches of a run. The data either stays on the devices, or is streamed from the disk with Grain.

A batch is a pure function of the seed, the step and the round's selection. So the batches are the same either way, and
the loader has no state to save in a checkpoint.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from uda_jax.data.rows import Rows
from uda_jax.data.sampling import SOURCE, TARGET, BalancedBatches, batch_indices
from uda_jax.methods.base import Batch
from uda_jax.settings.sections import Settings
from uda_jax.training.sharding import Parallelism

_SHARE_OF_DEVICE = 0.25  # The data may take this share of an accelerator's memory. The rest is for the step.
_BYTES_ON_CPU = 500_000_000  # On a CPU, streaming costs little, because the system keeps the files in spare memory.
_BYTES_PER_CALL = 64_000_000  # The most that one host streams for one call.
_COMMON_ROWS, _MOST_PADDED_BYTES = 2**13, 2**26
_READERS = 4
_KEYS_AT_ONCE = 10_000  # Grain needs a sequence, and a run may have any number of steps.

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")


class TrainingData(NamedTuple):
    """All that training sees. The inputs are stored pixels, or the features of a frozen backbone."""

    source: Any  # An array on the devices, or `Rows` on the disk. None in a run without source data.
    source_labels: jax.Array
    target: Any

    @property
    def streamed(self) -> bool:
        return isinstance(self.target, Rows)


class ShardedPart(NamedTuple):
    """The arrays of some batches that are split over the devices, by position in the batch."""

    positions: jax.Array
    streamed: tuple[jax.Array | None, jax.Array] | None  # The inputs of each domain, as [batch size, step, ...].


class ReplicatedPart(NamedTuple):
    """The arrays of some batches that every device has in full."""

    resident: tuple[jax.Array | None, jax.Array] | None  # All inputs of each domain, if they are not streamed.
    source_labels: jax.Array
    indices: jax.Array  # [step, domain, batch size]
    num_steps: jax.Array  # How many steps of `indices` are filled in.

    def batch(self, number: ArrayLike, sharded: ShardedPart) -> Batch:
        """Takes one step's batch out of both parts. It is called inside the compiled program."""
        indices = self.indices[number]

        def inputs_of(domain: int) -> Any:
            if self.resident:
                return jax.tree.map(lambda rows: rows[indices[domain, sharded.positions]], self.resident[domain])
            return jax.tree.map(lambda rows: rows[:, number], sharded.streamed and sharded.streamed[domain])

        source = inputs_of(SOURCE)
        labels = self.source_labels[:0] if source is None else self.source_labels[indices[SOURCE]]
        return Batch(source, inputs_of(TARGET), sharded.positions, labels, indices[TARGET])


class Batches(NamedTuple):
    """The batches of some consecutive steps, which run in one call."""

    steps: range
    sharded: ShardedPart
    replicated: ReplicatedPart


def fits_on_devices(source: Rows, target: Rows, memory_limit: int | None) -> bool:
    return source.nbytes + target.nbytes <= (memory_limit * _SHARE_OF_DEVICE if memory_limit else _BYTES_ON_CPU)


def place_data(
    source: Rows, labels: np.ndarray, target: Rows, parallelism: Parallelism, *, stream: bool
) -> TrainingData:
    """Copies the inputs to every device, unless they are to be streamed."""
    data = TrainingData(source if len(source) else None, labels, target)  # type: ignore[arg-type]
    return data._replace(source_labels=parallelism.replicate(labels)) if stream else parallelism.replicate(data)


class DataLoader:
    def __init__(
        self, data: TrainingData, settings: Settings, parallelism: Parallelism, source_pool: np.ndarray | None = None
    ) -> None:
        """`source_pool` is as in `Task`."""
        self._source_pool = np.arange(data.source_labels.shape[0]) if source_pool is None else source_pool
        self.data, self._settings, self._parallelism = data, settings, parallelism
        batch_size = settings.recipe.batch_size
        self._positions = parallelism.shard_rows(parallelism.with_device_axis(np.arange(batch_size, dtype=np.int32)))
        balanced = settings.data.balanced and data.source is not None and not parallelism.abstract
        self._balanced = BalancedBatches(np.asarray(data.source_labels)[self._source_pool]) if balanced else None
        self._inputs = data if data.streamed else _at_a_common_length(data, parallelism)
        self.max_steps = _steps_per_call(settings, parallelism)
        if data.streamed:
            step_bytes = 2 * batch_size * data.target.nbytes // len(data.target) // jax.process_count()
            self.max_steps = max(1, min(self.max_steps, _BYTES_PER_CALL // step_bytes))

    def load(self, steps: range, target_pool: ArrayLike | None = None) -> Generator[Batches, None, None]:
        """Yields the batches of `steps`. If `target_pool` marks some target images, only those are drawn."""
        pool = np.flatnonzero(False if target_pool is None else target_pool)
        pool = pool if len(pool) else np.arange(self.data.target.shape[0])
        yield from (read_ahead if self.data.streamed else map)(
            functools.partial(self._batches, pool), self._calls(steps)
        )

    def _calls(self, steps: range) -> Iterator[range]:
        """Cuts `steps` so that a call ends wherever the loop must log, evaluate or save."""
        train, start = self._settings.train, steps.start
        periods = list(filter(None, (train.log_every, train.eval_every, train.checkpoint_every)))
        while start < steps.stop:
            stop = min(steps.stop, start + self.max_steps, *((start // every + 1) * every for every in periods))
            yield range(start, stop)
            start = stop

    def _batches(self, pool: np.ndarray, steps: range) -> Batches:
        data, parallelism = self.data, self._parallelism
        seed, batch_size = self._settings.run.seed, self._settings.recipe.batch_size
        indices = np.zeros((self.max_steps, 2, batch_size), np.int32)
        indices[: len(steps), TARGET] = pool[batch_indices(seed, TARGET, len(pool), batch_size, steps)]
        if self._balanced:
            indices[: len(steps), SOURCE] = self._source_pool[self._balanced.indices(seed, batch_size, steps)]
        elif data.source is not None:
            drawn = batch_indices(seed, SOURCE, len(self._source_pool), batch_size, steps)
            indices[: len(steps), SOURCE] = self._source_pool[drawn]
        schedule = self._inputs.source_labels, *parallelism.replicate((indices, np.int32(len(steps))))
        if not data.streamed:
            resident = self._inputs.source, self._inputs.target
            return Batches(steps, ShardedPart(self._positions, None), ReplicatedPart(resident, *schedule))
        source, target = (
            None if rows is None else rows.selection(parallelism.with_device_axis(indices[:, domain].T))
            for domain, rows in ((SOURCE, data.source), (TARGET, data.target))
        )
        streamed = parallelism.shard_rows((source, target))
        return Batches(steps, ShardedPart(self._positions, streamed), ReplicatedPart(None, *schedule))


def read_ahead(load: Callable[[_Key], _Item], keys: Iterator[_Key]) -> Generator[_Item, None, None]:
    """Does what `map(load, keys)` does, but a few items ahead, in threads."""
    import grain  # It is slow to import, and only streaming needs it.

    while window := list(itertools.islice(keys, _KEYS_AT_ONCE)):
        options = grain.ReadOptions(num_threads=_READERS, prefetch_buffer_size=_READERS)
        with contextlib.closing(iter(grain.MapDataset.source(window).map(load).to_iter_dataset(options))) as loaded:
            yield from loaded


def _at_a_common_length(data: TrainingData, parallelism: Parallelism) -> TrainingData:
    """Pads small domains with rows that no batch draws, so that all tasks of a benchmark share one compiled step."""
    padded_bytes = _COMMON_ROWS * math.prod(data.target.shape[1:]) * data.target.dtype.itemsize
    if max(rows.shape[0] for rows in jax.tree.leaves(data)) > _COMMON_ROWS or padded_bytes > _MOST_PADDED_BYTES:
        return data

    def pad(data: TrainingData) -> TrainingData:
        return jax.tree.map(
            lambda rows: jnp.pad(rows, [(0, _COMMON_ROWS - len(rows))] + [(0, 0)] * (rows.ndim - 1)), data
        )

    program = jax.jit(pad, out_shardings=parallelism.replicated)
    return parallelism.replicate(program.eval_shape(data)) if parallelism.abstract else program(data)


def _steps_per_call(settings: Settings, parallelism: Parallelism) -> int:
    if settings.model.freeze_backbone:
        return 100
    # On a CPU, a step through a backbone takes far longer than a call does, and the progress bar should keep moving.
    return 1 if parallelism.devices[0].platform == "cpu" else 20
