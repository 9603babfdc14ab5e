"""The texts that stand for the classes, for a backbone that can compare images with texts."""

import collections
import csv
import io
import re
from collections.abc import Sequence

from uda_jax.data.classes import matcher
from uda_jax.data.lists import SEPARATORS, as_text, column_name
from uda_jax.errors import InputError, unknown
from uda_jax.files import located
from uda_jax.spreadsheets import from_cell

_KEY = "data.class_descriptions"
_TEMPLATE = "this is a photo of a {}"
_FORM = "It must be a CSV file with a line that names the columns label and text."
_MOST_TEXTS = 10_000


def class_texts(table: str, classes: Sequence[str]) -> list[list[str]]:
    """Returns the texts of each class: those that the CSV file `table` gives it, or else a sentence with its name."""
    given = _read(table, classes) if table else {}
    return [given.get(name) or [_TEMPLATE.format(_in_words(name))] for name in classes]


def _in_words(name: str) -> str:
    """Turns `back_pack`, `BackPack` and `03-back-pack` into `back pack`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", re.sub(r"^\d+[._-]\s*(?=\D)", "", name))
    return " ".join(re.split(r"[\s_-]+", name)).lower()


def _read(table: str, classes: Sequence[str]) -> dict[str, list[str]]:
    try:
        text = as_text(located(_KEY, table).read_bytes())
    except OSError as error:
        raise InputError(f"{_KEY}: cannot read {table} ({error.strerror or error}). {_FORM}") from error
    lines = list(io.StringIO(text, newline=None))
    above, separator, names = _header(table, lines)
    reader = csv.reader(lines[above:], delimiter=separator, skipinitialspace=True, strict=True)
    match, texts = matcher(classes), collections.defaultdict(list)
    try:
        for row in reader:
            cells = [" ".join(from_cell(cell).split()) for cell in row] + [""] * len(names)
            label, description = cells[names.index("label")], cells[names.index("text")]
            if any(cells[len(names) :]):
                raise csv.Error(f"it has more cells than the header. Put a text with {separator!r} in double quotes")
            if reader.line_num > _MOST_TEXTS:
                raise csv.Error(f"the limit is {_MOST_TEXTS} lines. Give fewer texts")
            if not description:
                continue
            if not (name := match(label)):
                raise unknown(f"class in {table}, line {above + reader.line_num}:", label, classes)
            texts[name].append(description)
    except csv.Error as error:
        raise InputError(f"{_KEY}: {table}, line {above + reader.line_num}: {error}.") from error
    if not texts:
        raise InputError(f"{_KEY}: {table} describes no class. Add a line for each class whose name says too little.")
    return texts


def _header(table: str, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Returns the number of the header's line, the separator and the names of the columns."""
    for number, line in enumerate(lines[:_MOST_TEXTS], start=1):
        for separator in SEPARATORS:
            names = [column_name(cell) for cell in line.split(separator)]
            if names.count("label") == names.count("text") == 1:
                return number, separator, names
    raise InputError(f"{_KEY}: {table} has no header. {_FORM}")
