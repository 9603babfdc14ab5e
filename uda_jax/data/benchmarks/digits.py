"""The files of MNIST, USPS and SVHN: their formats, and finding them in the user's copy or at the official sites."""

import bz2
import gzip
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from uda_jax.data.benchmarks.copies import MissingCopyError
from uda_jax.data.benchmarks.download import Download
from uda_jax.data.cache import built, cache_entry
from uda_jax.data.folders import shared_start
from uda_jax.data.stores import ARCHIVE_ENDING, Archive, file_on_disk, file_stamp, folder_on_disk
from uda_jax.errors import InputError, first_few
from uda_jax.storage.files import located

# The pixels as `[images, side, side, 1 or 3]` in uint8, and the digit that each image shows.
Split = tuple[np.ndarray, np.ndarray]

_log = logging.getLogger(__name__)


def _read_idx(split: str, images: Path, labels: Path) -> Split:
    """Reads MNIST's own format, which is a short header followed by one byte for each value."""

    def body(path: Path, rank: int) -> np.ndarray:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        magic, *shape = np.frombuffer(content, ">u4", count=1 + rank)
        if magic != 0x800 + rank:
            raise ValueError(f"{path.name} has no IDX header")
        return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)

    return body(images, 3)[..., None], body(labels, 1)


def _read_libsvm(split: str, path: Path) -> Split:
    """Reads USPS in LIBSVM's format, where pixels run from -1 to 1 and the labels 1 to 10 mean the digits 0 to 9."""
    from sklearn.datasets import load_svmlight_file  # Slow to import, and only needed here.

    with (bz2.open if path.suffix.lower() == ".bz2" else open)(path, "rb") as file:
        values, labels = load_svmlight_file(file, n_features=256, zero_based=False)
    return _usps_pixels((values.toarray() + 1) / 2), labels - 1


def _read_hdf5(split: str, path: Path) -> Split:
    """Reads USPS from one HDF5 file that holds both splits, where pixels run from 0 to 1."""
    import h5py

    with h5py.File(path) as file:
        return _usps_pixels(file[split]["data"][:]), file[split]["target"][:]


def _read_matlab(split: str, path: Path) -> Split:
    """Reads SVHN's cropped digits, where the last axis counts the images and the label 10 means the digit 0."""
    import scipy.io

    content = scipy.io.loadmat(path)
    labels = content["y"].ravel()
    return np.moveaxis(content["X"], -1, 0), np.where(labels == 10, 0, labels)


def _usps_pixels(ink: np.ndarray) -> np.ndarray:
    if not np.all((ink > -0.001) & (ink < 1.001)):
        raise ValueError("its pixels are on another scale")
    return np.round(ink * 255).astype(np.uint8).reshape(len(ink), 16, 16, 1)


class _Form(NamedTuple):
    read: Callable[..., Split]
    names: dict[str, tuple[str, ...]]  # The names of each split's files.


class _Dataset(NamedTuple):
    shape: tuple[int, int, int]
    sizes: dict[str, int]
    forms: tuple[_Form, ...]  # The file formats in which the dataset circulates. The first is the official one.
    url: str
    sha256: dict[str, str]


def _idx(prefix: str) -> tuple[str, str]:
    return f"{prefix}-images-idx3-ubyte.gz", f"{prefix}-labels-idx1-ubyte.gz"


DATASETS = {
    "mnist": _Dataset(
        (28, 28, 1),
        {"train": 60_000, "test": 10_000},
        (_Form(_read_idx, {"train": _idx("train"), "test": _idx("t10k")}),),
        "https://storage.googleapis.com/cvdf-datasets/mnist/",  # The mirror that tfds uses.
        {
            "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
    ),
    "usps": _Dataset(
        (16, 16, 1),
        {"train": 7291, "test": 2007},
        (
            _Form(_read_libsvm, {"train": ("usps.bz2",), "test": ("usps.t.bz2",)}),
            _Form(_read_hdf5, {"train": ("usps.h5",), "test": ("usps.h5",)}),
        ),
        "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/",
        {
            "usps.bz2": "3771e9dd6ba685185f89867b6e249233dd74652389f263963b3b741e994b034f",
            "usps.t.bz2": "a9c0164e797d60142a50604917f0baa604f326e9a689698763793fa5d12ffc4e",
        },
    ),
    "svhn": _Dataset(
        (32, 32, 3),
        {"train": 73_257, "test": 26_032},
        (_Form(_read_matlab, {"train": ("train_32x32.mat",), "test": ("test_32x32.mat",)}),),
        "http://ufldl.stanford.edu/housenumbers/",
        {
            "train_32x32.mat": "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
            "test_32x32.mat": "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
        },
    ),
}


class SplitFiles(NamedTuple):
    domain: str
    split: str
    paths: tuple[Path, ...]
    reader: Callable[..., Split]

    def read(self) -> Split:
        try:
            pixels, labels = self.reader(self.split, *self.paths)
            if pixels.dtype != np.uint8 or pixels.shape[1:] != DATASETS[self.domain].shape:
                raise ValueError(f"the images are {pixels.dtype} of shape {pixels.shape[1:]}")
            if labels.shape != (len(pixels),) or not len(pixels):
                raise ValueError(f"there are {len(pixels)} images and {len(labels)} labels")
            if not np.isin(labels, range(10)).all():
                raise ValueError("the labels are numbered in another way")
        except Exception as error:  # Each format's library raises its own types of error for a damaged file.
            raise InputError(
                f"Cannot read {' and '.join(map(str, self.paths))} as {self.domain.upper()} ({error}). "
                "Get a new copy, or leave data.root unset to download the official one."
            ) from error
        return pixels, labels.astype(np.int64)


def split_files(root: str, domain: str, split: str) -> SplitFiles:
    """Finds one split's files, or downloads them if `root` is the empty string.

    They may be directly in `root`, or at any depth in a subfolder whose name starts with `domain`.
    """
    dataset = DATASETS[domain]
    if not root:
        form = dataset.forms[0]
        paths = tuple(Download(dataset.url + name, dataset.sha256[name]).fetch() for name in form.names[split])
        return SplitFiles(domain, split, paths, form.read)

    given = located("data.root", root)
    remedy = (
        f"Set data.root to a folder that holds the files, either directly or in a subfolder named {domain}. "
        "If you leave it unset, they are downloaded."
    )
    if given.is_file() and ARCHIVE_ENDING.search(given.name):
        top = _unpacked(file_on_disk(given))
    elif given.is_dir():
        top = folder_on_disk(given, _holds_digits)
    else:
        raise MissingCopyError(f"data.root: there is no folder or archive {given}. {remedy}")
    folders = [child for child in sorted(top.iterdir()) if child.is_dir() and child.name.lower().startswith(domain)]
    exact = [folder for folder in folders if folder.name.lower() == domain]
    for candidates in (_with_subfolders(exact), [top], _with_subfolders(folders)):
        copies = [copy for folder in candidates if (copy := _copy_in(folder, domain, split))]
        if len(copies) > 1:
            places = first_few([str(copy.paths[0].parent) for copy in copies])
            raise InputError(f"data.root: there are several copies of {domain}, in {places}. Keep one under {root}.")
        if copies:
            return copies[0]
    wanted = " or ".join(" and ".join(form.names[split]) for form in dataset.forms)
    raise MissingCopyError(f"data.root: found no {wanted} for {domain} in {root}. {remedy}")


def warn_if_count_differs(files: SplitFiles, found: int) -> None:
    if found != (official := DATASETS[files.domain].sizes[files.split]):
        _log.warning(
            "%s has %d images, where the official %s split of %s has %d. Do not compare with published results.",
            *(files.paths[0], found, files.split, files.domain.upper(), official),
        )


def _unpacked(path: Path) -> Path:
    """Unpacks the archive's digit files into the cache, leaving out any outer folders that they all share."""

    def unpack(folder: Path) -> None:
        archive = Archive(path, wanted=_holds_digits)  # `Archive` refuses names that point outside the archive.
        files = {name: name.split("/") for name in archive.names() if _holds_digits(name)}
        depth = len(shared_start(parts[:-1] for parts in files.values()))
        for name, parts in files.items():
            folder.joinpath(*parts[depth:-1]).mkdir(parents=True, exist_ok=True)
            folder.joinpath(*parts[depth:]).write_bytes(archive.read(name))

    return built(cache_entry("unpacked", str(path), file_stamp(path)), unpack, shared=False)


def _holds_digits(path: str) -> bool:
    forms = (form for dataset in DATASETS.values() for form in dataset.forms)
    known = {_bare(name) for form in forms for names in form.names.values() for name in names}
    return _bare(path.rpartition("/")[2]) in known


def _with_subfolders(folders: list[Path]) -> list[Path]:
    return [Path(path) for folder in folders for path, _, _ in os.walk(folder)]


def _copy_in(folder: Path, domain: str, split: str) -> SplitFiles | None:
    files = {_bare(path.name): path for path in sorted(folder.iterdir()) if path.is_file()}
    for form in DATASETS[domain].forms:
        if all(_bare(name) in files for name in form.names[split]):
            return SplitFiles(domain, split, tuple(files[_bare(name)] for name in form.names[split]), form.read)
    return None


def _bare(name: str) -> str:
    """A form of `name` in which `t10k-images-idx3-ubyte.gz` equals its unpacked copy, `t10k-images.idx3-ubyte`."""
    return re.sub(r"\.(gz|bz2)$", "", name.lower()).replace(".", "-")
