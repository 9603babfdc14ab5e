"""Decides which columns of a table hold the images and the labels. If that is not clear, it asks for a key."""

import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

from uda_jax.data.classes import matcher
from uda_jax.data.decode import is_image_name
from uda_jax.data.settings import DataSettings
from uda_jax.data.tables import Table, as_label, column_name
from uda_jax.errors import InputError, first_few
from uda_jax.storage.files import Location, located

PATH_NAMES = ("path", "filepath", "imagepath", "filename", "filenames", "file", "image")  # The best comes first.
ID_NAMES = ("imagename", "imageid", "imgname", "imgid", "img", "id", "name")
LABEL_NAMES = ("label", "labels", "class", "classname", "category")

_BINARY = {"0": False, "": False, "false": False, "1": True, "true": True}

_log = logging.getLogger(__name__)


class Reading(NamedTuple):
    """How to read the tables of one domain."""

    key: str  # The setting or the flag that named the table.
    settings: DataSettings = DataSettings()
    classes: Collection[str] = ()  # The source's, if they are known.
    columns: Sequence[str] = ()  # The names of the features, if they are known.

    @property
    def is_source(self) -> bool:
        return self.key == "data.source"

    @property
    def rows(self) -> tuple[str, str]:
        """The key that chooses the rows, and its value. A test set and labelled images have none."""
        if self.is_source:
            return "data.source_rows", self.settings.source_rows
        is_apart = self.key in ("data.target_test", "data.target_labelled")
        return "data.target_rows", "" if is_apart else self.settings.target_rows

    @property
    def root_key(self) -> str:
        return "data.source_root" if self.is_source else "data.target_root"

    @property
    def root(self) -> Location | None:
        """The folder that the user named for this domain's relative paths."""
        return _folder(self.root_key, self.settings.source_root if self.is_source else self.settings.target_root)

    @property
    def common_root(self) -> Location | None:
        return _folder("data.root", self.settings.root)

    @property
    def known_names(self) -> set[str]:
        """The names by which a header is recognised. The name of a label alone could also be a title."""
        chosen = self.settings.path_column, *self.settings.label_column.split("+")
        return {
            *PATH_NAMES,
            *ID_NAMES[:-1],
            *(column_name(part) for part in chosen if part and not part.strip().isdecimal()),
        }


def path_column(table: Table, reading: Reading, embedded: Sequence[int] = ()) -> int:
    """`embedded` are the columns that hold images themselves. Only a source must have the column that a key names."""
    chosen = reading.settings.path_column
    if chosen and _applies(table, reading, chosen) and (found := table.column(chosen)) is not None:
        return found
    if chosen and reading.is_source:
        raise table.error(f"there is no column {chosen!r}", "Correct data.path_column.")
    of_images = embedded or [n for n, cells in enumerate(table.columns) if any(map(is_image_name, cells[:20]))]
    if (found := table.find(PATH_NAMES)) is not None and (not embedded or found in embedded):
        return found
    if len(of_images) == 1:
        return of_images[0]
    if not of_images and (found := table.find(ID_NAMES) if any(table.names) else 0) is not None:
        return found
    remedy = "Set data.path_column to its name or number. If its numbers are features, set data.dataset=features."
    raise table.error("it is not clear which column names the images", remedy)


def labels_in(table: Table, reading: Reading, paths: int) -> list[str]:
    """The label of each row, or an empty text. `paths` is the column that names the images."""
    if (chosen := chosen_labels(table, reading)) is not None:
        return chosen
    used = {paths, *(column for column, _, _ in table.conditions(*reading.rows))}
    # pandas writes its index as a first column without a name.
    used |= {0} if any(table.names) and column_name(table.names[0]) in ("", "unnamed:0", "index") else set()
    others = [column for column, cells in enumerate(table.columns) if column not in used and any(cells)]
    if len(others) > 1 and any(table.names) and all(_is_binary(table.columns[column]) for column in others):
        return _one_hot(table, others)
    if len(others) == 1:
        labels = _labels(table, others[0])
        if reading.is_source or not any(table.names) or any(map(matcher(reading.classes), set(labels))):
            return labels
    if others and (reading.is_source or not any(table.names)):
        joining = "" if any(table.names) else " If a label has several words, join their numbers, as in 2+3."
        remedy = f"Set data.label_column to its name or number.{joining}"
        raise table.error("it is not clear which column holds the labels", remedy)
    if others:
        _log.warning(
            "%s has no column named label, so its images have no labels. To score them, set data.label_column to one "
            "of %s.",
            *(table.name, first_few([table.names[column] for column in others])),
        )
    return [""] * len(table.numbers)


def chosen_labels(table: Table, reading: Reading) -> list[str] | None:
    """The labels in `data.label_column`, or else in a column with one of the usual names, or None."""
    columns = label_columns(table, reading)
    if len(columns) < 2:
        return _labels(table, columns[0]) if columns else None
    if any(table.names) and all(_is_binary(table.columns[column]) for column in columns):
        return _one_hot(table, columns)
    return [" ".join(cells).strip() for cells in zip(*(_labels(table, column) for column in columns), strict=True)]


def label_columns(table: Table, reading: Reading) -> list[int]:
    if (chosen := reading.settings.label_column) and _applies(table, reading, chosen):
        found = [table.column(part) for part in ([chosen] if table.column(chosen) is not None else chosen.split("+"))]
        if None not in found:
            return [column for column in found if column is not None]
        if reading.is_source:
            raise table.error(f"there is no column {chosen!r}", "Correct data.label_column.")
    return [] if (usual := table.find(LABEL_NAMES)) is None else [usual]


def _applies(table: Table, reading: Reading, chosen: str) -> bool:
    """A position is meant for the user's own tables, and not for `to_label.csv`."""
    return not (reading.key == "data.target_labelled" and chosen[0].isdecimal() and table.find(["reason"]))


def _labels(table: Table, column: int) -> list[str]:
    labels = list(map(as_label, table.columns[column]))
    if several := next((label for label in set(labels) if label[:1] + label[-1:] == "[]" and "," in label), None):
        raise table.error(f"an image has several labels, {several}", "Set data.label_column to a column with one.")
    return labels


def _is_binary(cells: Sequence[str]) -> bool:
    return all(as_label(cell).lower() in _BINARY for cell in set(cells))


def _one_hot(table: Table, columns: Sequence[int]) -> list[str]:
    labels = [""] * len(table.numbers)
    for column in columns:
        name, marks = as_label(table.names[column]), {cell for cell in set(table.columns[column]) if _is_set(cell)}
        for row in (row for row, cell in enumerate(table.columns[column]) if cell in marks):
            if labels[row]:
                problem = f"line {table.numbers[row]} is marked as both {labels[row]} and {name}"
                raise table.error(problem, "Set data.label_column to one column, or to several joined by +.")
            labels[row] = name
    return labels


def _is_set(cell: str) -> bool:
    return _BINARY[as_label(cell).lower()]


def _folder(key: str, name: str) -> Location | None:
    if name and not located(key, name).is_dir():
        raise InputError(f"{key}: there is no folder {located(key, name)}. Correct it, or leave it unset.")
    return located(key, name) if name else None
