"""Turns listings into domains. Each image is decoded once, using all cores, and stored in a shard of the cache."""

import contextlib
import functools
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from uda_jax.data.cache import built, cache_folder, damaged, require_space, synchronise
from uda_jax.data.decode import decode
from uda_jax.data.domain import Domain, content_hash
from uda_jax.data.listing import Listing, content_hashes, require_known_values
from uda_jax.data.rows import ROWS_FILE, Rows, Shard, rows_in, shards_of
from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError
from uda_jax.progress import in_words, progress_bar

# An image that cannot be decoded gets a blank row and a line in this file, so the rest of its shard is still usable.
_PROBLEMS_FILE = "unreadable.json"

_log = logging.getLogger(__name__)


def prepare(listings: Sequence[Listing], settings: DataSettings) -> list[Domain]:
    """Returns a domain for each listing. Images that cannot be read are left out, and named in `Domain.unreadable`."""
    plans = []
    for listing in listings:
        require_known_values(listing, settings)
        hashes, unopened = content_hashes(listing)
        plans.append((listing, hashes, unopened, shards_of(filter(None, hashes), "pixels", *settings.decoding)))
    sizes = {shard.entry: len(shard.hashes) for *_, shards in plans for shard in shards}
    synchronise(sizes)
    count = sum(size for entry, size in sizes.items() if not entry.exists())
    announce_preparation(count, count * settings.stored_bytes)
    domains = []
    for listing, hashes, unopened, shards in plans:
        _decode_missing(listing, hashes, shards, settings)
        rows = functools.partial(rows_in, shards)
        domains.append(domain_of(listing, hashes, unopened, [shard.entry for shard in shards], rows))
    return domains


def announce_preparation(count: int, size: int) -> None:
    if count:
        _log.info("Preparing %d images, which will take up to %s in %s.", count, in_words(size), cache_folder())
        require_space(size)


def domain_of(
    listing: Listing,
    hashes: Sequence[str | None],
    unopened: Sequence[str],
    entries: Sequence[Path],
    rows: Callable[[Iterable[str]], Rows],
) -> Domain:
    """`entries` are those that `write_decoded` has filled, and `rows` finds the pixels of some hashes."""
    problem_of: dict[str, str] = {}
    for entry in entries:
        try:
            problem_of |= json.loads((entry / _PROBLEMS_FILE).read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise damaged(entry) from error
    problems = [*listing.missing, *unopened]
    problems += [f"{listing.path(n)}: {problem_of[text]}" for n, text in enumerate(hashes) if text in problem_of]
    kept = {index: text for index, text in enumerate(hashes) if text and text not in problem_of}
    if not kept:
        raise InputError("\n  ".join([f"No image of {listing.name} can be read. Replace them:", *sorted(problems)]))
    return Domain(
        name=listing.name,
        pixels=rows(kept.values()),
        paths=[listing.path(index) for index in kept],
        labels=[listing.labels[index] for index in kept],
        hashes=list(kept.values()),
        classes=listing.classes,
        unreadable=problems,
    ).in_content_order()


@contextlib.contextmanager
def pillow_silenced() -> Iterator[None]:
    """Pillow's warnings are about size or metadata, and do not say which file they mean."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield


def pixels_or_problem(file: bytes, settings: DataSettings) -> np.ndarray | str:
    try:
        return decode(file, *settings.decoding)
    except MemoryError:  # The image is not at fault, so it must not be recorded as unreadable.
        raise
    except Exception as error:  # Pillow's decoders raise many types, from SyntaxError to struct.error.
        return str(error) or type(error).__name__


def write_decoded(
    folder: Path, hashes: Sequence[str], results: Iterable[np.ndarray | str], side: int, on_row: Callable[[], object]
) -> None:
    """Stores the results of `pixels_or_problem`. With a `side` of 0, it stores only the problems."""
    problems = {}
    # The rows are written one by one, since a full disk kills a process that writes through a memory map.
    with (folder / ROWS_FILE).open("wb") as output:
        header = {"descr": "|u1", "fortran_order": False, "shape": (len(hashes), side, side, 3)}
        np.lib.format.write_array_header_1_0(output, header)
        for text, result in zip(hashes, results, strict=True):
            if isinstance(result, str):
                problems[text], result = result, np.zeros((side, side, 3), np.uint8)
            output.write(result[:side, :side].tobytes())
            on_row()
    (folder / _PROBLEMS_FILE).write_text(json.dumps(problems))


def _decode_missing(
    listing: Listing, hashes: Sequence[str | None], shards: Sequence[Shard], settings: DataSettings
) -> None:
    if not (missing := [shard for shard in shards if not shard.entry.exists()]):
        return
    index_of = {text: index for index, text in enumerate(hashes)}

    def decoded(text: str) -> np.ndarray | str:
        if content_hash(file := listing.read(index_of[text])) != text:
            raise InputError(f"{listing.path(index_of[text])} changed while it was read. Run the command again.")
        return pixels_or_problem(file, settings)

    def write(shard: Shard, folder: Path) -> None:
        write_decoded(folder, shard.hashes, pool.map(decoded, shard.hashes), settings.stored_side, bar.update)

    total = sum(len(shard.hashes) for shard in shards)
    done = total - sum(len(shard.hashes) for shard in missing)
    # Pillow releases the GIL while it decodes and resizes, so threads can use all cores.
    with (
        pillow_silenced(),
        ThreadPoolExecutor(os.cpu_count()) as pool,
        progress_bar(f"Decoding {os.path.basename(listing.name)}", total, "image", initial=done) as bar,
    ):
        for shard in missing:
            built(shard.entry, functools.partial(write, shard))
            done += len(shard.hashes)
            bar.update(done - bar.n)  # If another run built the shard, the bar has not moved yet.
