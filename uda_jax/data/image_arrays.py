"""Images in one array of an `.npz` or `.npy` file, as MedMNIST and Keras store them."""

import contextlib
import logging
import re
import zipfile
import zlib
from typing import IO

import numpy as np

from uda_jax.data.array_files import FEATURES, LABELS, arrays_in, faults_explained, label_texts, labels_beside
from uda_jax.data.columns import Reading
from uda_jax.data.folders import split_in
from uda_jax.data.in_memory import ImagesInMemory
from uda_jax.data.listing import Listing
from uda_jax.data.tables import Table
from uda_jax.errors import InputError, first_few
from uda_jax.storage.files import Location

_REMEDY = "Save it with np.savez(FILE, images=[images, height, width, channels], labels=[images]), in uint8."

_log = logging.getLogger(__name__)


def image_arrays(path: Location) -> list[str]:
    """The names of the file's arrays of images. There are none if it has features. Only the headers are read."""
    headers = {}
    with contextlib.suppress(OSError, ValueError, zipfile.BadZipFile, zlib.error, EOFError), path.open("rb") as file:
        if path.suffix.lower() == ".npy":
            headers["features"] = _header(file)
        elif path.suffix.lower() == ".npz":
            with zipfile.ZipFile(file) as arrays:
                headers = {name.removesuffix(".npy"): _header(arrays.open(name)) for name in arrays.namelist()}
    if any(name.lower() in FEATURES and axes == 2 for name, (axes, _) in headers.items()):
        return []
    return [name for name, (axes, kind) in headers.items() if axes > 2 and (kind == "u" or "images" in _words(name))]


def list_image_array(path: Location, reading: Reading) -> Listing:
    with faults_explained(reading.key, path, _REMEDY), arrays_in(path) as file:
        if not (names := image_arrays(path)):
            raise ValueError("it has no array of images")
        name = _chosen(path, names, reading)
        images, split = file[name], split_in(name) if len(names) > 1 else None
        others = [other for other in file if other not in names and (not split or split_in(other) == split)]
        wanted = (reading.settings.label_column.strip().lower(), *LABELS)
        found = [other for word in wanted for other in others if word in (other.lower(), *_words(other))]
        labels = label_texts(file[found[0]] if found else labels_beside(path, others), len(images))
        if not len(images):
            raise ValueError("it has no images")
    location = f"{path}/{name}" if len(names) > 1 else str(path)
    rows = [str(row) for row in range(len(images))]
    return Listing(location, ImagesInMemory(location, images, reading.settings), rows, labels)


def _chosen(path: Location, names: list[str], reading: Reading) -> str:
    """As with a tfds dataset, a test set is the split `test`, and anything else is `train` unless the user chooses."""
    key, conditions = reading.rows
    if len(names) == 1 and not conditions:
        return names[0]
    table = Table(str(path), ["array", "split"], [names, [split_in(array) or "" for array in names]], range(len(names)))
    usual = "test" if reading.key == "data.target_test" else "train"
    chosen = (
        table.where(key, conditions).columns[0]
        if conditions
        else [array for array in names if split_in(array) == usual]
    )
    if len(chosen) != 1:
        raise InputError(
            f"{reading.key}: {path} has the images {first_few(names)}. Save one of them in a file of its own, or "
            f"choose it, as in {key}=array={names[0]}."
        )
    _log.info("%s: reading the array %s of %s.", reading.key, chosen[0], path.name)
    return chosen[0]


def _header(file: IO[bytes]) -> tuple[int, str]:
    """The number of axes of an array, and the kind of its type."""
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    return len(shape), dtype.kind


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())
