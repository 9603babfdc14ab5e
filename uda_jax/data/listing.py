"""A domain's image files before they are decoded: their names, their labels and the hashes of their content."""

import dataclasses
import json
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from uda_jax.data.bands import BandsError, parse_bands
from uda_jax.data.cache import cache_entry, shared_entry
from uda_jax.data.decode import deep_values
from uda_jax.data.domain import content_hash
from uda_jax.data.intensities import extremes_of, parse_range, require_usual_range
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import Store
from uda_jax.errors import InputError
from uda_jax.progress import progress_bar
from uda_jax.storage.buckets import is_in_bucket
from uda_jax.storage.files import atomically

IMAGES_LOOKED_AT = 64

_FILES_PER_TASK = 64
_EIGHT_BITS = (".jpg", ".jpeg", ".jfif", ".gif", ".bmp", ".webp", ".avif", ".heic", ".heif")


@dataclasses.dataclass(frozen=True)
class Listing:
    name: str  # What messages call this domain.
    store: Store
    files: Sequence[str]
    labels: Sequence[str | None]
    classes: Sequence[str] = ()  # Set if the dataset has a fixed list of classes.
    missing: Sequence[str] = ()  # One message for each line of a list whose file was not found.

    def path(self, index: int) -> str:
        file = self.files[index]
        return file if is_in_bucket(file) else os.path.join(self.store.location, file)

    def read(self, index: int) -> bytes:
        return self.store.read(self.files[index])

    def labelled(self, labels: Sequence[str | None]) -> "Listing":
        return dataclasses.replace(self, labels=labels)

    def selection(self, indices: Sequence[int]) -> "Listing":
        files, labels = [self.files[index] for index in indices], [self.labels[index] for index in indices]
        return dataclasses.replace(self, files=files, labels=labels)


def unreadable(problems: Sequence[str]) -> InputError:
    return InputError(
        "\n  ".join([f"Cannot read {len(problems)} of the images:", *problems])
        + "\nReplace or remove them, or set data.skip_unreadable=True to go on without them."
    )


def require_known_values(listing: Listing, settings: DataSettings) -> None:
    """Looks at a sample of the images, to stop at once if they need `data.bands` or `data.intensity_range`."""
    has_range, bands = parse_range(settings.intensity_range), parse_bands(settings.bands)
    rows = [row for row, file in enumerate(listing.files) if not file.lower().endswith(_EIGHT_BITS)]
    extremes = []
    for row in rows[:: max(1, len(rows) // IMAGES_LOOKED_AT)]:
        try:
            with warnings.catch_warnings(action="ignore"):
                values = deep_values(listing.read(row), bands)
        except BandsError as error:
            raise InputError(f"Cannot read {listing.path(row)}: {error}.") from None
        except Exception:  # Decoding will report it.
            continue
        if values is not None and not has_range:
            extremes.append(extremes_of(values))
    require_usual_range(listing.name, extremes)


def content_hashes(listing: Listing) -> tuple[list[str | None], list[str]]:
    """Returns each file's content hash, or None if it cannot be read, and a message for each unreadable file.

    The hashes are remembered in the cache, so a file is read again only if it may have changed.
    """
    record = shared_entry(cache_entry("hashes", listing.store.location, listing.name)).with_suffix(".json")
    try:
        known = json.loads(record.read_bytes())
    except (OSError, ValueError):
        known = {}
    # The stamps are taken before the files are read, so a file that changes in between is read again next time.
    title = f"Checking {os.path.basename(listing.name)}"
    with progress_bar(title, len(listing.files), "file", iterable=listing.files, delay=2) as names:
        keys = [_key(listing, name) for name in names]
    hashes: list[str | None] = [known.get(key) for key in keys]
    problems = []

    def identify(indices: list[int]) -> int:
        for index in indices:
            try:
                hashes[index] = content_hash(listing.read(index))
            except OSError as error:
                problems.append(f"{listing.path(index)}: {error.strerror or error}")
        return len(indices)

    if new := [index for index, text in enumerate(hashes) if text is None]:
        tasks = [new[start : start + _FILES_PER_TASK] for start in range(0, len(new), _FILES_PER_TASK)]
        with (
            ThreadPoolExecutor(os.cpu_count()) as pool,
            progress_bar(f"Reading {os.path.basename(listing.name)}", len(new), "file", delay=2) as bar,
        ):
            for count in pool.map(identify, tasks):
                bar.update(count)
    if (current := {key: text for key, text in zip(keys, hashes, strict=True) if key and text}) != known:
        with atomically(record) as scratch:
            scratch.write_text(json.dumps(current))
    return hashes, problems


def content_order(hashes: Sequence[str | None]) -> list[int]:
    """The positions of the files that have a hash, sorted by that hash."""
    return sorted((index for index, text in enumerate(hashes) if text), key=lambda index: str(hashes[index]))


def _key(listing: Listing, name: str) -> str | None:
    try:
        stamp = listing.store.stamp(name)
    except OSError:  # The error is reported later, when the file is read.
        return None
    return stamp and f"{name} {stamp}"
