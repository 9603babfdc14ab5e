"""The rows of a domain: its pixels or its features. They may be on the disk, and are read a few at a time."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple, Protocol

import numpy as np

from uda_jax.data.cache import cache_entry, damaged

ROWS_FILE = "rows.npy"
_SHARD_ROWS = 1024  # The average number of rows in a shard is at most this.

Indices = Sequence[int] | np.ndarray | slice


class Readable(Protocol):
    """A NumPy array, or an array in the cache. Several threads may read it at once."""

    def __getitem__(self, positions: np.ndarray, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class CachedArray:
    """An `.npy` file in the cache. It uses no memory map, so a process holds only the rows that it asks for."""

    entry: Path
    offset: int
    row_shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        rows = np.empty((len(positions), math.prod(self.row_shape)), self.dtype)
        with open(self.entry / ROWS_FILE, "rb", buffering=0) as file:
            for row, position in zip(rows, positions.tolist(), strict=True):
                file.seek(self.offset + position * row.nbytes)
                if file.readinto(row) != row.nbytes:
                    raise damaged(self.entry)
        return rows.reshape(len(rows), *self.row_shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of some arrays, in any order. Indexing reads them, and `selection` does not."""

    arrays: tuple[Readable, ...]
    places: np.ndarray  # `[rows, ..., 2]`. For each row, the number of its array and its position in that.
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, array: Readable, shape: Sequence[int], dtype: np.dtype) -> "Rows":
        return cls((array,), np.stack([np.zeros(shape[0], int), np.arange(shape[0])], axis=1), tuple(shape[1:]), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.places.shape[:-1], *self.row_shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def entries(self) -> list[Path]:
        """The entries of the cache that hold these rows."""
        used = (self.arrays[number] for number in np.unique(self.places[..., 0]))
        return [array.entry for array in used if hasattr(array, "entry")]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, indices: Indices | int | EllipsisType) -> np.ndarray:
        places = self.places[indices]
        numbers, positions = places.reshape(-1, 2).T
        rows = np.empty((len(numbers), *self.row_shape), self.dtype)
        for number in np.unique(numbers):
            rows[numbers == number] = self.arrays[number][positions[numbers == number]]
        return rows.reshape(*places.shape[:-1], *self.row_shape)

    def selection(self, indices: Indices) -> "Rows":
        return dataclasses.replace(self, places=self.places[indices])

    def in_parts(self, size: int = 4096) -> Iterator[tuple[np.ndarray, "Rows"]]:
        """Yields the positions and the rows of parts that are small enough for the memory."""
        for part in np.array_split(np.arange(len(self)), math.ceil(len(self) / size)):
            yield part, self.selection(part)


def rows_in_memory(array: np.ndarray) -> Rows:
    return Rows.of(array, array.shape, array.dtype)


def stored_rows(entry: Path) -> Rows:
    """The array that a cache entry holds."""
    try:
        array = np.load(entry / ROWS_FILE, mmap_mode="r")
    except (ValueError, EOFError, FileNotFoundError) as error:
        raise damaged(entry) from error
    return Rows.of(CachedArray(entry, array.offset, array.shape[1:], array.dtype), array.shape, array.dtype)


def concatenated(parts: Sequence[Rows]) -> Rows:
    firsts = itertools.accumulate((len(part.arrays) for part in parts), initial=0)
    places = np.concatenate([part.places + np.array([first, 0]) for part, first in zip(parts, firsts, strict=False)])
    return dataclasses.replace(parts[0], arrays=tuple(array for part in parts for array in part.arrays), places=places)


class Shard(NamedTuple):
    """A cache entry with one row for each of some distinct images."""

    entry: Path
    hashes: list[str]


def shards_of(hashes: Iterable[str], kind: str, *dependencies: object) -> list[Shard]:
    """Groups images into shards by the first bits of their hashes.

    Adding, removing or changing one image then affects only its own shard, and the other shards stay valid.
    """
    distinct = sorted(set(hashes))
    bits = ((len(distinct) - 1) // _SHARD_ROWS).bit_length()
    groups = (list(group) for _, group in itertools.groupby(distinct, lambda text: int(text[:8], 16) >> (32 - bits)))
    return [Shard(cache_entry(kind, group, dependencies), group) for group in groups]


def rows_in(shards: Sequence[Shard], hashes: Iterable[str]) -> Rows:
    """Returns the row for each of `hashes`. The shards must already be built."""
    row_of = {text: row for row, text in enumerate(text for shard in shards for text in shard.hashes)}
    rows = np.fromiter((row_of[text] for text in hashes), np.int64)
    return concatenated([stored_rows(shard.entry) for shard in shards]).selection(rows)
