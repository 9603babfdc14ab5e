"""Parquet files, as the Hugging Face hub stores datasets: with images or embeddings, and class names in the schema."""

import contextlib
import dataclasses
import functools
import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from uda_jax.data.cache import built, cache_entry, require_space
from uda_jax.data.feature_columns import MANY, VECTORS
from uda_jax.data.stores import Archive, file_on_disk, file_stamp, require_unpacked_size
from uda_jax.data.tables import Table, as_cell, column_name
from uda_jax.errors import InputError, first_few
from uda_jax.progress import progress_bar
from uda_jax.storage.files import Location

_ROWS_AT_ONCE = 64


class Parquet:
    """One file, or the shards of one split. The cell of an embedded image is the number of its row, from 0.

    Attributes:
        table: The cells. Those of embeddings are empty.
        embedded: The positions of the columns that hold images.
        embeddings: The names of the columns that hold a vector of features in each row.
    """

    def __init__(self, name: str, paths: Sequence[Location], *, first_rows: bool = False) -> None:
        """With `first_rows`, it is quick, and is good only for telling what the file holds."""
        if len(splits := {re.sub(r"[-_]?\d+(-of-\d+.*)?$", "", str(path.with_suffix(""))) for path in paths}) > 1:
            raise InputError(
                f"{name} holds Parquet files of several kinds: {first_few(sorted(splits))}. Give the files of one "
                "split, separated by commas, or put them in a folder of their own."
            )
        self._name, self._paths = name, [] if first_rows else list(map(file_on_disk, paths))
        try:
            with contextlib.ExitStack() as stack:
                sources = [stack.enter_context(paths[0].open("rb"))] if first_rows else self._paths
                self._files = list(map(pyarrow.parquet.ParquetFile, sources))
                self._schema = schema = self._files[0].schema_arrow
                start = next(self._files[0].iter_batches(_ROWS_AT_ONCE), None) or schema.empty_table()
            self.embedded = [number for number, column in enumerate(start.columns) if _is_embedded(column)]
            self.embeddings = [name for name in schema.names if _is_embedding(name, start[name])]
            names = [
                name
                for number, name in enumerate(schema.names)
                if number not in self.embedded and name not in self.embeddings
            ]
            whole = [start] if first_rows else [file.read(names) for file in self._files]
            size = len(start) if first_rows else sum(file.metadata.num_rows for file in self._files)
            cells = {name: [cell for part in whole for cell in self._cells(name, part[name])] for name in names}
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, IndexError) as error:
            raise self._unreadable(error) from error
        cells |= dict.fromkeys(self.embeddings, [""] * size)
        rows = list(map(str, range(size)))
        self.table = Table(name, schema.names, [cells.get(name, rows) for name in schema.names], range(1, size + 1))

    def without_times(self) -> Table:
        """The table, with empty cells for dates and times, which are no features."""
        pairs = zip(self._schema.types, self.table.columns, strict=True)
        columns = [[""] * len(cells) if pyarrow.types.is_temporal(kind) else cells for kind, cells in pairs]
        return dataclasses.replace(self.table, columns=columns)

    def vectors(self) -> np.ndarray:
        """The column of embeddings, as `[rows, width]`."""
        if len(self.embeddings) > 1:
            raise InputError(f"{self._name} has embeddings in {first_few(self.embeddings)}. Keep one of those columns.")
        try:
            column = pyarrow.concat_tables(file.read(self.embeddings) for file in self._files)[0]
        except (pyarrow.ArrowException, OSError) as error:
            raise self._unreadable(error) from error
        lengths = pyarrow.compute.list_value_length(column).fill_null(0).to_numpy()
        if len(short := np.flatnonzero(lengths != lengths.max(initial=0))):
            raise InputError(f"{self._name}: the embedding of row {short[0] + 1} is missing or too short. Correct it.")
        return pyarrow.compute.list_flatten(column).to_numpy().reshape(len(column), -1)

    def images(self, column: int) -> Archive:
        """A store in which each image is named by its row. Parquet has no random access, so they are copied once."""
        name = self.table.names[column]
        entry = cache_entry("archives", [(str(path), file_stamp(path)) for path in self._paths], name)
        try:
            return Archive(built(entry, functools.partial(self._copy, name), shared=False) / "files.zip", self._name)
        except pyarrow.ArrowException as error:
            raise self._unreadable(error) from error

    def _copy(self, column: str, folder: Path) -> None:
        require_space(packed := sum(path.stat().st_size for path in self._paths))
        batches = (batch for file in self._files for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[column]))
        cells, total = (cell for batch in batches for cell in batch[0].to_pylist()), 0
        bar = progress_bar(f"Reading {self._paths[0].name}", len(self.table.numbers), "image", iterable=cells, delay=2)
        with zipfile.ZipFile(folder / "files.zip", "w") as output, bar:
            for row, cell in enumerate(bar):
                content = (cell["bytes"] if isinstance(cell, dict) else cell) or b""
                require_unpacked_size(self._name, packed, total, len(content))
                output.writestr(str(row), content)
                total += len(content)

    def _cells(self, name: str, column: pyarrow.Array) -> list[str]:
        if name in self._class_names:
            return [
                self._class_names[name][label] if label is not None and label >= 0 else ""
                for label in column.to_pylist()
            ]
        if pyarrow.types.is_struct(column.type) and column.type.get_field_index("path") >= 0:
            column = pyarrow.compute.struct_field(column, "path")
        # Python's own types cannot hold every time, such as one in nanoseconds.
        if pyarrow.types.is_temporal(column.type):
            column = column.cast(pyarrow.string())
        elif re.search(r"(timestamp|duration|time64)\[", str(column.type)):
            return [""] * len(column)
        return list(map(as_cell, column.to_pylist()))

    @functools.cached_property
    def _class_names(self) -> dict[str, list[str]]:
        features = (
            json.loads((self._schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        )
        return {
            name: feature["names"]
            for name, feature in features.items()
            if isinstance(feature, dict) and "names" in feature
        }

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(f"Cannot read {self._name} as Parquet ({str(error)[:200]}). Download or write it again.")


def _is_embedded(column: pyarrow.Array) -> bool:
    if pyarrow.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0:
        return any(pyarrow.compute.struct_field(column, "bytes").to_pylist())
    return pyarrow.types.is_binary(column.type) or pyarrow.types.is_large_binary(column.type)


def _is_embedding(name: str, column: pyarrow.Array) -> bool:
    """A short list, such as a box, counts only under a name such as `embedding`."""
    if not isinstance(column.type, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType):
        return False
    if column_name(name) in VECTORS:
        return pyarrow.types.is_floating(column.type.value_type) or pyarrow.types.is_integer(column.type.value_type)
    lengths = set(pyarrow.compute.list_value_length(column).drop_null().to_pylist())
    return pyarrow.types.is_floating(column.type.value_type) and len(lengths) == 1 and min(lengths) >= MANY
