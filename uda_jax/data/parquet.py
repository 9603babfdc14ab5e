"""Parquet files, as the Hugging Face hub stores datasets: with embedded images, and class names in the schema."""

import functools
import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from uda_jax.data.cache import built, cache_entry, require_space
from uda_jax.data.stores import Archive, file_on_disk, file_stamp, require_unpacked_size
from uda_jax.data.tables import Table, as_cell
from uda_jax.errors import InputError, first_few
from uda_jax.files import Location
from uda_jax.progress import progress_bar

_ROWS_AT_ONCE = 64


class Parquet:
    """One file, or the shards of one split. The cell of an embedded image is the number of its row, from 0."""

    def __init__(self, name: str, paths: Sequence[Location]) -> None:
        if len(splits := {re.sub(r"[-_]?\d+(-of-\d+.*)?$", "", str(path.with_suffix(""))) for path in paths}) > 1:
            raise InputError(
                f"{name} holds Parquet files of several kinds: {first_few(sorted(splits))}. Give the files of one "
                "split, separated by commas, or put them in a folder of their own."
            )
        self._name, self._paths = name, list(map(file_on_disk, paths))
        try:
            self._files = list(map(pyarrow.parquet.ParquetFile, self._paths))
            schema = self._files[0].schema_arrow
            self.embedded = [number for number, field in enumerate(schema) if self._is_embedded(field)]
            size = sum(file.metadata.num_rows for file in self._files)
            rows = list(map(str, range(size)))
            columns = [rows if it in self.embedded else self._cells(schema, it) for it in range(len(schema))]
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, IndexError) as error:
            raise self._unreadable(error) from error
        self.table = Table(name, schema.names, columns, range(1, size + 1))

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

    def _is_embedded(self, field: Any) -> bool:
        if not pyarrow.types.is_struct(field.type) or field.type.get_field_index("bytes") < 0:
            return pyarrow.types.is_binary(field.type) or pyarrow.types.is_large_binary(field.type)
        first = next(self._files[0].iter_batches(_ROWS_AT_ONCE, columns=[field.name]), None)
        return first is not None and any(cell and cell["bytes"] for cell in first[0].to_pylist())

    def _cells(self, schema: Any, column: int) -> list[str]:
        name = schema.names[column]
        values = [value for file in self._files for value in file.read([name])[0].to_pylist()]
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        if isinstance(feature := features.get(name), dict) and "names" in feature:
            return [feature["names"][it] if it is not None and it >= 0 else "" for it in values]
        return [as_cell(it.get("path", it) if isinstance(it, dict) else it) for it in values]

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(f"Cannot read {self._name} as Parquet ({str(error)[:200]}). Download or write it again.")
