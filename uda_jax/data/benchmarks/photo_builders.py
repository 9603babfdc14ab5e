"""The tfds builders of Office-31, Office-Home, ImageCLEF-DA and DomainNet.

Each has a config for each domain, and holds the files' bytes unchanged, with their names. tfds's own `domainnet` keeps
no names, and cannot read a copy that the user has.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import tensorflow_datasets as tfds

from uda_jax.data.benchmarks.domainnet import DOMAINNET
from uda_jax.data.benchmarks.imageclef import IMAGECLEF
from uda_jax.data.benchmarks.office import OFFICE31, OFFICE_HOME
from uda_jax.data.benchmarks.photos import PhotoBenchmark
from uda_jax.data.classes import in_order
from uda_jax.data.listing import Listing, Reader
from uda_jax.data.tfds import prepared, records, stored_values
from uda_jax.progress import progress_bar

_SHARD_IMAGES = 500  # tfds holds a shard in memory while it writes it.


class _Photos(tfds.core.dataset_builder.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    VERSION = tfds.core.Version("1.0.0")
    benchmark: ClassVar[PhotoBenchmark]

    def __init__(
        self, *, split: str, listing: Listing, indices: Sequence[int], on_image: Callable[[], object], **options: Any
    ) -> None:
        self._split, self._listing, self._indices, self._on_image = split, listing, indices, on_image
        super().__init__(file_format="array_record", **options)

    def _info(self) -> tfds.core.DatasetInfo:
        classes = self._listing.classes or in_order(filter(None, self._listing.labels))
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=list(classes)),
            "path": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.benchmark.description,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            citation=self.benchmark.citation,
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        shards = (self._indices[start : start + _SHARD_IMAGES] for start in range(0, len(self._indices), _SHARD_IMAGES))
        return {self._split: [functools.partial(self._examples, indices) for indices in shards]}

    def _examples(self, indices: Sequence[int]) -> Iterator[tuple[int, dict[str, Any]]]:
        listing = self._listing
        for index in indices:
            path = os.fsencode(listing.files[index])
            yield index, {"image": listing.read(index), "label": listing.labels[index], "path": path}
            self._on_image()


def _configs(benchmark: PhotoBenchmark) -> tuple[tfds.core.BuilderConfig, ...]:
    return tuple(tfds.core.BuilderConfig(name=domain) for domain in benchmark.sizes)


class Office31(_Photos):
    benchmark, BUILDER_CONFIGS = OFFICE31, _configs(OFFICE31)


class OfficeHome(_Photos):
    benchmark, BUILDER_CONFIGS = OFFICE_HOME, _configs(OFFICE_HOME)


class ImageClef(_Photos):
    benchmark, BUILDER_CONFIGS = IMAGECLEF, _configs(IMAGECLEF)


class DomainNet(_Photos):
    benchmark, BUILDER_CONFIGS = DOMAINNET, _configs(DOMAINNET)


def prepared_reader(
    benchmark: PhotoBenchmark, domain: str, split: str, listing: Listing, hashes: Sequence[str | None]
) -> Reader:
    """Builds one split from the files that have a hash, if the cache lacks it, and reads them from there."""
    builder = next(builder for builder in _Photos.__subclasses__() if builder.benchmark.name == benchmark.name)
    # In the order in which the decoder asks for them.
    indices = sorted((index for index, text in enumerate(hashes) if text), key=lambda index: str(hashes[index]))
    content = [(hashes[index], listing.files[index], listing.labels[index]) for index in indices]
    with progress_bar(f"Storing {listing.name}", len(indices), "image", delay=2) as bar:
        make = functools.partial(
            builder, config=domain, split=split, listing=listing, indices=indices, on_image=bar.update
        )
        ready = prepared(make, builder.name, str(builder.VERSION), domain, split, listing.classes, content)
    position = {index: number for number, index in enumerate(indices)}
    lock = threading.Lock()  # A data source is not safe to share between threads.

    @functools.lru_cache(maxsize=2)  # It keeps open every shard that it has read, so each shard gets its own.
    def shard(number: int) -> Sequence[bytes]:
        return records(ready, f"{split}[{number}shard]")

    def read(index: int) -> bytes:
        number, place = divmod(position[index], _SHARD_IMAGES)
        with lock:
            record = shard(number)[place]
        return stored_values(record)["image"].bytes_list.value[0]

    return read
