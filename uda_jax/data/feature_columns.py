"""Which columns of a table or a data frame are features. Columns with names are matched by them, not by position."""

import collections
import dataclasses
import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from uda_jax.data.array_files import FEATURES, LABELS
from uda_jax.data.classes import matcher
from uda_jax.data.columns import ID_NAMES, PATH_NAMES, Reading, chosen_labels, label_columns
from uda_jax.data.decode import is_image_name
from uda_jax.data.tables import Table, column_name, is_numeric
from uda_jax.errors import InputError, first_few

MANY = 32  # So many numbers in a row are features, whatever else the table says.
VECTORS = (*FEATURES, "emb", "embed", "vec", "vector")  # Names for a column that holds a whole row of features.

_NUMBERED = re.compile(rf"({'|'.join(VECTORS)}|dim|pc|[defvz]|)\d+")  # Such as embedding_0 and f12.
_INDEX = re.compile(r"unnamed:[\d.]+|index|level0|indexlevel\d")  # The names under which pandas writes its index.
_FEWEST_TO_JUDGE = 8

_log = logging.getLogger(__name__)


def holds_features(table: Table, reading: Reading) -> bool:
    """Whether a table is one of features, and not one that describes images. Its first rows are enough.

    A few whole numbers could be a patient and a place, so they count only if `data.dataset` says so.
    """
    names, others = _roles(table, _with_label_column(table, reading))
    numeric = [column for column in others if all(map(is_numeric, table.columns[column][:20]))]
    fractional, has_text = (
        [column for column in numeric if not _are_whole(table.columns[column])],
        len(numeric) < len(others),
    )
    if reading.settings.path_column:
        return len(fractional) >= MANY and not has_text
    if len(fractional) >= MANY or 2 * len(_numbered(table, fractional)) > len(numeric):
        return True
    is_plain = len(numeric) >= MANY or 2 * len(fractional) > len(numeric) or not reading.settings.has_images
    return is_plain and names is None and not has_text and len(numeric) > 1 and len(table.columns) > 2


def features_in_table(table: Table, reading: Reading) -> tuple[np.ndarray, Sequence[str]]:
    """Returns the features and their names. If `reading` has names already, it returns those columns."""
    _, others = _roles(table, _with_label_column(table, reading))
    if _numbered(table, others):  # The header then tells that a column of text is no feature with a mistake in it.
        others = [column for column in others if any(map(is_numeric, table.columns[column]))]
    counters = [column for column in others if _counts_rows(table.columns[column])]
    chosen = [column for column in others if column not in counters]
    names = [table.names[column] for column in chosen] if any(table.names) else []
    if are_comparable(names, reading.columns) and names != list(reading.columns):
        chosen, names = positions_of(reading.columns, table.names, table.name), list(reading.columns)
        if unused := [table.names[column] for column in others if column not in {*chosen, *counters}]:
            _log.warning("%s: leaving out the columns that the other data lacks: %s.", table.name, first_few(unused))
    elif counters and not reading.columns:
        shown = first_few([table.names[column] or str(column + 1) for column in counters])
        _log.warning("%s: leaving out the column %s, which seems to number the rows.", table.name, shown)
    return np.transpose([_numbers(table, column) for column in chosen]), names


def labels_and_names(table: Table, reading: Reading) -> tuple[ArrayLike | None, ArrayLike | None]:
    """The label and the name of each row. Either is None if the table has no such column."""
    reading = _with_label_column(table, reading)
    labels: Any = chosen_labels(table, reading)
    if labels and all(map(is_numeric, labels)) and any("e" in label for label in labels):  # As np.savetxt writes them.
        labels = np.array(labels, float)
    names, _ = _roles(table, reading)
    return labels, None if names is None else table.columns[names]


def features_in_frame(frame: Any, wanted: Sequence[str] = ()) -> Any:
    """Stacks a column of embeddings, or puts a data frame's columns in the order of `wanted`. Other inputs stay."""
    if not hasattr(frame, "columns"):
        is_column = len(getattr(frame, "shape", ())) == 1 and np.ndim(next(iter(frame), 0)) == 1
        return _stacked(frame) if is_column else frame
    labels, names = _labels_of(frame), column_names(frame)
    once = [label for label, count in collections.Counter(labels).items() if count == 1]
    if vectors := [label for label in once if np.ndim(next(iter(np.asarray(frame[label][:1])), 0)) == 1]:
        if len(vectors) > 1:
            raise InputError(f"The columns {first_few(list(map(str, vectors)))} all hold vectors. Give one of them.")
        if len(labels) > 1:
            _log.warning("The features are the vectors in the column %s. The other columns are left out.", vectors[0])
        return _stacked(np.asarray(frame[vectors[0]]))
    if names == list(wanted) or not are_comparable(names, wanted):
        return frame
    chosen = [labels[position] for position in positions_of(wanted, names, "The data frame")]
    return frame.select(chosen) if hasattr(type(frame), "select") else frame[chosen]


def column_names(frame: object) -> list[str]:
    """The names of a data frame's columns. Any other input has none."""
    return list(map(str, _labels_of(frame)))


def are_comparable(first: Sequence[str], second: Sequence[str]) -> bool:
    """pandas names the columns of a bare array 0, 1 and so on. Beside real names, those are only positions."""
    is_numbered = [list(names) == [str(number) for number in range(len(names))] for names in (first, second)]
    return bool(first and second) and (not any(is_numbered) or set(first) == set(second))


def positions_of(wanted: Sequence[str], names: Sequence[str], owner: str) -> list[int]:
    """Where each of `wanted` is among the `names` of the columns of `owner`."""
    found, place = list(map(matcher(names), wanted)), {name: position for position, name in enumerate(names)}
    if missing := [name for name, own in zip(wanted, found, strict=True) if own is None]:
        raise InputError(
            f"{owner} lacks the columns {first_few(missing)}. It has {first_few(names)}. Features are matched by "
            "their names, so give them the names that they have in the source."
        )
    if twice := [own for own, count in collections.Counter([*names, *found]).items() if count > 2 and own in found]:
        raise InputError(f"{owner}: two features are named {twice[0]}. Give each a name of its own.")
    return [place[str(own)] for own in found]


def _with_label_column(table: Table, reading: Reading) -> Reading:
    """Beside features, the labels may also have a name such as `y`."""
    found = table.find(name for name in LABELS if name not in map(column_name, reading.columns))
    if label_columns(table, reading) or found is None:
        return reading
    return reading._replace(settings=dataclasses.replace(reading.settings, label_column=table.names[found]))


def _roles(table: Table, reading: Reading) -> tuple[int | None, list[int]]:
    """The column that names the rows, and the columns that have no role such as that or the labels'."""
    used = {*label_columns(table, reading), *(condition[0] for condition in table.conditions(*reading.rows))}
    chosen = reading.settings.path_column
    of_images = next((column for column, cells in enumerate(table.columns) if cells and is_image_name(cells[0])), None)
    candidates = [table.column(chosen)] if chosen else [table.find(PATH_NAMES), of_images, table.find(ID_NAMES)]
    named = [column for column in candidates if column is not None]
    used |= {column for column, name in enumerate(table.names) if _INDEX.fullmatch(column_name(name))}
    used |= {0} if any(table.names) and not table.names[0] else set()
    others = [
        column
        for column, cells in enumerate(table.columns)
        if column not in used and column not in named and any(cells)
    ]
    return next(iter(named), None), others


def _numbered(table: Table, columns: Sequence[int]) -> list[int]:
    """Those of `columns` whose names differ only in a number, as the dimensions of an embedding do."""
    by_stem = collections.defaultdict(list)
    for column in columns:
        if found := _NUMBERED.fullmatch(column_name(table.names[column])):
            by_stem[found[1]].append(column)
    return max((columns for columns in by_stem.values() if len(columns) > 2), key=len, default=[])


def _are_whole(cells: Sequence[str]) -> bool:
    return all(float(cell.replace(",", ".")).is_integer() for cell in cells if is_numeric(cell))


def _counts_rows(cells: Sequence[str]) -> bool:
    """Row numbers are distinct whole numbers. Unlike measurements, they rise, or lie too close to differ by chance."""
    if len(cells) < _FEWEST_TO_JUDGE or not (_are_whole(cells) and len(set(cells)) == len(cells)):
        return False
    values = np.array([float(cell.replace(",", ".")) for cell in cells if is_numeric(cell)])
    if len(values) < len(cells):
        return False
    return bool((np.diff(values) > 0).all() or len(values) ** 2 > 10 * np.ptp(values))


def _numbers(table: Table, column: int) -> np.ndarray:
    cells = table.columns[column]
    try:
        return np.array([cell.replace(",", ".") for cell in cells], float)
    except ValueError:
        row = next(row for row, cell in enumerate(cells) if not is_numeric(cell))
        problem = f"line {table.numbers[row]} has {cells[row]!r} in column {column + 1}, which is no number"
        remedy = "Correct it, remove the column, or name it in data.label_column or data.path_column."
        raise table.error(problem, remedy) from None


def _labels_of(frame: Any) -> list[object]:
    """In pandas and Polars, `columns` holds the labels. In Arrow, it holds the values."""
    return list(frame.column_names if hasattr(type(frame), "column_names") else getattr(frame, "columns", ()))


def _stacked(column: Iterable[ArrayLike]) -> np.ndarray:
    try:
        return np.stack([np.asarray(row) for row in column])
    except ValueError:
        raise InputError("The embeddings differ in their length, or one is missing. Give each row one.") from None
