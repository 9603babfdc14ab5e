"""DomainNet has one zip file and two lists for each domain. They come from the user's copy or the official site."""

import dataclasses
import logging
import os
import posixpath
from collections.abc import Callable, Sequence

from uda_jax.data.benchmarks.copies import Copy
from uda_jax.data.benchmarks.download import Download
from uda_jax.data.benchmarks.photos import PhotoBenchmark, listed_in
from uda_jax.data.cache import cache_folder, require_space
from uda_jax.data.classes import is_number
from uda_jax.data.folders import list_images
from uda_jax.data.listing import Listing
from uda_jax.data.lists import read_list
from uda_jax.data.stores import Archive, Folder, Store
from uda_jax.errors import InputError
from uda_jax.progress import in_words

SITE = "http://csr.bu.edu/ftp/visda/2019/multi-source/"
DOMAINNET = PhotoBenchmark(
    name="domainnet",
    title="DomainNet",
    sizes={
        "clipart": {"train": 33_525, "test": 14_604},
        "infograph": {"train": 36_023, "test": 15_582},
        "painting": {"train": 50_416, "test": 21_850},
        "quickdraw": {"train": 120_750, "test": 51_750},
        "real": {"train": 120_906, "test": 52_041},
        "sketch": {"train": 48_212, "test": 20_916},
    },
    num_classes=345,
    file_names=r"domainnet",
    how_to_get="Set data.root to a folder that holds each domain's zip file or folder, with its train and test lists. "
    "If you leave it unset, they are downloaded.",
)
# Each file's size and SHA-256, as tensorflow-datasets records them for its own builder.
FILES = {
    "clipart.zip": (1_270_909_081, "f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d"),
    "painting.zip": (3_679_366_174, "fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015"),
    "infograph.zip": (4_338_659_804, "891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa"),
    "quickdraw.zip": (459_920_701, "9f37df2a8c3733703dbb35ad9964202a65f675ca30137756457537536b485d84"),
    "real.zip": (6_062_039_589, "d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63"),
    "sketch.zip": (2_633_992_926, "23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc"),
    "clipart_test.txt": (628_917, "62c8e36aaba1c41ad9e249099739707220a44c08f167b37ef420f34a31628a6b"),
    "clipart_train.txt": (1_443_819, "affdadf5f95a7583e6b98030a3d35007e2613ee4dd942393c5a705ec2b429312"),
    "infograph_test.txt": (728_028, "413cfa54ac92e7e6b242f4f09fbd9c8ace85c4deaf3cb6c81ff6b68264460136"),
    "infograph_train.txt": (1_683_098, "36b44cbd41a2915e0dc73b4f4be8862a6f3c220f93c8d63fb2439beeae3aefda"),
    "painting_test.txt": (971_888, "11472b13b5188e09f06918b12eebb660588c97a20e43e268d9b02e3e37eb8f97"),
    "painting_train.txt": (2_241_901, "f1da38d50a702fddf1329f85bc607d7a2abcae7e6aec75e1fd49cc1bd340d47b"),
    "quickdraw_test.txt": (2_213_400, "2a00a60650a453c65c356da748fec54084a197272137c440e7d52d08947357bf"),
    "quickdraw_train.txt": (5_164_600, "3a5edd3bc215772010eebc87f158707703dd7e48091d13b816af81326a9d1c0f"),
    "real_test.txt": (1_911_327, "2b3f75bcde309aeb5931292084b2162e936b5f189e3bb1ad716f0f74c460864c"),
    "real_train.txt": (4_440_944, "19d483256d24aef19e581b65eda8333fd918aef3eb733fe499ff384120e3a289"),
    "sketch_test.txt": (850_581, "3fb48fca18c507c4321f007c3f62b308ec232ff6928cbfe2af64e76ec366e840"),
    "sketch_train.txt": (1_960_222, "72f4bc6afa5702a1ccba800d0053c1427de87439dfaf246dbc9a2e71abfec54f"),
}
_SPLITS = ("train", "test")

_log = logging.getLogger(__name__)


class DomainNetFiles:
    """The images and lists of some domains. Whatever `copy` does not provide is downloaded by `listings`."""

    def __init__(self, copy: Copy | None, domains: Sequence[str]) -> None:
        self._domains = domains
        self._images: dict[str, Store] = {}
        self._lists: dict[str, tuple[Store, str]] = {}
        if copy:
            for domain in domains:
                self._images[domain] = copy.domain(domain)
                for split in _SPLITS:
                    if found := copy.list_file(self._images[domain], f"{domain}{split}.txt"):
                        self._lists[f"{domain}_{split}.txt"] = found
        names = [f"{domain}_{split}.txt" for domain in domains for split in _SPLITS]
        self._missing_lists = [name for name in names if name not in self._lists]

    def announce_downloads(
        self, to_store: Sequence[tuple[str, str]] = (), decoded_bytes: Callable[[int], int] = lambda count: 0
    ) -> None:
        """Logs what will be downloaded, and checks that the disk has room for it.

        `to_store` holds the (domain, split) pairs that a builder will also store in the cache, and `decoded_bytes`
        gives the size of a split's pixels from the number of its images.
        """
        names = self._missing_lists + [f"{domain}.zip" for domain in self._domains if domain not in self._images]
        sizes = {name: FILES[name][0] for name in names if not official_file(name).is_cached}
        if not sizes:
            return
        download = stored = sum(size - official_file(name).bytes_received for name, size in sizes.items())
        for domain, split in set(to_store):
            if f"{domain}.zip" in sizes:
                counts = DOMAINNET.sizes[domain]
                stored += counts[split] * sizes[f"{domain}.zip"] // sum(counts.values()) + decoded_bytes(counts[split])
        _log.info(
            "DomainNet: will download %s from %s (%s), and store %s in all in %s. It is for non-commercial research.",
            *(in_words(download), SITE, ", ".join(sizes), in_words(stored), cache_folder()),
        )
        require_space(stored)

    def listings(self) -> dict[str, dict[str, Listing]]:
        """Downloads what is missing, and lists the images by domain and split."""
        lists = self._lists | {name: (Folder(official_file(name).fetch().parent), name) for name in self._missing_lists}
        return {
            domain: _list_splits(domain, self._images.get(domain) or _downloaded(domain), lists)
            for domain in self._domains
        }


def official_file(name: str) -> Download:
    # The site has these two domains in an original and a cleaned version. The lists belong to the cleaned one.
    cleaned = name in ("clipart.zip", "painting.zip")
    folder = "domainnet/txt/" if name.endswith(".txt") else "groundtruth/" if cleaned else ""
    return Download(SITE + folder + name, FILES[name][1])


def _downloaded(domain: str) -> Store:
    file = official_file(f"{domain}.zip")
    return Archive(file.fetch(), location=str(file.shared_path)).within(domain)


def _list_splits(domain: str, store: Store, lists: dict[str, tuple[Store, str]]) -> dict[str, Listing]:
    """Lists both splits of a domain. A class gets its name from its folder, and its number from the lists.

    The classes are collected from both lists, because each of the two lists of `painting` lacks one class.
    """
    images, listings, numbers = list_images("data.root", store, domain), {}, {}
    for split in _SPLITS:
        folder, name = lists[f"{domain}_{split}.txt"]
        path, lines = os.path.join(folder.location, name), []
        for line in read_list(folder, name):
            label = posixpath.basename(posixpath.dirname(line.path))
            if not (label and is_number(line.label or "")):
                raise InputError(
                    f"{path}, line {line.number}: expected {domain}/CLASS/FILE NUMBER. Get the list again."
                )
            numbers[label] = int(str(line.label))
            lines.append(line._replace(label=label))
        listings[split] = listed_in(images, path, lines)
    classes = sorted(numbers, key=lambda name: (numbers[name], name))
    return {
        split: dataclasses.replace(listing, name=f"{domain} {split}", classes=classes)
        for split, listing in listings.items()
    }
