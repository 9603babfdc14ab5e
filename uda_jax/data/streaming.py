"""Reading ahead of the devices, with Grain."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

_Key = TypeVar("_Key")
_Loaded = TypeVar("_Loaded")
_READERS = 4
_KEYS_AT_ONCE = 10_000  # Grain needs a sequence, and a run may have any number of steps.


def read_ahead(load: Callable[[_Key], _Loaded], keys: Iterator[_Key]) -> Generator[_Loaded, None, None]:
    """`map(load, keys)`, a few ahead, in threads. The order is that of `keys`, so there is no state to checkpoint."""
    import grain  # Slow to import, and only needed here.

    while window := list(itertools.islice(keys, _KEYS_AT_ONCE)):
        options = grain.ReadOptions(num_threads=_READERS, prefetch_buffer_size=_READERS)
        with contextlib.closing(iter(grain.MapDataset.source(window).map(load).to_iter_dataset(options))) as loaded:
            yield from loaded
