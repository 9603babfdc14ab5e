"""Loads a benchmark's domains for a run, through its tfds builder.

Each `locate_` function takes the settings, the (domain, split) pairs that the run needs, and the seed. It makes the
quick checks, and returns a function that does the slow work.

tfds and the builders are imported inside the functions that need them, because the import is slow.
"""

import contextlib
import functools
import io
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from uda_jax.data.benchmarks.copies import Copy
from uda_jax.data.benchmarks.digits import DATASETS, SplitFiles, split_files, warn_if_count_differs
from uda_jax.data.benchmarks.domainnet import DOMAINNET, DomainNetFiles
from uda_jax.data.benchmarks.photos import PhotoBenchmark
from uda_jax.data.cache import built, cache_entry, damaged, entry_name, require_space, synchronised
from uda_jax.data.domain import Domain, content_hash
from uda_jax.data.listing import Listing, content_hashes, content_order, unreadable
from uda_jax.data.pixels import (
    announce_preparation,
    domain_of,
    pillow_silenced,
    pixels_or_problem,
    write_decoded,
)
from uda_jax.data.records import ImageRecords
from uda_jax.data.rows import ROWS_FILE, Rows, stored_rows
from uda_jax.data.sampling import SOURCE, TARGET, sample_indices
from uda_jax.data.settings import DataSettings
from uda_jax.progress import progress_bar

Splits = Sequence[tuple[str, str]]  # Pairs of a domain and a split.

# When they adapt between MNIST and USPS, the papers train on this many images of each (Long et al., ICCV 2013).
SAMPLE_SIZES = {"mnist": 2000, "usps": 1800}
MOST_DECODED_BYTES = 10**9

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
    return lambda: [
        _load_photos(benchmark, *names, listing, settings) for names, listing in zip(wanted, listings, strict=True)
    ]


def locate_domainnet(settings: DataSettings, wanted: Splits, seed: int) -> Callable[[], list[Domain]]:
    domains = list(dict.fromkeys(domain for domain, _ in wanted))
    files = DomainNetFiles(DOMAINNET.copy_in(settings.root) if settings.root else None, domains)
    files.announce_downloads(wanted, lambda count: _decoded_bytes(count, settings))

    def download_and_prepare() -> list[Domain]:
        found = files.listings()
        listings = [_checked(DOMAINNET, found[domain][split], domain, split, settings) for domain, split in wanted]
        return [
            _load_photos(DOMAINNET, *names, listing, settings) for names, listing in zip(wanted, listings, strict=True)
        ]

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
    if listing.missing and not settings.skip_unreadable:
        raise unreadable(listing.missing)
    benchmark.warn_if_counts_differ(listing, domain, split)
    return listing


def _load_photos(
    benchmark: PhotoBenchmark, domain: str, split: str, listing: Listing, settings: DataSettings
) -> Domain:
    """Stores one split with its builder, and decodes every image once, to find any that is damaged."""
    hashes, unopened = content_hashes(listing)
    if not (indices := content_order(hashes)):
        raise unreadable(unopened)
    ordered, stored = listing.selection(indices), [str(hashes[index]) for index in indices]
    identity = benchmark.name, domain, split, listing.classes, stored, ordered.files, ordered.labels
    records = ImageRecords(cache_entry("tfds", *identity), settings.decoding)
    size, side = _decoded_bytes(len(stored), settings), settings.stored_side

    def store() -> None:
        from uda_jax.data.tfds_datasets import prepare_in
        from uda_jax.datasets import DomainNet, ImageClef, Office31, OfficeHome

        builder = {each.name: each for each in (Office31, OfficeHome, ImageClef, DomainNet)}[benchmark.name]
        if not (records.entry.exists() or synchronised(records.entry)):
            announce_preparation(len(stored), size + sum(map(listing.store.size, ordered.files)))
        make_builder = functools.partial(builder, config=domain, listings={split: ordered}, hashes=stored)
        built(records.entry, functools.partial(prepare_in, make_builder), shared=not size)

    def decode_all(folder: Path) -> None:
        store()
        require_space(size)
        with pillow_silenced(), progress_bar(f"Decoding {listing.name}", len(stored), "image") as bar:
            decoded = records.map(functools.partial(pixels_or_problem, settings=settings), range(len(stored)))
            write_decoded(folder, stored, decoded, side if size else 0, bar.update)

    position_of = {text: position for position, text in enumerate(stored)}
    entry = built(cache_entry("pixels", entry_name(records.entry), settings.decoding, size), decode_all)
    if size:
        rows = stored_rows(entry)
    else:
        store()
        rows = Rows.of(records, (len(stored), side, side, 3), np.dtype(np.uint8))
    return domain_of(
        listing, hashes, unopened, [entry], lambda kept: rows.selection([position_of[text] for text in kept])
    )


def _decoded_bytes(count: int, settings: DataSettings) -> int:
    """The size of a split's pixels in the cache. It is 0 for a large split, which is decoded as it is read.

    A run reads each image of a small split hundreds of times, and evaluates on all of them.
    """
    size = count * settings.stored_bytes
    return size if size <= MOST_DECODED_BYTES else 0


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
