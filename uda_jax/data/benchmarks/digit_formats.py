"""The file formats in which MNIST, USPS and SVHN circulate. Each reader takes a split, and that split's files."""

import bz2
import gzip
from pathlib import Path

import numpy as np

# Pixels `[images, side, side, 1 or 3]` in uint8, and each image's digit.
Split = tuple[np.ndarray, np.ndarray]


def read_idx(split: str, images: Path, labels: Path) -> Split:
    """MNIST's own format: a header, then bytes."""

    def body(path: Path, rank: int) -> np.ndarray:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        magic, *shape = np.frombuffer(content, ">u4", count=1 + rank)
        if magic != 0x800 + rank:
            raise ValueError(f"{path.name} has no IDX header")
        return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)

    return body(images, 3)[..., None], body(labels, 1)


def read_libsvm(split: str, path: Path) -> Split:
    """USPS with pixels from -1 to 1, and labels from 1 to 10 for the digits 0 to 9."""
    from sklearn.datasets import load_svmlight_file  # Slow to import, and only needed here.

    with (bz2.open if path.suffix.lower() == ".bz2" else open)(path, "rb") as file:
        values, labels = load_svmlight_file(file, n_features=256, zero_based=False)
    return _usps_pixels((values.toarray() + 1) / 2), labels - 1


def read_hdf5(split: str, path: Path) -> Split:
    """USPS with both splits in one file, and pixels from 0 to 1."""
    import h5py

    with h5py.File(path) as file:
        return _usps_pixels(file[split]["data"][:]), file[split]["target"][:]


def read_matlab(split: str, path: Path) -> Split:
    """SVHN's cropped digits, with the image as the last axis, and the label 10 for the digit 0."""
    import scipy.io

    content = scipy.io.loadmat(path)
    labels = content["y"].ravel()
    return np.moveaxis(content["X"], -1, 0), np.where(labels == 10, 0, labels)


def _usps_pixels(ink: np.ndarray) -> np.ndarray:
    if not np.all((ink > -0.001) & (ink < 1.001)):
        raise ValueError("its pixels are on another scale")
    return np.round(ink * 255).astype(np.uint8).reshape(len(ink), 16, 16, 1)
