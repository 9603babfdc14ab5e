"""Finds the examples and their labels among the arrays of an `.npz`, `.npy` or `.mat` file."""

import contextlib
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from uda_jax.errors import InputError, first_few
from uda_jax.storage.files import Location, on_disk

ARRAYS = (".npz", ".npy", ".mat")
FEATURES = ("features", "feature", "feats", "feat", "fts", "feas", "fea", "embeddings", "embedding", "x", "data")
LABELS = ("labels", "label", "y", "gnd", "targets", "target")

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def faults_explained(key: str, path: Location, remedy: str) -> Iterator[None]:
    """Turns what NumPy raises for a damaged or unfit file into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        cause = "it holds Python objects, which are never loaded" if "pickle" in str(error) else error
        raise InputError(f"{key}: cannot use {path} ({cause}). {remedy}") from error


def features_in_arrays(path: Location, label_column: str) -> tuple[np.ndarray, ArrayLike | None, ArrayLike | None]:
    """Returns the features, the labels or None, and the rows' names or None."""
    chosen = label_column.strip()
    with arrays_in(path) as file:
        own = {name.lower(): name for name in file if not name.startswith("__")}
        named = [own[name] for name in (chosen.lower(), *LABELS) if name in own]
        found = [own[name] for name in FEATURES if name in own]
        found = found or [name for name in own.values() if name not in named and min(np.shape(file[name]) or [0]) > 1]
        if not found or (len(found) > 1 and "features" not in own):
            raise ValueError(f"it has {first_few(list(own.values())) or 'nothing'}, but no array named features")
        features = file[found[0]]
        features = features.toarray() if hasattr(features, "toarray") else features
        labels, paths = file[named[0]] if named else None, file[own["paths"]] if "paths" in own else None
    if labels is None and chosen.isdecimal() and features.ndim == 2 and 0 < int(chosen) <= features.shape[1]:
        return np.delete(features, int(chosen) - 1, axis=1), features[:, int(chosen) - 1], paths
    if labels is None:
        labels = labels_beside(path, [name for name in own.values() if name != found[0] and name.lower() != "paths"])
    if (
        labels is not None
        and features.ndim == 2
        and len(features) not in labels.shape
        and labels.size == features.shape[1]
    ):
        features = features.T  # MATLAB code often has a column for each image.
    return features, labels, paths


@contextlib.contextmanager
def arrays_in(path: Location) -> Iterator[Mapping[str, Any]]:
    """The one array of an `.npy` file is named `features`."""
    with on_disk(path) as local:
        if local.suffix.lower() != ".npz":
            yield {"features": np.load(local)} if local.suffix.lower() == ".npy" else _matlab_arrays(local)
        elif zipfile.is_zipfile(local):
            with np.load(local) as file:
                yield file
        else:
            raise ValueError("it is damaged, or is no .npz file")


def labels_beside(path: Location, unused: list[str]) -> np.ndarray | None:
    """For a file that has no array of labels. `unused` are the names of its other arrays.

    `X_train.npy` has its labels in `y_train.npy`, and `art_features.npy` or `art.npy` in `art_labels.npy`.
    """
    if unused:
        _log.warning(
            "%s has no array named labels. If one of %s is that, set data.label_column.", path, first_few(unused)
        )
    if path.suffix.lower() != ".npy":
        return None
    word = rf"(?i)(?<![a-z])({'|'.join(FEATURES)}|images)(?![a-z])"
    stems = [stem for name in (*LABELS, "Y") for stem in (re.sub(word, name, path.stem), f"{path.stem}_{name}")]
    candidates = (path.parent / f"{stem}{path.suffix}" for stem in stems if stem != path.stem)
    if (beside := next((candidate for candidate in candidates if candidate.is_file()), None)) is None:
        return None
    _log.info("The labels of %s are taken from %s.", path.name, beside.name)
    with on_disk(beside) as local:
        return np.load(local)


def label_texts(labels: ArrayLike | None, count: int) -> list[str | None]:
    """`labels` are `count` names, whole numbers or one-hot rows, or None if there are no labels."""
    if labels is None:
        return [None] * count
    array = np.asarray(labels)
    if array.ndim == 2 and min(array.shape) > 1 and array.dtype.kind in "fiub":
        array = np.where((numbers := from_one_hot(array)) < 0, "", numbers.astype(str))
    return [text or None for text in as_texts(array, count)]


def from_one_hot(labels: np.ndarray) -> np.ndarray:
    """The column that each row marks, or -1 if it marks none."""
    if not np.isin(labels, (-1, 0, 1)).all() or (counts := (labels == 1).sum(axis=1)).max() > 1:
        raise ValueError(f"the labels have the shape {list(labels.shape)}, but do not mark one class in each row")
    return np.where(counts, labels.argmax(axis=1), -1)


def as_texts(values: ArrayLike, count: int) -> list[str]:
    if (array := np.asarray(values)).shape not in ((count,), (count, 1), (1, count)):
        raise ValueError(f"there are {count} rows of features, but labels or paths of shape {list(array.shape)}")
    if array.dtype.kind == "f":
        if not all(value.is_integer() or np.isnan(value) for value in array.ravel().tolist()):
            raise ValueError("a label is neither a whole number nor text")
        return ["" if np.isnan(value) else str(int(value)) for value in array.ravel().tolist()]
    return [(value.decode() if isinstance(value, bytes) else str(value)).strip() for value in array.ravel().tolist()]


def _matlab_arrays(path: Path) -> Mapping[str, Any]:
    import h5py  # These two are slow to import.
    import scipy.io

    try:
        if not h5py.is_hdf5(path):
            return scipy.io.loadmat(path, squeeze_me=True)
        with h5py.File(path) as file:  # MATLAB's version 7.3 stores the axes in reverse.
            return {name: np.squeeze(array[()].T) for name, array in file.items() if isinstance(array, h5py.Dataset)}
    except (scipy.io.matlab.MatReadError, OSError, IndexError) as error:
        raise ValueError("it is damaged, or is no MATLAB file") from error
