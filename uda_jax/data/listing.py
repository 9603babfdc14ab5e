"""A domain's image files and their labels, before any of them is opened."""

import dataclasses
import os
from collections.abc import Callable, Sequence

from uda_jax.buckets import is_in_bucket
from uda_jax.data.stores import Store
from uda_jax.errors import InputError

Reader = Callable[[int], bytes]  # From an image's position in its listing.


@dataclasses.dataclass(frozen=True)
class Listing:
    name: str  # For messages.
    store: Store
    files: Sequence[str]
    labels: Sequence[str | None]
    classes: Sequence[str] = ()  # Where a dataset fixes them.
    missing: Sequence[str] = ()  # The lines of a list that lead to no file.
    # What stands between the files and the decoder, given their hashes: for a benchmark, its tfds builder.
    open_reader: Callable[["Listing", Sequence[str | None]], Reader] | None = None

    def path(self, index: int) -> str:
        file = self.files[index]
        return file if is_in_bucket(file) else os.path.join(self.store.location, file)

    def read(self, index: int) -> bytes:
        return self.store.read(self.files[index])

    def labelled(self, labels: Sequence[str | None]) -> "Listing":
        return dataclasses.replace(self, labels=labels)


def unreadable(problems: Sequence[str]) -> InputError:
    return InputError(
        "\n  ".join([f"Cannot read {len(problems)} of the images:", *problems])
        + "\nReplace or remove them, or set data.skip_unreadable=True to go on without them."
    )
