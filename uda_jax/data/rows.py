"""Arrays that stay on the disk, split into shards, and are read a few rows at a time."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uda_jax.data.cache import cache_entry, damaged, entry_name, entry_named

ROWS_FILE = "rows.npy"
_SHARD_ROWS = 1024  # The average number of rows in a shard is at most this.


@dataclasses.dataclass(frozen=True, eq=False)
class StoredRows:
    """An array on the disk. Indexing it reads the selected rows.

    It uses no memory map, so a process holds only the rows that it asks for. It is safe to share between threads.
    """

    entries: tuple[Path, ...]
    places: np.ndarray  # `[rows, ..., 2]`. For each row, the number of its entry and its byte offset in that file.
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.places.shape[:-1], *self.row_shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, indices: Any) -> np.ndarray:
        places = self.places[indices]
        rows = np.empty((places.size // 2, math.prod(self.row_shape)), self.dtype)
        wanted = sorted(zip(places.reshape(-1, 2).tolist(), itertools.count()))
        for number, reads in itertools.groupby(wanted, lambda read: read[0][0]):
            with open(self.entries[number] / ROWS_FILE, "rb", buffering=0) as file:
                for (_, offset), row in reads:
                    file.seek(offset)
                    if file.readinto(rows[row]) != rows.strides[0]:
                        raise damaged(self.entries[number])
        return rows.reshape(*places.shape[:-1], *self.row_shape)

    def selection(self, indices: Sequence[int] | np.ndarray) -> "StoredRows":
        """Selects rows without reading them."""
        return dataclasses.replace(self, places=self.places[indices])

    def described(self) -> dict[str, Any]:
        """Returns plain values, with which another host can find the same rows in its own copy of the cache."""
        entries = [entry_name(entry) for entry in self.entries]
        return {"entries": entries, "places": self.places, "row_shape": list(self.row_shape), "dtype": self.dtype.name}

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> "StoredRows":
        entries = tuple(map(entry_named, described["entries"]))
        return cls(entries, described["places"], tuple(described["row_shape"]), np.dtype(described["dtype"]))


def stored_rows(entry: Path) -> StoredRows:
    """The array that a cache entry holds."""
    try:
        array = np.load(entry / ROWS_FILE, mmap_mode="r")
    except (ValueError, EOFError, FileNotFoundError) as error:
        raise damaged(entry) from error
    offsets = array.offset + np.arange(len(array)) * (array.nbytes // len(array))
    return StoredRows((entry,), np.stack([np.zeros_like(offsets), offsets], axis=1), array.shape[1:], array.dtype)


def concatenated(parts: Sequence[StoredRows]) -> StoredRows:
    firsts = itertools.accumulate((len(part.entries) for part in parts), initial=0)
    places = np.concatenate([part.places + np.array([first, 0]) for part, first in zip(parts, firsts, strict=False)])
    return dataclasses.replace(parts[0], entries=tuple(e for part in parts for e in part.entries), places=places)


class Shard(NamedTuple):
    """A cache entry with one row for each of some distinct images."""

    entry: Path
    hashes: list[str]


def shards_of(hashes: Iterable[str], kind: str, *dependencies: Any) -> list[Shard]:
    """Groups images into shards by the first bits of their hashes.

    Adding, removing or changing one image then affects only its own shard, and the other shards stay valid.
    """
    distinct = sorted(set(hashes))
    bits = ((len(distinct) - 1) // _SHARD_ROWS).bit_length()
    groups = (list(group) for _, group in itertools.groupby(distinct, lambda text: int(text[:8], 16) >> (32 - bits)))
    return [Shard(cache_entry(kind, group, dependencies), group) for group in groups]


def rows_in(shards: Sequence[Shard], hashes: Iterable[str]) -> StoredRows:
    """Returns the row for each of `hashes`. The shards must already be built."""
    row_of = {text: row for row, text in enumerate(text for shard in shards for text in shard.hashes)}
    rows = np.fromiter((row_of[text] for text in hashes), np.int64)
    return concatenated([stored_rows(shard.entry) for shard in shards]).selection(rows)
