"""The images of a benchmark, which Grain reads from the ArrayRecord files of its tfds builder and decodes."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from uda_jax.data.cache import damaged
from uda_jax.data.decode import decode
from uda_jax.data.settings import Decoding

_Mapped = TypeVar("_Mapped")


@dataclasses.dataclass(frozen=True)
class ImageRecords:
    """One split that a builder has prepared in the cache. Indexing it gives pixels."""

    entry: Path
    decoding: Decoding

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        return np.stack(list(self.map(lambda file: decode(file, *self.decoding), positions.tolist())))

    def map(self, function: Callable[[bytes], _Mapped], positions: Sequence[int]) -> Iterator[_Mapped]:
        """Applies `function` to the files of some images, on all cores."""
        import grain  # Both are slow to import.

        from uda_jax.data.tfds_datasets import stored_values

        def file_at(position: int) -> bytes:
            try:
                return stored_values(source[position])["image"].bytes_list.value[0]
            except (RuntimeError, ValueError, IndexError) as error:
                raise damaged(self.entry) from error

        source, threads = self._source, min(os.cpu_count() or 1, len(positions))
        images = grain.MapDataset.source(positions).map(file_at).map(function)
        with contextlib.closing(iter(images.to_iter_dataset(grain.ReadOptions(threads, 4 * threads)))) as mapped:
            yield from mapped

    @functools.cached_property
    def _source(self) -> Sequence[bytes]:
        import grain

        try:
            return grain.sources.ArrayRecordDataSource(sorted(map(str, self.entry.rglob("*.array_record-*"))))
        except (RuntimeError, ValueError) as error:
            raise damaged(self.entry) from error

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Another host opens the files itself."""
        return ImageRecords, (self.entry, self.decoding)
