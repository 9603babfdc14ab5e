"""Reads features that were computed elsewhere. They take the place of a domain's pixels."""

import contextlib
import functools
import logging
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from uda_jax.data.cache import built, cache_entry
from uda_jax.data.classes import NO_LABEL, without_placeholder
from uda_jax.data.columns import ID_NAMES, LABEL_NAMES, PATH_NAMES, Reading, chosen_labels, label_columns
from uda_jax.data.domain import Domain, content_hash
from uda_jax.data.rows import ROWS_FILE, stored_rows
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import folder_at
from uda_jax.data.tables import Table, as_text, column_name, is_numeric, parse_text, read_table
from uda_jax.errors import InputError, first_few
from uda_jax.files import Location, located, on_disk

_ARRAYS, _TABLES = (".npz", ".npy", ".mat"), (".csv", ".tsv")
_FEATURES = ("features", "feature", "feats", "feat", "fts", "feas", "fea", "embeddings", "embedding", "x", "data")
_LABELS = ("labels", "label", "y", "gnd", "targets", "target")
_HEADERS = (*LABEL_NAMES, *_LABELS, *PATH_NAMES, "id")
_MANY_COLUMNS = 32  # A table that could also list images counts as features if it has this many columns of fractions.
_REMEDY = "Save it with np.savez(FILE, features=[images, width], labels=[images]). Only a source needs labels."

_log = logging.getLogger(__name__)


class FeatureFile(NamedTuple):
    name: str
    rows: np.ndarray
    paths: list[str]
    labels: list[str | None]


def is_feature_file(name: str | os.PathLike[str]) -> bool:
    """A CSV file is judged by its first lines."""
    if not (name := os.fspath(name).strip()).lower().endswith(_TABLES):
        return name.lower().endswith(_ARRAYS)
    with contextlib.suppress(InputError, OSError), located("", name).open("rb") as file:
        text = as_text(start := file.read(2**18))
        table = parse_text(name, text if len(start) < 2**18 else re.sub(r"[^\r\n]*\Z", "", text[:-4]), _HEADERS)
        label, names = table.find((*LABEL_NAMES, *_LABELS)), {*PATH_NAMES, *ID_NAMES}
        columns = [cells for number, cells in enumerate(table.columns) if number != label]
        numeric = [cells for cells in columns if cells and all(map(is_numeric, cells[:20]))]
        if len(numeric) == len(columns) and len(table.columns) > 2 and names.isdisjoint(map(column_name, table.names)):
            return True
        return sum(bool(re.search(r"[.,]\d*[1-9]", " ".join(cells[:20]))) for cells in numeric) >= _MANY_COLUMNS
    return False


def locate(
    settings: DataSettings, sources: Sequence[str], targets: Sequence[str], known_classes: Sequence[str] = ()
) -> Callable[[], list[Domain]]:
    """Reads each source, each target and any test set, and returns a function that stores them in the cache.

    There may be no sources only if `known_classes` is given.
    """
    for key, given in (("data.source", sources or known_classes), ("data.target", targets)):
        if not given:
            raise _not_a_feature_file(key, "")
    files = [read_features(Reading("data.source", settings), name) for name in sources]
    if unlabelled := next((file for file in files if None in file.labels), None):
        raise InputError(
            f"data.source: not every row of {unlabelled.name} has a label. If the file has labels, set "
            f"data.label_column to the name or the number of their column or array. Otherwise: {_REMEDY}"
        )
    classes = {label for file in files for label in file.labels if label} or set(known_classes)
    files += [read_features(Reading("data.target", settings, classes), name) for name in targets]
    if settings.target_test:
        files.append(read_features(Reading("data.target_test", settings, classes), settings.target_test))
    if len(widths := {file.rows.shape[1]: file.name for file in files}) > 1:
        found = " and ".join(f"{width} in {name}" for width, name in widths.items())
        raise InputError(f"The features' widths differ: {found}. Compute them all with one network.")
    return functools.partial(list, map(as_domain, files))


def read_features(reading: Reading, name: str | os.PathLike[str]) -> FeatureFile:
    key, ending = reading.key, os.path.splitext(os.fspath(name).strip())[1].lower()
    if not (ending in _ARRAYS + _TABLES and (path := located(key, name)).is_file()):
        raise _not_a_feature_file(key, name)
    if reading.rows[1] and ending not in _TABLES:
        raise InputError(f"{reading.rows[0]} chooses rows of a table, but {path} is none. Unset it.")
    try:
        if ending in _TABLES:
            features, labels, paths = _in_table(read_table(folder_at(path.parent), path.name, _HEADERS), reading)
        else:
            features, labels, paths = _in_arrays(path, reading)
        rows = checked_rows(features)
        paths = _texts(np.char.add(f"{path}/", np.arange(len(rows)).astype(str)) if paths is None else paths, len(rows))
        texts = [""] * len(rows) if labels is None else _texts(_from_one_hot(np.asarray(labels)), len(rows))
    except InputError:
        raise
    except (ValueError, TypeError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        cause = "it holds Python objects, which are never loaded" if "pickle" in str(error) else error
        raise InputError(f"{key}: cannot use {path} ({cause}). {_REMEDY}") from error
    file = FeatureFile(str(path), rows, paths, [text or None for text in texts])
    return file if reading.is_source else _as_target(file, reading)


def checked_rows(features: Any) -> np.ndarray:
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
    entry = built(cache_entry("given_features", hashes), lambda folder: np.save(folder / ROWS_FILE, file.rows))
    return Domain(file.name, stored_rows(entry), file.paths, file.labels, hashes).in_content_order()


def _in_table(table: Table, reading: Reading) -> tuple[Any, Any, Any]:
    """Every column is a feature, except for the labels, the rows' names, an index, and those that choose rows."""
    table = table.where(*reading.rows)
    if not label_columns(table, reading) and (found := table.find(_LABELS)) is not None:
        reading = reading._replace(settings=DataSettings(label_column=table.names[found]))
    chosen = reading.settings.path_column
    names = table.column(chosen) if chosen else table.find((*PATH_NAMES, *ID_NAMES))
    used = {names, *label_columns(table, reading), *(it[0] for it in table.conditions(*reading.rows))}
    used |= {0} if any(table.names) and column_name(table.names[0]) in ("", "unnamed:0", "index") else set()
    columns = []
    for number, cells in (it for it in enumerate(table.columns) if it[0] not in used):
        try:
            columns.append(np.array([cell.replace(",", ".") for cell in cells], float))
        except ValueError:
            row = next(row for row, cell in enumerate(cells) if not is_numeric(cell))
            problem = f"line {table.numbers[row]} has {cells[row]!r} in column {number + 1}, which is no number"
            raise table.error(
                problem, "Correct it, or name the column in data.label_column or data.path_column."
            ) from None
    labels = chosen_labels(table, reading)
    if labels and all(map(is_numeric, labels)) and any("e" in label for label in labels):  # As np.savetxt writes them.
        labels = np.array(labels, float)  # type: ignore[assignment]
    return np.transpose(columns), labels, None if names is None else table.columns[names]


def _in_arrays(path: Location, reading: Reading) -> tuple[Any, Any, Any]:
    chosen = reading.settings.label_column.strip()
    with on_disk(path) as local, _arrays_in(local) as file:
        own = {name.lower(): name for name in file if not name.startswith("__")}
        named = [own[name] for name in (chosen.lower(), *_LABELS) if name in own]
        found = [own[name] for name in _FEATURES if name in own]
        found = found or [name for name in own.values() if name not in named and min(np.shape(file[name]) or [0]) > 1]
        if not found or (len(found) > 1 and "features" not in own):
            raise ValueError(f"it has {first_few(list(own.values())) or 'nothing'}, but no array named features")
        features = file[found[0]]
        features = features.toarray() if hasattr(features, "toarray") else features
        labels, paths = file[named[0]] if named else None, file[own["paths"]] if "paths" in own else None
    if labels is None and chosen.isdecimal() and features.ndim == 2 and 0 < int(chosen) <= features.shape[1]:
        return np.delete(features, int(chosen) - 1, axis=1), features[:, int(chosen) - 1], paths
    if labels is None and path.suffix.lower() == ".npy" and (beside := _labels_beside(path)):
        _log.info("The labels of %s are taken from %s.", path.name, beside.name)
        with on_disk(beside) as local:
            labels = np.load(local)
    if labels is None and (others := [name for name in own.values() if name != found[0] and name.lower() != "paths"]):
        _log.warning(
            "%s has no array named labels. If one of %s is that, set data.label_column.", path, first_few(others)
        )
    if (
        labels is not None
        and features.ndim == 2
        and len(features) not in labels.shape
        and labels.size == features.shape[1]
    ):
        features = features.T  # MATLAB code often has a column for each image.
    return features, labels, paths


def _arrays_in(path: Path) -> contextlib.AbstractContextManager[Mapping[str, Any]]:
    if path.suffix.lower() == ".npz":
        if not zipfile.is_zipfile(path):
            raise ValueError("it is damaged, or is no .npz file")
        return np.load(path)
    if path.suffix.lower() == ".npy":
        return contextlib.nullcontext({"features": np.load(path)})
    import h5py  # These two are slow to import.
    import scipy.io

    try:
        if not h5py.is_hdf5(path):
            return contextlib.nullcontext(scipy.io.loadmat(path, squeeze_me=True))
        with h5py.File(path) as file:  # MATLAB's version 7.3 stores the axes in reverse.
            arrays = {name: np.squeeze(it[()].T) for name, it in file.items() if isinstance(it, h5py.Dataset)}
        return contextlib.nullcontext(arrays)
    except (scipy.io.matlab.MatReadError, OSError, IndexError) as error:
        raise ValueError("it is damaged, or is no MATLAB file") from error


def _labels_beside(path: Location) -> Location | None:
    """`X_train.npy` has its labels in `y_train.npy`, and `art_features.npy` or `art.npy` in `art_labels.npy`."""
    word = rf"(?i)(?<![a-z])({'|'.join(_FEATURES)})(?![a-z])"
    stems = [it for name in (*_LABELS, "Y") for it in (re.sub(word, name, path.stem), f"{path.stem}_{name}")]
    candidates = (path.parent / f"{stem}{path.suffix}" for stem in stems if stem != path.stem)
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _from_one_hot(labels: np.ndarray) -> np.ndarray:
    """A row of zeros has no label."""
    if labels.ndim != 2 or min(labels.shape) == 1 or labels.dtype.kind not in "fiub":
        return labels
    if not np.isin(labels, (-1, 0, 1)).all() or (counts := (labels == 1).sum(axis=1)).max() > 1:
        raise ValueError(f"the labels have the shape {list(labels.shape)}, but do not mark one class in each row")
    return np.where(counts, labels.argmax(axis=1).astype(str), "")


def _as_target(file: FeatureFile, reading: Reading) -> FeatureFile:
    """Files from different tools number the same classes from 0, from 1, or as -1 and 1."""
    labels, settings = file.labels, reading.settings
    own, theirs = set(filter(None, labels)), set(reading.classes)
    own, theirs = (it if it == {NO_LABEL, "1"} else it - {NO_LABEL} for it in (own, theirs))
    numberings = [[str(it + start) for it in range(len(theirs))] for start in (0, 1)] + [[NO_LABEL, "1"]]
    found = [next((it for it in numberings if set(it) == each), None) for each in (own, theirs)]
    if found[0] and found[1] and own != theirs and len(own) == len(theirs) and not settings.class_aliases:
        _log.warning(
            "%s numbers its classes %s, which are taken to be the source's %s. Set data.class_aliases if they are not.",
            *(file.name, first_few(found[0], limit=3), first_few(found[1], limit=3)),
        )
        renumbered: dict[str | None, str] = dict(zip(found[0], found[1], strict=True))
        return file._replace(labels=list(map(renumbered.get, labels)))
    if NO_LABEL not in theirs and NO_LABEL not in settings.class_aliases:
        labels = [None if label == NO_LABEL else label for label in labels]
    if reading.key != "data.target_labelled":
        labels = list(without_placeholder(file.name, labels, settings.class_aliases))
    return file._replace(labels=labels)


def _not_a_feature_file(key: str, name: str | os.PathLike[str]) -> InputError:
    return InputError(
        f"{key} is {os.fspath(name)!r}. This run works on features, so give an .npz file that exists, or an .npy, "
        ".mat or CSV file."
    )


def _texts(values: Any, count: int) -> list[str]:
    if (array := np.asarray(values)).shape not in ((count,), (count, 1), (1, count)):
        raise ValueError(f"there are {count} rows of features, but labels or paths of shape {list(array.shape)}")
    if array.dtype.kind == "f":
        if not all(it.is_integer() or np.isnan(it) for it in array.ravel().tolist()):
            raise ValueError("a label is neither a whole number nor text")
        return ["" if np.isnan(it) else str(int(it)) for it in array.ravel().tolist()]
    return [(it.decode() if isinstance(it, bytes) else str(it)).strip() for it in array.ravel().tolist()]
