"""Reads features that were computed elsewhere. They take the place of a domain's pixels."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from uda_jax.data.array_files import ARRAYS, LABELS, as_texts, faults_explained, features_in_arrays, label_texts
from uda_jax.data.classes import (
    NO_LABEL,
    aliases_in,
    folders_behind_numbers,
    is_number,
    matcher,
    with_names,
    without_placeholder,
)
from uda_jax.data.columns import LABEL_NAMES, PATH_NAMES, Reading
from uda_jax.data.decode import is_image_name
from uda_jax.data.domain import Domain, content_hash
from uda_jax.data.feature_columns import features_in_table, holds_features, labels_and_names
from uda_jax.data.image_arrays import image_arrays
from uda_jax.data.lists import PARQUET
from uda_jax.data.rows import rows_in_memory
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import folder_at, is_litter
from uda_jax.data.tables import as_text, parse_text, read_table
from uda_jax.errors import InputError, first_few
from uda_jax.storage.files import Location, located

TABLES = (".csv", ".tsv", PARQUET)

_HEADERS = (*LABEL_NAMES, *LABELS, *PATH_NAMES, "id")
_REMEDY = "Save it with np.savez(FILE, features=[images, width], labels=[images]). Only a source needs labels."

_log = logging.getLogger(__name__)


class FeatureFile(NamedTuple):
    name: str
    rows: np.ndarray
    paths: list[str]
    labels: list[str | None]
    columns: Sequence[str] = ()  # The features' names, if they have any.


def is_feature_file(name: str | os.PathLike[str], settings: DataSettings | None = None) -> bool:
    """A table is judged by its first rows, and a file of arrays by their shapes."""
    name, reading = os.fspath(name).strip(), Reading("data.target_test", settings or DataSettings())
    with contextlib.suppress(InputError, OSError):
        if name.lower().endswith(ARRAYS):
            return not image_arrays(located("", name))
        if name.lower().endswith(PARQUET) or _shards_in(name):
            from uda_jax.data.parquet import Parquet  # pyarrow is slow to import.

            start = Parquet(name, _shards_in(name)[:1] or [located("", name)], first_rows=True)
            has_embeddings = bool(start.embeddings) and not reading.settings.path_column
            return not start.embedded and (has_embeddings or holds_features(start.without_times(), reading))
        if name.lower().endswith(TABLES):
            with located("", name).open("rb") as file:
                text = as_text(content := file.read(2**18))
            whole_lines = text if len(content) < 2**18 else re.sub(r"[^\r\n]*\Z", "", text[:-4])
            return holds_features(parse_text(name, whole_lines, _HEADERS), reading)
    return name.lower().endswith(ARRAYS)


def locate(
    settings: DataSettings,
    sources: Sequence[str],
    targets: Sequence[str],
    known_classes: Sequence[str] = (),
    columns: Sequence[str] = (),
) -> Callable[[], list[Domain]]:
    """Reads each source, each target and any test set, and returns a function that stores them in the cache.

    There may be no sources only if `known_classes` is given. The features are put in the order of `columns`, or else in
    that of the first file that names them.
    """
    for key, given in (("data.source", sources or known_classes), ("data.target", targets)):
        if not given:
            raise _not_a_feature_file(key, "")
    files: list[FeatureFile] = []

    def reading(key: str, classes: Sequence[str] = ()) -> Reading:
        return Reading(key, settings, classes, next(filter(None, [columns, *(file.columns for file in files)]), ()))

    numbering: dict[str, str] = {}
    for name in sources:
        if None in (file := _read(reading("data.source"), name)).labels:
            raise InputError(
                f"data.source: not every row of {file.name} has a label. If the file has labels, set "
                f"data.label_column to the name or the number of their column or array. Otherwise: {_REMEDY}"
            )
        # If all the rows are in one folder, its name may be something like `images` rather than a class.
        own = folders if len(folders := _folders(file, settings)) > 1 else {}
        files.append(file._replace(labels=with_names(file.labels, own or numbering)))
        numbering = own | numbering
    classes = sorted({label for file in files for label in file.labels if label} or known_classes)
    named = [("data.target", name) for name in targets] + [("data.target_test", settings.target_test)]
    for key, name in (pair for pair in named if pair[1]):
        files.append(read_features(reading(key, classes), name, numbering))
    if len(widths := {file.rows.shape[1]: file.name for file in files}) > 1:
        found = " and ".join(f"{width} in {name}" for width, name in widths.items())
        raise InputError(f"The features' widths differ: {found}. Compute them all with one network.")
    return functools.partial(list, map(as_domain, files))


def read_features(
    reading: Reading, name: str | os.PathLike[str], numbering: Mapping[str, str] | None = None
) -> FeatureFile:
    """Reads a file that is no source. `numbering` maps each numeric label of the sources to the name of its class.

    A tool numbers the class folders that it finds, so a target that lacks a class has other numbers than the source.
    The folders in the rows' names therefore come first.
    """
    file = _read(reading, name)
    if any(map(matcher(reading.classes), (own := _folders(file, reading.settings)).values())):
        return file._replace(labels=[None if label == NO_LABEL else label for label in with_names(file.labels, own)])
    is_numbered = numbering and all(label == NO_LABEL or is_number(label) for label in file.labels if label)
    labels = _renumbered(file, reading._replace(classes=numbering) if numbering and is_numbered else reading)
    return file._replace(labels=with_names(labels, numbering or {}))


def checked_rows(features: object) -> np.ndarray:
    """Returns the features as float32. Raises `ValueError` unless they are a finite `[images, width]` array."""
    array = np.asarray(features)
    if array.ndim != 2 or not array.size or array.dtype.kind not in "fiub":
        raise ValueError(f"the features are {array.dtype}{list(array.shape)}, not numbers as [images, width]")
    with np.errstate(over="ignore"):
        rows = np.ascontiguousarray(array, np.float32)
    if not (finite := np.isfinite(rows).all(axis=1)).all():
        raise ValueError(f"row {finite.argmin()} of the features is not finite")
    return rows


def as_domain(file: FeatureFile) -> Domain:
    hashes = [content_hash(row.tobytes()) for row in file.rows]
    domain = Domain(file.name, rows_in_memory(file.rows), file.paths, file.labels, hashes, columns=file.columns)
    return domain.in_content_order()


def _read(reading: Reading, name: str | os.PathLike[str]) -> FeatureFile:
    key, ending = reading.key, os.path.splitext(name := os.fspath(name).strip())[1].lower()
    path, shards = located(key, name), _shards_in(name)
    if not (shards or (ending in ARRAYS + TABLES and path.is_file())):
        raise _not_a_feature_file(key, name)
    if reading.rows[1] and ending in ARRAYS:
        raise InputError(f"{reading.rows[0]} chooses rows of a table, but {path} is none. Unset it.")
    with faults_explained(key, path, _REMEDY):
        columns: Sequence[str] = ()
        if ending in ARRAYS:
            features, labels, paths = features_in_arrays(path, reading.settings.label_column)
        else:
            features, labels, paths, columns = _in_table(path, shards, reading)
        rows = checked_rows(features)
        paths = [f"{path}/{row}" for row in range(len(rows))] if paths is None else as_texts(paths, len(rows))
        return FeatureFile(str(path), rows, paths, label_texts(labels, len(rows)), columns)


def _in_table(
    path: Location, shards: Sequence[Location], reading: Reading
) -> tuple[np.ndarray, ArrayLike | None, ArrayLike | None, Sequence[str]]:
    """Returns the features, the labels, and the names of the rows and of the columns."""
    if shards or path.suffix.lower() == PARQUET:
        from uda_jax.data.parquet import Parquet

        parquet = Parquet(str(path), shards or [path])
        table = parquet.without_times().where(*reading.rows)
        if parquet.embeddings:
            return parquet.vectors()[np.subtract(table.numbers, 1)], *labels_and_names(table, reading), ()
    else:
        table = read_table(folder_at(path.parent), path.name, _HEADERS).where(*reading.rows)
    features, columns = features_in_table(table, reading)
    return features, *labels_and_names(table, reading), columns


def _shards_in(name: str) -> list[Location]:
    """The Parquet files of a folder on a disk that holds neither images nor other folders."""
    if not (name and (folder := Path(name).expanduser().absolute()).is_dir()):
        return []
    with os.scandir(folder) as entries:
        if any(not is_litter(entry.name) and (entry.is_dir() or is_image_name(entry.name)) for entry in entries):
            return []
    return sorted(folder.glob(f"[!.]*{PARQUET}"))


def _folders(file: FeatureFile, settings: DataSettings) -> dict[str, str]:
    """The folder behind each numeric label, unless the user says what the numbers mean."""
    if any(map(is_number, aliases_in(settings.class_aliases))):
        return {}
    return folders_behind_numbers([path.replace("\\", "/") for path in file.paths], file.labels)


def _renumbered(file: FeatureFile, reading: Reading) -> Sequence[str | None]:
    """Files from different tools number the same classes from 0, from 1, or as -1 and 1."""
    labels, settings = file.labels, reading.settings
    own, theirs = set(filter(None, labels)), set(reading.classes)
    own, theirs = (labels if labels == {NO_LABEL, "1"} else labels - {NO_LABEL} for labels in (own, theirs))
    numberings = [[str(number + start) for number in range(len(theirs))] for start in (0, 1)] + [[NO_LABEL, "1"]]
    found = [next((numbering for numbering in numberings if set(numbering) == each), None) for each in (own, theirs)]
    if found[0] and found[1] and own != theirs and len(own) == len(theirs) and not settings.class_aliases:
        _log.warning(
            "%s numbers its classes %s, which are taken to be the source's %s. Set data.class_aliases if they are not.",
            *(file.name, first_few(found[0], limit=3), first_few(found[1], limit=3)),
        )
        renumbered: dict[str | None, str] = dict(zip(found[0], found[1], strict=True))
        return list(map(renumbered.get, labels))
    if NO_LABEL not in theirs and NO_LABEL not in settings.class_aliases:
        labels = [None if label == NO_LABEL else label for label in labels]
    if reading.key == "data.target_labelled":
        return labels
    return without_placeholder(file.name, labels, settings.class_aliases)


def _not_a_feature_file(key: str, name: str | os.PathLike[str]) -> InputError:
    return InputError(
        f"{key} is {os.fspath(name)!r}. This run works on features, so give an .npz file that exists, or an .npy, "
        ".mat, CSV or Parquet file."
    )
