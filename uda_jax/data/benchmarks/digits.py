"""MNIST, USPS and SVHN as domains."""

import contextlib
import functools
import io
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from uda_jax.data.benchmarks.digit_files import DATASETS, SplitFiles, split_files
from uda_jax.data.cache import built, cache_entry, damaged, require_space
from uda_jax.data.domain import Domain, content_hash
from uda_jax.data.rows import ROWS_FILE, stored_rows
from uda_jax.data.sampling import SOURCE, TARGET, sample_indices
from uda_jax.data.settings import DataSettings
from uda_jax.progress import progress_bar

# Between these two, the papers train on this many images of each (Long et al., ICCV 2013).
SAMPLE_SIZES = {"mnist": 2000, "usps": 1800}

_log = logging.getLogger(__name__)


def locate(settings: DataSettings, wanted: Sequence[tuple[str, str]], seed: int) -> Callable[[], list[Domain]]:
    def prepare() -> list[Domain]:
        parts = [load_digits(settings.root, domain, settings.stored_side, split) for domain, split in wanted]
        trained_on = [domain for domain, split in wanted if split == "train"]
        if settings.subsample and sorted(trained_on) == sorted(SAMPLE_SIZES):
            for role in (SOURCE, TARGET):
                sample = sample_indices(seed, role, len(parts[role].paths), SAMPLE_SIZES[trained_on[role]])
                parts[role] = parts[role].selection(sample.tolist())
        return parts

    return prepare


def load_digits(root: str, domain: str, side: int, split: str = "train") -> Domain:
    files = split_files(root, domain, split)
    identity = domain, split, [content_hash(path.read_bytes()) for path in files.paths]
    entry = built(cache_entry("digits", identity, side), lambda folder: _prepare(folder, files, identity, side))
    try:
        listing = json.loads((entry / "examples.json").read_bytes())
    except (OSError, ValueError) as error:
        raise damaged(entry) from error
    found, official = len(listing["indices"]), DATASETS[domain].sizes[split]
    if found != official:
        _log.warning(
            "%s has %d images, where the official %s split of %s has %d. Do not compare with published results.",
            *(files.paths[0], found, split, domain.upper(), official),
        )
    paths = tuple(f"{domain}/{split}/{index}" for index in listing["indices"])
    labels = tuple(listing["labels"])
    return Domain(f"{domain} {split}", stored_rows(entry), paths, labels, listing["hashes"], sorted(set(labels)))


def _prepare(folder: Path, files: SplitFiles, identity: object, side: int) -> None:
    # tfds is slow to import, and a run whose pixels are cached does without it.
    from uda_jax.data.benchmarks.digits_builder import Digits
    from uda_jax.data.tfds import prepared, records, stored_values

    make_builder = functools.partial(Digits, config=files.domain, split=files.split, examples=files.read())
    _log.info("Preparing the %s split of %s. This is done once.", files.split, files.domain.upper())
    with contextlib.redirect_stderr(io.StringIO()):  # tfds's bars name the scratch folder.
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
