"""Lists the images that a table names, and turns its numeric labels into class names."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from uda_jax.data.classes import NO_LABEL, folded, folders_behind_numbers, matcher, with_names, without_placeholder
from uda_jax.data.columns import LABEL_NAMES, Reading, label_columns, labels_in, path_column
from uda_jax.data.decode import is_image_name
from uda_jax.data.listed_files import Spellings, find_files
from uda_jax.data.listing import Listing
from uda_jax.data.stores import ListedFiles, Store, folder_at
from uda_jax.data.tables import Table, read_table
from uda_jax.errors import InputError, first_few
from uda_jax.progress import elapsed_shown
from uda_jax.storage.files import Location
from uda_jax.storage.spreadsheets import from_cell

PARQUET = ".parquet"

_METADATA = ("metadata.csv", "metadata.jsonl", "_classes.csv")

_log = logging.getLogger(__name__)


class Line(NamedTuple):
    number: int
    path: str  # Always written with forward slashes.
    label: str | None


def read_list(store: Store, name: str, reading: Reading | None = None) -> list[Line]:
    reading = reading or Reading("data.root")
    return lines_of(text_table(store, name, reading), reading)


def lines_of(table: Table, reading: Reading) -> list[Line]:
    return _lines(table, reading, path_column(table, reading))


def text_table(store: Store, name: str, reading: Reading) -> Table:
    path_first = reading.settings.path_column.strip() in ("", "1") or not reading.settings.path_column.isdecimal()
    table = read_table(store, name, reading.known_names, LABEL_NAMES, path_first=path_first)
    if not table.numbers:
        raise InputError(f"{table.name} names no image. Give a line for each image, with its path and its label.")
    if table.ignored:
        _log.warning("%s: ignoring the lines that name no image: %s.", table.name, _few(table.ignored))
    return table


def list_table(path: Location, reading: Reading, shards: Sequence[Location] = ()) -> Listing:
    """Lists the images that the file at `path` names or holds. For a folder, `shards` are its Parquet files."""
    if not (shards or path.name.lower().endswith(PARQUET)):
        return listing_of_lines(path, read_list(folder_at(path.parent), path.name, reading), reading)
    from uda_jax.data.parquet import Parquet  # pyarrow is slow to import.

    parquet = Parquet(str(path), shards or [path])
    column = path_column(parquet.table, reading, parquet.embedded)
    if not (lines := _lines(parquet.table, reading, column)):
        raise InputError(f"{path} has no rows. Give another file.")
    if column not in parquet.embedded:
        return listing_of_lines(shards[0] if shards else path, lines, reading)
    return _listing(str(path), parquet.images(column), lines, [line.path for line in lines], reading)


def listing_of_lines(path: Location, lines: Sequence[Line], reading: Reading) -> Listing:
    """Finds the images of some lines of the table at `path`."""
    store = ListedFiles(path.parent)
    with elapsed_shown(f"Finding the images of {path.name}"):
        lines = [line for line in lines if not line.path.rpartition("/")[2].startswith(".")]
        files = find_files(store, path, [line.path for line in lines], reading) if lines else []
        return _listing(str(path), store, lines, files, reading)


def from_metadata(images: Listing, names: Collection[str], reading: Reading) -> Listing | None:
    """What a table such as `metadata.csv` says of the `images` of its own folder or archive, whose files are `names`.

    It is None if there is no such table, or if the table adds nothing to the folders' names.
    """
    tables = sorted(name for name in names if name.rpartition("/")[2].lower() in _METADATA)
    spellings, is_chosen = Spellings(images.files), bool(reading.rows[1])
    by_folder = {name.rpartition("/")[0]: name for name in tables[::-1]}
    has_folders = len({file.rpartition("/")[0] for file in images.files}) > 1
    lines, files = [], []
    for folder, name in by_folder.items():
        try:
            table = text_table(images.store, name, reading)
            # Beside class folders, a table of captions or sizes must not be taken for one of labels.
            if has_folders and len(table.columns) < 3 and not (is_chosen or label_columns(table, reading)):
                return None
            own = lines_of(table, reading)
        except InputError as error:
            if is_chosen or (reading.is_source and (reading.settings.label_column or not has_folders)):
                raise
            _log.warning("Ignoring %s. %s", name, error)
            return None
        lines += own
        files += [spellings.find(os.path.normpath(os.path.join(folder, line.path))) for line in own]
    if not any(files) or not (is_chosen or any(line.label for line in lines)):
        return None
    listing = _listing(os.path.join(images.name, tables[0]), images.store, lines, files, reading)
    pairs = zip(listing.files, listing.labels, strict=True)
    agreeing = sum(folded(label or "") in map(folded, file.split("/")[:-1]) for file, label in pairs)
    if not is_chosen and (
        agreeing == len(listing.files) or len(folders_behind_numbers(listing.files, listing.labels)) > 1
    ):
        return None
    if not is_chosen and (others := sorted(set(images.files) - set(listing.files))):
        if not reading.is_source:  # They are still part of the target.
            return Listing(
                images.name, images.store, [*listing.files, *others], [*listing.labels, *[None] * len(others)]
            )
        _log.warning(
            "Leaving out the %d images that %s does not name: %s", len(others), listing.name, first_few(others)
        )
    return listing


def label_target(listing: Listing, reading: Reading, source_names: Mapping[str, str]) -> Listing:
    """Turns a target's numeric labels into class names.

    Different lists number the same classes in different orders. So the target's own class folders are used if it has
    any, and the source's numbering is used only otherwise.
    """
    if NO_LABEL not in reading.classes:
        listing = listing.labelled([None if label == NO_LABEL else label for label in listing.labels])
    own = folders_behind_numbers(listing.files, listing.labels)
    if any(map(matcher(reading.classes), own.values())):
        return listing.labelled(with_names(listing.labels, own))
    if reading.key != "data.target_labelled":
        listing = listing.labelled(without_placeholder(listing.name, listing.labels, reading.settings.class_aliases))
    return listing.labelled(with_names(listing.labels, source_names))


def _lines(table: Table, reading: Reading, column: int) -> list[Line]:
    table = table.where(*reading.rows)
    rows = zip(table.numbers, table.columns[column], labels_in(table, reading, column), strict=True)
    return [
        Line(number, (from_cell(path) if path[:1] == "'" else path).replace("\\", "/"), label or None)
        for number, path, label in rows
        if path or label
    ]


def _listing(name: str, store: Store, lines: Sequence[Line], files: Sequence[str | None], reading: Reading) -> Listing:
    kept, missing, others = [], [], []
    for line, file in zip(lines, files, strict=True):
        if file is None:
            missing.append(f"{name}, line {line.number}: there is no file {line.path!r}")
        elif is_image_name(file) or not os.path.splitext(file)[1]:
            kept.append((line, file))
        else:
            others.append(line.number)
    if others:
        _log.warning("%s: ignoring the lines that name no image: %s.", name, _few(others))
    if not kept:
        raise InputError(
            f"{first_few(missing, '; ', limit=3) or name}. None of the list's images was found. Set "
            f"{reading.root_key} to the folder that holds them, or data.path_column if another column names them. "
            "If its numbers are features, set data.dataset=features."
        )
    if reading.is_source and (bare := [line.number for line, _ in kept if line.label is None]):
        raise InputError(
            f"{name}, line {_few(bare)}: there is no label, which every source image needs. "
            "Add one, remove the line, or leave it out with data.source_rows."
        )
    return Listing(name, store, [file for _, file in kept], [line.label for line, _ in kept], missing=missing)


def _few(numbers: Sequence[int]) -> str:
    return first_few(list(map(str, numbers)))
