"""The content hash of each file of a listing. A file is read again only if it may have changed."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

from uda_jax.data.cache import cache_entry, shared_entry
from uda_jax.data.domain import content_hash
from uda_jax.data.listing import Listing
from uda_jax.files import atomically
from uda_jax.progress import progress_bar

_FILES_PER_TASK = 64


def content_hashes(listing: Listing) -> tuple[list[str | None], list[str]]:
    """Each file's hash, or None; and what is wrong with those that have none."""
    record = shared_entry(cache_entry("hashes", listing.store.location, listing.name)).with_suffix(".json")
    try:
        known = json.loads(record.read_bytes())
    except (OSError, ValueError):
        known = {}
    # The stamps come first, so a file that changes from here on is read again next time.
    keys = [_key(listing, name) for name in listing.files]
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


def _key(listing: Listing, name: str) -> str | None:
    try:
        stamp = listing.store.stamp(name)
    except OSError:  # Reading it will say what is wrong.
        return None
    return stamp and f"{name} {stamp}"
