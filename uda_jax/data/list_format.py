"""Reading `path label` lists and CSV files, as people, Windows and spreadsheets save them."""

import csv
import io
import logging
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from bs4 import UnicodeDammit

from uda_jax.data.decode import EXTENSIONS
from uda_jax.data.stores import Store
from uda_jax.errors import InputError, first_few
from uda_jax.spreadsheets import from_cell

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # Lines.
_PATH_NAMES = ("path", "filepath", "imagepath", "filename", "file", "image")  # The first that is there is taken.
_LABEL_NAMES = ("label", "labels", "class", "classname", "category")
# A path ends at its extension, so that both it and the label may hold spaces.
_ENDINGS = "|".join(map(re.escape, sorted(EXTENSIONS)))
_LINE = re.compile(rf"""(.*(?:{_ENDINGS})["']?)(?:([\s{_SEPARATORS}]+)(.*))?""", re.IGNORECASE)
_FORM = "A list has an image's path and its label on each line, and a CSV file has the columns path and label."

_log = logging.getLogger(__name__)


class Line(NamedTuple):
    number: int
    path: str  # With forward slashes.
    label: str | None


class _Header(NamedTuple):
    number: int  # Of its line, from 1.
    separator: str
    names: list[str]
    path: int
    label: int | None


def read_list(store: Store, name: str) -> list[Line]:
    path = os.path.join(store.location, name)
    try:
        content = store.read(name)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. {_FORM}") from error
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text:
        raise InputError(f"{path} is not plain text. {_FORM} From a spreadsheet, save it as CSV UTF-8.")
    rows = list(io.StringIO(text, newline=None))
    header = _header(path, rows)
    lines = list(_below_header(path, rows, header) if header else _without_header(path, rows))
    if not lines:
        raise InputError(f"{path} names no image. {_FORM}")
    return lines


def _header(path: str, rows: list[str]) -> _Header | None:
    """Any lines above it are a title. One with a label column beats a title that happens to look like a header."""
    found = []
    for number, row in enumerate(rows[:_HEADER_WITHIN], 1):
        for separator in _SEPARATORS:
            names = [_column_name(cell) for cell in next(csv.reader([row[:10_000]], delimiter=separator), [])]
            path_name = next((name for name in _PATH_NAMES if name in names), None)
            label_name = next((name for name in _LABEL_NAMES if name in names), None)
            # With only a first column of paths, the file reads as well without a header.
            if path_name and any(names[1:]) and not _LINE.fullmatch(row.strip()):
                label = names.index(label_name) if label_name else None
                found.append(_Header(number, separator, names, names.index(path_name), label))
    header = min(found, key=lambda header: header.label is None, default=None)
    if header:
        for name in (header.names[column] for column in (header.path, header.label) if column is not None):
            if header.names.count(name) > 1:
                raise InputError(f"{path}, line {header.number}: there are two columns named {name}. Keep one.")
        if header.label is None:
            _log.warning("%s has no column named label, so its images have no labels.", path)
    return header


def _below_header(path: str, rows: list[str], header: _Header) -> Iterator[Line]:
    reader = csv.reader(rows[header.number :], delimiter=header.separator, skipinitialspace=True, strict=True)
    number = header.number + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells] + [""] * len(header.names)
            image, label = cells[header.path], "" if header.label is None else cells[header.label]
            if any(cells) and not _is_comment(cells[0]) and _column_name(image) != header.names[header.path]:
                if any(cells[len(header.names) :]):
                    raise csv.Error("it has more cells than the header")
                if image or label:
                    yield _line(number, image, label)
            number = header.number + 1 + reader.line_num
    except csv.Error as error:
        remedy = f"Put a cell that holds {header.separator!r} in double quotes, and close every quote."
        raise InputError(f"{path}, line {number}: {error}. {remedy}") from error


def _without_header(path: str, rows: list[str]) -> Iterator[Line]:
    started, ignored = False, []
    for number, row in enumerate(rows, 1):
        row = row.strip().rstrip(f"{_SEPARATORS} ")
        if not row or _is_comment(row):
            continue
        if not (match := _LINE.fullmatch(row)):
            if started or re.search(r"\.[A-Za-z]\w{1,3}\b", row):  # Or else it is a title.
                ignored.append(str(number))
            continue
        started, (image, between, label) = True, match.groups("")
        separators = set(between) & set(_SEPARATORS)
        if re.fullmatch(r"\d+(\s+\d+)+", label) or separators & set(re.sub(r'"[^"]*"', "", label)):
            raise InputError(
                f"{path}, line {number}: there is more than a path and a label. "
                "Remove the rest, or make it a CSV file whose first line names the columns path and label."
            )
        yield _line(number, _unquoted(image), _unquoted(label))
    if ignored and started:
        _log.warning("%s: ignoring the lines that name no image: %s.", path, first_few(ignored))


def _line(number: int, path: str, label: str) -> Line:
    # A column of whole numbers with gaps comes out of pandas as 1.0, 2.0 and so on.
    label = re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", " ".join(from_cell(label).split()))
    return Line(number, from_cell(path).replace("\\", "/"), label or None)


def _column_name(cell: str) -> str:
    return re.sub(r"""[\s_#"'-]""", "", cell).lower()


def _is_comment(text: str) -> bool:
    return text == "#" or text.startswith("# ")


def _unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].replace(2 * text[0], text[0]).strip() if quoted else text
