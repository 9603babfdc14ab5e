"""The tfds builders of Office-31, Office-Home and ImageCLEF-DA, and the base class that they share with DomainNet."""

import abc
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import tensorflow_datasets as tfds

from uda_jax.data.benchmarks.photos import (
    IMAGECLEF,
    IMAGECLEF_CLASSES,
    OFFICE31,
    OFFICE_HOME,
    PhotoBenchmark,
    list_imageclef,
    list_office,
)
from uda_jax.data.classes import in_order, matcher
from uda_jax.data.decode import as_rgb_file
from uda_jax.data.domain import content_hash
from uda_jax.data.listing import Listing, content_hashes, content_order
from uda_jax.datasets.base import BenchmarkBuilder, in_tfds_terms
from uda_jax.errors import InputError, first_few
from uda_jax.progress import progress_bar


class PhotoBuilder(BenchmarkBuilder, tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Stores a benchmark's image files in the order of their content hashes, which mixes the classes.

    Besides tfds's usual arguments it takes `listings` and `hashes`, through which a run gives a split that it has
    already listed and ordered. That is stored exactly as it is, with its own classes, because a run decodes the files
    itself and accepts a copy whose classes are not the official ones.
    """

    IMAGES_PER_SHARD = 500  # tfds holds a shard in memory while it writes it.
    BENCHMARK: ClassVar[PhotoBenchmark]
    CLASSES: ClassVar[str]  # The official class names in the order of their labels, separated by spaces.
    DESCRIPTION: ClassVar[str]
    CITATION: ClassVar[str]
    HAS_PATHS = True

    def __init__(
        self, *, listings: Mapping[str, Listing] | None = None, hashes: Sequence[str] = (), **options: Any
    ) -> None:
        self._given_listings, self._given_hashes = listings, hashes
        super().__init__(**options)

    @abc.abstractmethod
    def _list_splits(self, domain: str) -> dict[str, Listing]:
        """Finds the domain's image files and their labels, for each split."""

    def _info(self) -> tfds.core.DatasetInfo:
        classes: Sequence[str] = self.CLASSES.split()
        if self._given_listings:
            first = next(iter(self._given_listings.values()))
            classes = first.classes or in_order(filter(None, first.labels))
        features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=list(classes))}
        if self.HAS_PATHS:
            features["path"] = tfds.features.Text()
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.DESCRIPTION,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            citation=self.CITATION,
        )

    def _shard_iterators_per_split(self, dl_manager: tfds.download.DownloadManager) -> dict[str, object]:
        listings = self._given_listings
        if not listings:
            found = self._list_splits(self.builder_config.name)
            listings = {split: self._checked_and_ordered(listing, split) for split, listing in found.items()}
        return {split: self._shards(listing) for split, listing in listings.items()}

    def _checked_and_ordered(self, listing: Listing, split: str) -> Listing:
        """Spells the labels as the official classes are spelt, and sorts the images by their content hashes."""
        match, names = matcher(self.CLASSES.split()), set(filter(None, listing.labels))
        if unofficial := [name for name in in_order(names) if not match(name)]:
            raise InputError(
                f"{listing.store.location} has classes that {self.BENCHMARK.title} does not have: "
                f"{first_few(unofficial)}. Rename them to the classes in the builder's `info`, or use an official copy."
            )
        hashes, problems = content_hashes(listing)
        if problems := [*listing.missing, *problems]:
            raise InputError(f"Cannot read these images: {first_few(problems, '; ')}. Get a complete copy.")
        self.BENCHMARK.warn_if_counts_differ(listing, self.builder_config.name, split)
        return listing.labelled([label and match(label) for label in listing.labels]).selection(content_order(hashes))

    def _shards(self, listing: Listing) -> list[Callable[[], Iterator[object]]]:
        """For each shard, a function that generates its examples. tfds calls them one after another."""
        starts = range(0, len(listing.files), self.IMAGES_PER_SHARD)
        examples = self._examples(listing)

        def shard(start: int) -> Iterator[tuple[int, dict[str, object]]]:
            yield from itertools.islice(examples, None if start == starts[-1] else self.IMAGES_PER_SHARD)

        return [functools.partial(shard, start) for start in starts]

    def _examples(self, listing: Listing) -> Iterator[tuple[int, dict[str, object]]]:
        with progress_bar(f"Storing {listing.name}", len(listing.files), "image", delay=2) as bar:
            for index, (file, label) in enumerate(zip(listing.files, listing.labels, strict=True)):
                image = listing.read(index) if self._given_listings else _rgb_file(listing, index)
                if self._given_hashes and content_hash(image) != self._given_hashes[index]:
                    raise InputError(f"{listing.path(index)} changed while it was read. Run the command again.")
                yield index, {"image": image, "label": label} | ({"path": os.fsencode(file)} if self.HAS_PATHS else {})
                bar.update()


def _rgb_file(listing: Listing, index: int) -> bytes:
    """Without TensorFlow, tfds does not convert what it decodes, so a CMYK or palette image would come out wrong."""
    try:
        return as_rgb_file(listing.read(index))
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"Cannot read {listing.path(index)} ({error}). Replace or remove it.") from error


def configs_of(benchmark: PhotoBenchmark) -> tuple[tfds.core.BuilderConfig, ...]:
    return tuple(tfds.core.BuilderConfig(name=domain) for domain in benchmark.sizes)


class Office31(PhotoBuilder):
    """Office-31, with the configs `amazon`, `dslr` and `webcam`."""

    name = OFFICE31.name
    BENCHMARK = OFFICE31
    BUILDER_CONFIGS = configs_of(OFFICE31)
    MANUAL_DOWNLOAD_INSTRUCTIONS = in_tfds_terms(OFFICE31.how_to_get)
    DESCRIPTION = "Photos of 31 kinds of office object, from a shop's pages, a DSLR camera and a webcam."
    CITATION = 'Saenko, Kulis, Fritz and Darrell, "Adapting Visual Category Models to New Domains", ECCV 2010.'
    CLASSES = """
        back_pack bike bike_helmet bookcase bottle calculator desk_chair desk_lamp desktop_computer file_cabinet
        headphones keyboard laptop_computer letter_tray mobile_phone monitor mouse mug paper_notebook pen phone printer
        projector punchers ring_binder ruler scissors speaker stapler tape_dispenser trash_can
    """

    def _list_splits(self, domain: str) -> dict[str, Listing]:
        return {"train": list_office(OFFICE31.copy_in(self._manual_root), domain)}


class OfficeHome(PhotoBuilder):
    """Office-Home, with the configs `art`, `clipart`, `product` and `real_world`."""

    name = OFFICE_HOME.name
    BENCHMARK = OFFICE_HOME
    BUILDER_CONFIGS = configs_of(OFFICE_HOME)
    MANUAL_DOWNLOAD_INSTRUCTIONS = in_tfds_terms(OFFICE_HOME.how_to_get)
    DESCRIPTION = "65 kinds of everyday object, as art, clip art, product images and photos."
    CITATION = (
        'Venkateswara, Eusebio, Chakraborty and Panchanathan, "Deep Hashing Network for Unsupervised Domain '
        'Adaptation", CVPR 2017.'
    )
    CLASSES = """
        Alarm_Clock Backpack Batteries Bed Bike Bottle Bucket Calculator Calendar Candles Chair Clipboards Computer
        Couch Curtains Desk_Lamp Drill Eraser Exit_Sign Fan File_Cabinet Flipflops Flowers Folder Fork Glasses Hammer
        Helmet Kettle Keyboard Knives Lamp_Shade Laptop Marker Monitor Mop Mouse Mug Notebook Oven Pan Paper_Clip Pen
        Pencil Postit_Notes Printer Push_Pin Radio Refrigerator Ruler Scissors Screwdriver Shelf Sink Sneakers Soda
        Speaker Spoon TV Table Telephone ToothBrush Toys Trash_Can Webcam
    """

    def _list_splits(self, domain: str) -> dict[str, Listing]:
        return {"train": list_office(OFFICE_HOME.copy_in(self._manual_root), domain)}


class ImageClef(PhotoBuilder):
    """ImageCLEF-DA, with the configs `c`, `i` and `p`."""

    name = IMAGECLEF.name
    BENCHMARK = IMAGECLEF
    BUILDER_CONFIGS = configs_of(IMAGECLEF)
    MANUAL_DOWNLOAD_INSTRUCTIONS = in_tfds_terms(IMAGECLEF.how_to_get)
    DESCRIPTION = "12 classes that Caltech-256 (c), ImageNet (i) and Pascal VOC 2012 (p) share."
    CITATION = 'Caputo et al., "ImageCLEF 2014: Overview and Analysis of the Results", CLEF 2014.'
    CLASSES = IMAGECLEF_CLASSES

    def _list_splits(self, domain: str) -> dict[str, Listing]:
        return {"train": list_imageclef(IMAGECLEF.copy_in(self._manual_root), domain)}
