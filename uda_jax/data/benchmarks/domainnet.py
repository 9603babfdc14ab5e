"""DomainNet: one zip file and two lists for each domain, from its official site or from a copy that the user has."""

import dataclasses
import logging
import os
import posixpath
from collections.abc import Callable, Sequence

from uda_jax.data.benchmarks.download import Download
from uda_jax.data.benchmarks.photos import PhotoBenchmark, listed_in
from uda_jax.data.cache import cache_folder, require_space
from uda_jax.data.classes import is_number
from uda_jax.data.domain import Domain
from uda_jax.data.folders import list_images
from uda_jax.data.list_format import read_list
from uda_jax.data.listing import Listing
from uda_jax.data.pixels import prepare
from uda_jax.data.settings import DataSettings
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
    how_to_get="Set data.root to a folder that holds each domain's zip file or folder, with its train and test lists; "
    "or unset it to download them.",
    description="345 kinds of object, as clip art, infographics, paintings, doodles, photos and sketches.",
    citation='Peng, Bai, Xia, Huang, Saenko and Wang, "Moment Matching for Multi-Source Domain Adaptation", ICCV 2019.',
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


def locate(settings: DataSettings, wanted: Sequence[tuple[str, str]], seed: int) -> Callable[[], list[Domain]]:
    domains = list(dict.fromkeys(domain for domain, _ in wanted))
    images: dict[str, Store] = {}
    lists: dict[str, tuple[Store, str]] = {}
    if settings.root:
        copy = DOMAINNET.copy_in(settings.root)
        for domain in domains:
            images[domain] = copy.domain(domain)
            found = {split: copy.list_file(images[domain], f"{domain}{split}.txt") for split in _SPLITS}
            lists |= {f"{domain}_{split}.txt": place for split, place in found.items() if place}
    names = [f"{domain}_{split}.txt" for domain in domains for split in _SPLITS if f"{domain}_{split}.txt" not in lists]
    _announce(settings, wanted, names + [f"{domain}.zip" for domain in domains if domain not in images])

    def fetch_and_prepare() -> list[Domain]:
        for name in names:
            lists[name] = Folder(_official(name)[0].fetch().parent), name
        listings: dict[tuple[str, str], Listing] = {}
        for domain in domains:
            store = images.pop(domain, None) or _downloaded(domain)
            listings |= _splits(domain, store, lists)
        return prepare([DOMAINNET.checked(listings[part], *part, settings) for part in wanted], settings)

    return fetch_and_prepare


def _downloaded(domain: str) -> Store:
    file, _ = _official(f"{domain}.zip")
    return Archive(file.fetch(), location=str(file.shared_path)).within(domain)


def _official(name: str) -> tuple[Download, int]:
    """A file's download and its size."""
    cleaned = name in ("clipart.zip", "painting.zip")  # The lists are those of the cleaned versions.
    folder = "domainnet/txt/" if name.endswith(".txt") else "groundtruth/" if cleaned else ""
    size, sha256 = FILES[name]
    return Download(SITE + folder + name, sha256), size


def _announce(settings: DataSettings, wanted: Sequence[tuple[str, str]], names: Sequence[str]) -> None:
    due = {name: file for name in names if not (file := _official(name))[0].is_cached}
    if not due:
        return
    download = stored = sum(size - file.bytes_received for file, size in due.values())
    for domain, split in set(wanted):
        if f"{domain}.zip" in due:  # Each image is kept twice more: as its file, by tfds, and as pixels.
            sizes = DOMAINNET.sizes[domain]
            stored += sizes[split] * (due[f"{domain}.zip"][1] // sum(sizes.values()) + settings.stored_bytes)
    _log.info(
        "DomainNet: will download %s from %s (%s), and store %s in all in %s. It is for non-commercial research.",
        *(in_words(download), SITE, ", ".join(due), in_words(stored), cache_folder()),
    )
    require_space(stored)


def _splits(domain: str, store: Store, lists: dict[str, tuple[Store, str]]) -> dict[tuple[str, str], Listing]:
    """A class is named by its folder, and numbered by the lists. Each of painting's lists lacks one, so both count."""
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
        (domain, split): dataclasses.replace(listing, name=f"{domain} {split}", classes=classes)
        for split, listing in listings.items()
    }
