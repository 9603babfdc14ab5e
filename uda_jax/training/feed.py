"""The data that training sees, on the devices or streamed from the disk, and each call's share of it."""

import functools
import math
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from uda_jax.data.rows import StoredRows
from uda_jax.data.sampling import SOURCE, TARGET, BalancedBatches, batch_indices
from uda_jax.data.streaming import read_ahead
from uda_jax.methods.base import Batch
from uda_jax.training.examples import Examples
from uda_jax.training.settings import Settings
from uda_jax.training.sharding import Layout

_SHARE_OF_DEVICE = 0.25  # Of an accelerator's memory. The rest is for the step.
_BYTES_ON_CPU = 500_000_000  # There, streaming costs little: the system keeps the files in whatever memory is spare.
_BYTES_PER_CALL = 64_000_000  # For each host.
_COMMON_ROWS, _MOST_PADDED_BYTES = 2**13, 2**26


class TrainingData(NamedTuple):
    """All that training sees. The inputs are stored pixels, or a frozen backbone's features."""

    source: jax.Array | StoredRows
    source_labels: jax.Array
    target: jax.Array | StoredRows

    @property
    def streamed(self) -> bool:
        return isinstance(self.source, StoredRows)


def fits_on_devices(examples: Examples, memory_limit: int | None) -> bool:
    room = memory_limit * _SHARE_OF_DEVICE if memory_limit else _BYTES_ON_CPU
    return examples.source.nbytes + examples.target.nbytes <= room


def place(examples: Examples, layout: Layout, *, stream: bool) -> TrainingData:
    """Puts the inputs on every device, unless they are to be streamed."""
    if stream:
        return TrainingData(examples.source, layout.replicate(examples.source_labels), examples.target)
    return TrainingData(*layout.replicate((examples.source, examples.source_labels, examples.target)))


class Share(NamedTuple):
    """The part of a call that is split over the devices, by position in the global batch."""

    positions: jax.Array
    streamed: tuple[jax.Array, jax.Array] | None  # Each domain's inputs, as [batch size, step, ...].


class Common(NamedTuple):
    """The part of a call that every device has."""

    resident: tuple[jax.Array, jax.Array] | None  # Each domain's inputs, whole, and perhaps padded.
    source_labels: jax.Array
    indices: jax.Array  # [step, domain, batch size]
    num_steps: jax.Array  # How many of those to run.

    def batch(self, number: ArrayLike, share: Share) -> Batch:
        """This device's rows of the call's step `number`."""
        indices = self.indices[number]
        if self.resident:
            source, target = (self.resident[role][indices[role, share.positions]] for role in (SOURCE, TARGET))
        else:
            source, target = (rows[:, number] for rows in share.streamed or ())
        return Batch(source, target, share.positions, self.source_labels[indices[SOURCE]], indices[TARGET])


class Call(NamedTuple):
    """The inputs of some consecutive steps."""

    steps: range
    share: Share
    common: Common


class Feed:
    """Batches are a pure function of the seed, the step and the round's pool, whether or not they are streamed."""

    def __init__(self, data: TrainingData, settings: Settings, layout: Layout) -> None:
        self._data, self._layout = data, layout
        self._seed, self._batch_size = settings.run.seed, settings.recipe.batch_size
        self._positions = layout.by_device(layout.arranged(np.arange(self._batch_size, dtype=np.int32)))
        self._balanced = BalancedBatches(np.asarray(data.source_labels)) if settings.data.balanced else None
        self._inputs = data if data.streamed else _at_a_common_length(data, layout)
        self.max_steps = _steps_per_call(settings, layout)
        if data.streamed:
            step_bytes = 2 * self._batch_size * data.source.nbytes // len(data.source) // jax.process_count()
            self.max_steps = max(1, min(self.max_steps, _BYTES_PER_CALL // step_bytes))

    def calls(self, stretches: Iterator[range], target_pool: ArrayLike | None) -> Generator[Call, None, None]:
        """A call for each stretch of at most `max_steps`. `target_pool` is the `RoundSummary`'s."""
        pool = np.flatnonzero(False if target_pool is None else target_pool)
        pool = pool if len(pool) else np.arange(self._data.target.shape[0])
        yield from (read_ahead if self._data.streamed else map)(lambda steps: self._call(steps, pool), stretches)

    def _call(self, steps: range, pool: np.ndarray) -> Call:
        data, seed, batch_size = self._data, self._seed, self._batch_size
        indices = np.zeros((self.max_steps, 2, batch_size), np.int32)
        indices[: len(steps), TARGET] = pool[batch_indices(seed, TARGET, len(pool), batch_size, steps)]
        indices[: len(steps), SOURCE] = (
            self._balanced.indices(seed, batch_size, steps)
            if self._balanced
            else batch_indices(seed, SOURCE, data.source.shape[0], batch_size, steps)
        )
        schedule = self._inputs.source_labels, *self._layout.replicate((indices, np.int32(len(steps))))
        if isinstance(data.source, StoredRows) and isinstance(data.target, StoredRows):
            source, target = (self._layout.arranged(indices[:, role].T) for role in (SOURCE, TARGET))
            rows = self._layout.by_device((data.source.selection(source), data.target.selection(target)))
            return Call(steps, Share(self._positions, rows), Common(None, *schedule))
        resident = cast(Any, (self._inputs.source, self._inputs.target))
        return Call(steps, Share(self._positions, None), Common(resident, *schedule))


def _at_a_common_length(data: TrainingData, layout: Layout) -> TrainingData:
    """Pads small domains with rows that no batch draws, so that all tasks of a benchmark share one compiled step."""
    padded_bytes = _COMMON_ROWS * math.prod(data.source.shape[1:]) * data.source.dtype.itemsize
    if max(data.source.shape[0], data.target.shape[0]) > _COMMON_ROWS or padded_bytes > _MOST_PADDED_BYTES:
        return data
    return layout.apply(functools.partial(jax.tree.map, _padded), data)


def _padded(rows: jax.Array) -> jax.Array:
    return jnp.pad(rows, [(0, _COMMON_ROWS - len(rows))] + [(0, 0)] * (rows.ndim - 1))


def _steps_per_call(settings: Settings, layout: Layout) -> int:
    if settings.model.freeze_backbone:
        return 100
    # On a CPU a step through a backbone takes far longer than a call does, and a progress bar should move.
    return 1 if layout.devices[0].platform == "cpu" else 20
