"""Loads a benchmark's domains for a run. The examples pass through the benchmark's tfds builder into the pixel cache.

Each `locate_` function takes the settings, the (domain, split) pairs that the run needs, and the seed. It makes the
quick checks, and returns a function that does the slow work.

tfds and the builders are imported inside the functions that need them. The import is slow, and a run whose pixels are
already cached never calls those functions.
"""

import contextlib
import dataclasses
import functools
import io
import json
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from uda_jax.data.benchmarks.copies import Copy
from uda_jax.data.benchmarks.digits import DATASETS, SplitFiles, split_files, warn_if_count_differs
from uda_jax.data.benchmarks.domainnet import DOMAINNET, DomainNetFiles
from uda_jax.data.benchmarks.photos import PhotoBenchmark
from uda_jax.data.cache import built, cache_entry, damaged, require_space
from uda_jax.data.domain import Domain, content_hash
from uda_jax.data.listing import Listing, Reader, content_order, unreadable
from uda_jax.data.pixels import prepare
from uda_jax.data.rows import ROWS_FILE, stored_rows
from uda_jax.data.sampling import SOURCE, TARGET, sample_indices
from uda_jax.data.settings import DataSettings
from uda_jax.progress import progress_bar

Splits = Sequence[tuple[str, str]]  # Pairs of a domain and a split.

# When they adapt between MNIST and USPS, the papers train on this many images of each (Long et al., ICCV 2013).
SAMPLE_SIZES = {"mnist": 2000, "usps": 1800}

_log = logging.getLogger(__name__)


def locate_photos(
    benchmark: PhotoBenchmark,
    list_domain: Callable[[Copy, str], Listing],
    settings: DataSettings,
    wanted: Splits,
    seed: int,
) -> Callable[[], list[Domain]]:
    copy = benchmark.copy_in(settings.root)
    listings = [_checked(benchmark, list_domain(copy, domain), domain, split, settings) for domain, split in wanted]
    return functools.partial(prepare, listings, settings)


def locate_domainnet(settings: DataSettings, wanted: Splits, seed: int) -> Callable[[], list[Domain]]:
    domains = list(dict.fromkeys(domain for domain, _ in wanted))
    files = DomainNetFiles(DOMAINNET.copy_in(settings.root) if settings.root else None, domains)
    files.announce_downloads(wanted, settings.stored_bytes)

    def download_and_prepare() -> list[Domain]:
        found = files.listings()
        listings = [_checked(DOMAINNET, found[domain][split], domain, split, settings) for domain, split in wanted]
        return prepare(listings, settings)

    return download_and_prepare


def locate_digits(settings: DataSettings, wanted: Splits, seed: int) -> Callable[[], list[Domain]]:
    def load() -> list[Domain]:
        parts = [load_digits(settings.root, domain, settings.stored_side, split) for domain, split in wanted]
        trained_on = [domain for domain, split in wanted if split == "train"]
        if settings.subsample and sorted(trained_on) == sorted(SAMPLE_SIZES):
            for role in (SOURCE, TARGET):
                sample = sample_indices(seed, role, len(parts[role].paths), SAMPLE_SIZES[trained_on[role]])
                parts[role] = parts[role].selection(sample.tolist())
        return parts

    return load


def load_digits(root: str, domain: str, side: int, split: str = "train") -> Domain:
    files = split_files(root, domain, split)
    identity = domain, split, [content_hash(path.read_bytes()) for path in files.paths]
    entry = built(cache_entry("digits", identity, side), lambda folder: _resize_digits(folder, files, identity, side))
    try:
        listing = json.loads((entry / "examples.json").read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(entry) from error
    warn_if_count_differs(files, len(listing["indices"]))
    paths = tuple(f"{domain}/{split}/{index}" for index in listing["indices"])
    labels = tuple(listing["labels"])
    return Domain(f"{domain} {split}", stored_rows(entry), paths, labels, listing["hashes"], sorted(set(labels)))


def _checked(benchmark: PhotoBenchmark, listing: Listing, domain: str, split: str, settings: DataSettings) -> Listing:
    """Checks the listing, and returns one whose images will be read through the benchmark's builder."""
    if listing.missing and not settings.skip_unreadable:
        raise unreadable(listing.missing)
    benchmark.warn_if_counts_differ(listing, domain, split)
    return dataclasses.replace(listing, open_reader=functools.partial(_photo_reader, benchmark.name, domain, split))


def _photo_reader(name: str, domain: str, split: str, listing: Listing, hashes: Sequence[str | None]) -> Reader:
    """Prepares one split with its builder, unless the cache has it, and returns a function that reads an image."""
    from uda_jax.data.tfds_datasets import prepared, records, stored_values
    from uda_jax.datasets import DomainNet, ImageClef, Office31, OfficeHome

    builder = {each.name: each for each in (Office31, OfficeHome, ImageClef, DomainNet)}[name]
    indices = content_order(hashes)  # The decoder asks for the images in this order, so it reads one shard at a time.
    content = [(hashes[index], listing.files[index], listing.labels[index]) for index in indices]
    make_builder = functools.partial(builder, config=domain, listings={split: listing.selection(indices)})
    ready = prepared(make_builder, name, str(builder.VERSION), domain, split, listing.classes, content)
    position = {index: number for number, index in enumerate(indices)}
    lock = threading.Lock()  # A data source is not safe to share between threads.

    # A data source keeps every shard that it has read open. Using one for each shard lets finished shards close.
    @functools.lru_cache(maxsize=2)
    def shard(number: int) -> Sequence[bytes]:
        return records(ready, f"{split}[{number}shard]")

    def read(index: int) -> bytes:
        number, place = divmod(position[index], builder.IMAGES_PER_SHARD)
        with lock:
            record = shard(number)[place]
        return stored_values(record)["image"].bytes_list.value[0]

    return read


def _resize_digits(folder: Path, files: SplitFiles, identity: object, side: int) -> None:
    """Prepares one split with its builder, and writes its resized images to `folder` in the order of their hashes."""
    from uda_jax.data.tfds_datasets import prepared, records, stored_values
    from uda_jax.datasets import Digits

    make_builder = functools.partial(Digits, config=files.domain, examples={files.split: files.read()})
    _log.info("Preparing the %s split of %s. This is done once.", files.split, files.domain.upper())
    with contextlib.redirect_stderr(io.StringIO()):  # tfds's progress bars would name a temporary folder.
        examples = records(prepared(make_builder, Digits.name, str(Digits.VERSION), identity), files.split)
    require_space(len(examples) * side * side * 3)
    pixels, labels, hashes = np.empty((len(examples), side, side, 3), np.uint8), [], []
    with progress_bar(f"Resizing {files.domain}", len(examples), "image") as bar:
        for index, example in enumerate(map(stored_values, examples)):  # tfds's own decoding takes far longer.
            (content,), (label,) = example["image"].bytes_list.value, example["label"].int64_list.value
            original = np.frombuffer(content, np.uint8).reshape(DATASETS[files.domain].shape)
            image = Image.fromarray(original.squeeze()).convert("RGB")
            pixels[index] = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))
            labels.append(str(label))
            hashes.append(content_hash(content))
            bar.update()
    order = np.argsort(hashes, kind="stable").tolist()
    np.save(folder / ROWS_FILE, pixels[order])
    listing = {"indices": order, "labels": [labels[index] for index in order], "hashes": sorted(hashes)}
    (folder / "examples.json").write_text(json.dumps(listing))
