"""Reads features that were computed elsewhere from `.npz` files. They take the place of a domain's pixels."""

import functools
import os
import zipfile
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from uda_jax.data.cache import built, cache_entry
from uda_jax.data.domain import Domain, content_hash
from uda_jax.data.rows import ROWS_FILE, stored_rows
from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError
from uda_jax.files import located, on_disk

_REMEDY = "Save it with np.savez(FILE, features=[images, width], labels=[images]). Only a source needs labels."


class FeatureFile(NamedTuple):
    name: str
    rows: np.ndarray
    paths: list[str]
    labels: list[str | None]


def is_feature_file(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).strip().lower().endswith(".npz")


def locate(
    settings: DataSettings, sources: Sequence[str], known_classes: Sequence[str] = ()
) -> Callable[[], list[Domain]]:
    """Reads each source, the target and any test set, and returns a function that stores them in the cache.

    There may be no sources only if `known_classes` is given.
    """
    if not (sources or known_classes):
        raise _not_a_feature_file("data.source", "")
    files = [read_features("data.source", name) for name in sources]
    if unlabelled := next((file for file in files if None in file.labels), None):
        raise InputError(f"data.source: not every row of {unlabelled.name} has a label. {_REMEDY}")
    files.append(read_features("data.target", settings.target))
    files += [read_features("data.target_test", name) for name in filter(None, [settings.target_test])]
    if len(widths := {file.rows.shape[1]: file.name for file in files}) > 1:
        found = " and ".join(f"{width} in {name}" for width, name in widths.items())
        raise InputError(f"The features' widths differ: {found}. Compute them all with one network.")
    return functools.partial(list, map(as_domain, files))


def read_features(key: str, name: str | os.PathLike[str]) -> FeatureFile:
    if not (is_feature_file(name) and (path := located(key, name)).is_file()):
        raise _not_a_feature_file(key, name)
    try:
        with on_disk(path) as local, local.open("rb") as opened, np.lib.npyio.NpzFile(opened) as file:
            arrays = {each.lower(): file[each] for each in file if each.lower() in ("features", "labels", "paths")}
            if "features" not in arrays:
                raise ValueError(f"it has {', '.join(file) or 'nothing'}, but no array named features")
        rows = checked_rows(arrays["features"])
        paths = _texts(arrays.get("paths", np.char.add(f"{path}/", np.arange(len(rows)).astype(str))), len(rows))
        labels = _texts(arrays.get("labels", np.full(len(rows), "")), len(rows))
    except (ValueError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        cause = "it holds Python objects, which are never loaded" if "pickle" in str(error) else error
        raise InputError(f"{key}: cannot use {path} ({cause}). {_REMEDY}") from error
    return FeatureFile(str(path), rows, paths, [None if label in ("", "-1") else label for label in labels])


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


def _not_a_feature_file(key: str, name: str | os.PathLike[str]) -> InputError:
    return InputError(f"{key} is {os.fspath(name)!r}. This run works on features, so give an .npz file that exists.")


def _texts(array: np.ndarray, count: int) -> list[str]:
    if array.shape not in ((count,), (count, 1)):
        raise ValueError(f"there are {count} rows of features, but labels or paths of shape {list(array.shape)}")
    if array.dtype.kind == "f":
        if not all(map(float.is_integer, array.ravel().tolist())):
            raise ValueError("a label is neither a whole number nor text")
        array = array.astype(np.int64)
    return [(it.decode() if isinstance(it, bytes) else str(it)).strip() for it in array.ravel().tolist()]


def as_domain(file: FeatureFile) -> Domain:
    hashes = [content_hash(row.tobytes()) for row in file.rows]
    entry = built(cache_entry("given_features", hashes), lambda folder: np.save(folder / ROWS_FILE, file.rows))
    return Domain(file.name, stored_rows(entry), file.paths, file.labels, hashes).in_content_order()
