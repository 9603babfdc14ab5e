"""Reads the cells of a list, a CSV file, JSON lines or COCO's JSON. What the columns mean is left to the callers."""

import collections
import csv
import dataclasses
import functools
import io
import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Sequence

import ftfy

from uda_jax.data.classes import folded
from uda_jax.data.decode import EXTENSIONS
from uda_jax.data.stores import Store
from uda_jax.errors import InputError, first_few
from uda_jax.progress import elapsed_shown
from uda_jax.storage.spreadsheets import from_cell

SEPARATORS = ",;\t|"
JSON_LINES = (".jsonl", ".ndjson")

_SAMPLE = 200  # The header and the separator are looked for in this many lines at the top.
# The file extension marks the end of a path, so both the path and the label may contain spaces.
_ENDINGS = "|".join(map(re.escape, sorted(EXTENSIONS)))
_LINE = re.compile(rf"""(.*(?:{_ENDINGS})["']?)(?:([\s{SEPARATORS}]+)(.*))?""", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\{\s*"[^"\n]*"\s*:|\[\s*[\[{"])')
_CONDITION = re.compile(r"\s*(.+?)\s*(!=|==?)\s*(.*?)\s*(?:,(?=[^,]*=)|,?\s*$)")


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    names: Sequence[str]  # The columns' names. They are empty if there is no header.
    columns: Sequence[Sequence[str]]
    numbers: Sequence[int]  # The line of each row, from 1.
    ignored: Sequence[int] = ()  # The lines of a list that name no image.

    def find(self, names: Iterable[str]) -> int | None:
        """The position of the column with the first of `names` that there is."""
        own = list(map(column_name, self.names))
        if (name := next((name for name in names if name in own), None)) and own.count(name) > 1:
            raise InputError(f"{self.name}: there are two columns named {name}. Keep one.")
        return own.index(name) if name else None

    def column(self, chosen: str) -> int | None:
        """The position of the column that the user chose by its name, or by its position from 1."""
        if (found := self.find([column_name(chosen)])) is None and chosen.strip().isdecimal():
            return int(chosen) - 1 if 0 < int(chosen) <= len(self.columns) else None
        return found

    def error(self, problem: str, remedy: str) -> InputError:
        """An error that shows the columns."""
        shown = [
            f"{number}{f' {name}' if name else ''} (such as {next(filter(None, cells), '')[:40]!r})"
            for number, (name, cells) in enumerate(zip(self.names, self.columns, strict=True), 1)
        ]
        return InputError(f"{self.name}: {problem}. Its columns are {first_few(shown, limit=20)}. {remedy}")

    def conditions(self, key: str, text: str) -> list[tuple[int, bool, str]]:
        """For each condition in `text`: its column, whether it asks for equality, and its value."""
        found = list(_CONDITION.finditer(text))
        if "".join(match[0] for match in found) != text:
            raise InputError(f"{key} is {text!r}. Write column=value, and separate several conditions with commas.")
        for match in found:
            if self.column(match[1]) is None:
                raise self.error(f"there is no column {match[1]!r}", f"Correct {key}.")
        return [
            (self.column(match[1]) or 0, match[2] != "!=", folded(as_label(match[3].strip("\"'")))) for match in found
        ]

    def where(self, key: str, text: str) -> "Table":
        """The rows that meet the conditions. Several values for one column are alternatives."""
        rows: Sequence[int] = range(len(self.numbers))
        conditions = self.conditions(key, text.strip())
        for column in dict.fromkeys(column for column, _, _ in conditions):
            cells = self.columns[column]
            value_of = {cell: folded(as_label(cell)) for cell in set(cells)}
            wanted, unwanted = (
                {value for place, equals, value in conditions if (place, equals) == (column, is_wanted)}
                for is_wanted in (True, False)
            )
            if absent := wanted - set(value_of.values()):
                values = first_few(sorted(value_of), limit=20)
                raise InputError(f"{key}: no row of {self.name} has {min(absent)!r}. That column holds {values}.")
            kept = {cell for cell, value in value_of.items() if value in (wanted or [value]) and value not in unwanted}
            rows = [row for row in rows if cells[row] in kept]
        if not conditions:
            return self
        if not rows:
            raise InputError(f"{key}: no row of {self.name} meets all of {text}. Correct the conditions.")
        *columns, numbers = ([cells[row] for row in rows] for cells in (*self.columns, self.numbers))
        return dataclasses.replace(self, columns=columns, numbers=numbers)  # type: ignore[arg-type]


def read_table(
    store: Store, name: str, known: Collection[str], likely: Collection[str] = (), *, path_first: bool = False
) -> Table:
    """Reads a file of text. The last three arguments are as for `parse_text`."""
    path = os.path.join(store.location, name)
    try:
        text = as_text(store.read(name))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Correct the path.") from error
    if "\0" in text:
        raise InputError(f"{path} is not plain text. From a spreadsheet, save it as CSV UTF-8.")
    with elapsed_shown(f"Reading {name}"):
        if name.lower().endswith(JSON_LINES):
            return _json_lines(path, text)
        if name.lower().endswith(".json") or _JSON_START.match(text):
            return _coco(path, text)
        return parse_text(path, text, known, likely, path_first=path_first)


def as_text(content: bytes) -> str:
    """Decodes a file in any of the encodings that Windows and spreadsheets write."""
    return ftfy.guess_bytes(content)[0].removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")


def parse_text(
    path: str, text: str, known: Collection[str], likely: Collection[str] = (), *, path_first: bool = False
) -> Table:
    """Reads a CSV file or a list. Lines above the table are a title.

    Args:
        path: The file's name, for messages.
        text: Its content.
        known: Names of columns, as `column_name` gives them, by which the header is recognised.
        likely: Further names, which only decide between several such lines.
        path_first: Whether a file without such a header may be a list, whose lines begin with an image's path.
    """
    lines = list(io.StringIO(text, newline=None))
    headers = [
        (-len(set(names) & {*known, *likely}), number, separator)
        for number, line in enumerate(lines[:_SAMPLE])
        for separator in SEPARATORS
        if any((names := list(map(column_name, line.split(separator))))[1:])
        and not set(names).isdisjoint(known)
        and not _LINE.fullmatch(line.strip())
    ]
    # A title can look like a header by chance, so the line with the most known names is taken.
    if headers:
        return _delimited(path, lines, *min(headers)[1:], has_header=True)
    sample = {
        number: line
        for number, line in enumerate(lines[:_SAMPLE])
        if line.strip(f"{SEPARATORS} \n") and not _is_comment(line)
    }
    if not sample or (path_first and any(_LINE.fullmatch(line.strip()) for line in sample.values())):
        return _list(path, lines)

    def usual_width(separator: str) -> int:
        return collections.Counter(len(line.split(separator)) for line in sample.values()).most_common(1)[0][0]

    # A comma comes last, because with another separator it is a decimal mark.
    if (separator := next((candidate for candidate in SEPARATORS[::-1] if usual_width(candidate) > 1), None)) is None:
        lines, separator = [line if _is_comment(line) else "\t".join(line.split()) for line in lines], "\t"
    rows = {n: [cell.strip('" \n') for cell in lines[n].rstrip(f"{separator} \n").split(separator)] for n in sample}
    width = collections.Counter(map(len, rows.values())).most_common(1)[0][0]
    first = next(number for number, cells in rows.items() if len(cells) >= width)
    below = [cells for number, cells in rows.items() if number > first and cells != rows[first]]
    # pandas numbers the columns that have no names. Any other header holds no number, and no value of its columns.
    top = [cell for cell in rows[first] if cell]
    counting, has_fractions = (
        [str(number) for number in range(len(top))],
        any("." in cell or "," in cell for row in below for cell in row),
    )
    numbered = top == counting or (has_fractions and sorted(top) == sorted(counting))
    is_data = any(
        is_numeric(cell) or _LINE.fullmatch(cell) or any(row[place : place + 1] == [cell] for row in below)
        for place, cell in enumerate(rows[first])
    )
    return _delimited(path, lines, first, separator, has_header=(numbered and width > 2) or not is_data)


def as_cell(value: object) -> str:
    return "" if value is None or value != value else str(value)


def column_name(cell: str) -> str:
    return re.sub(r"""[\s_#"'-]""", "", cell).lower()


@functools.lru_cache(2**16)
def as_label(cell: str) -> str:
    """pandas writes a column of whole numbers that has empty cells as 1.0, 2.0 and so on."""
    return re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", " ".join(from_cell(cell).split()))


def is_numeric(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _json_lines(path: str, text: str) -> Table:
    records = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                records[number] = {**json.loads(line)}
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: this is no JSON object. Put one object on each line.") from error
    names = list(dict.fromkeys(key for record in records.values() for key in record))
    return Table(
        path, names, [[as_cell(record.get(key)) for record in records.values()] for key in names], list(records)
    )


def _coco(path: str, text: str) -> Table:
    """A row for each image, with its category as the label. Its other fields are columns too, for choosing rows."""
    try:
        content = json.loads(text)
        images = [{**image} for image in content["images"]]
        names = {str(category["id"]): as_cell(category["name"]) for category in content.get("categories", ())}
        labels = collections.defaultdict(set)
        for annotation in content.get("annotations", ()):
            labels[str(annotation["image_id"])].add(names[str(annotation["category_id"])])
        files, found = (
            [as_cell(image["file_name"]) for image in images],
            [sorted(labels[str(image["id"])]) for image in images],
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:100]
        raise InputError(
            f"{path} is JSON, but not COCO's, with images, annotations and categories ({cause}). Save it as CSV, or "
            "as JSON lines in a file that ends in .jsonl."
        ) from error
    if several := next((row for row in zip(files, found, strict=True) if len(row[1]) > 1), None):
        raise InputError(f"{path}: {several[0]} has the categories {first_few(several[1])}. Give each image only one.")
    others = [
        key
        for key in dict.fromkeys(key for image in images for key in image)
        if key not in ("file_name", "path", "label")
    ]
    columns = [
        files,
        ["".join(categories) for categories in found],
        *([as_cell(image.get(key)) for image in images] for key in others),
    ]
    return Table(path, ["file_name", "label", *others], columns, range(1, len(images) + 1))


def _delimited(path: str, lines: list[str], start: int, separator: str, *, has_header: bool) -> Table:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    numbers, number = [], start + 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]) and not (rows and _is_comment(cells[0])):
                if has_header and rows and any(cells[len(rows[0]) :]):
                    raise csv.Error("it has more cells than the header")
                if not (has_header and rows and cells == rows[0]):  # Files that were joined repeat the header.
                    rows.append(cells)
                    numbers.append(number)
            number = start + 1 + reader.line_num
    except csv.Error as error:
        remedy = f"Put a cell that holds {separator!r} in double quotes, and close every quote."
        raise InputError(f"{path}, line {number}: {error}. {remedy}") from error
    columns = list(itertools.zip_longest(*rows, fillvalue=""))
    while columns and not any(columns[-1]):
        columns.pop()
    names = [cells[0] if has_header else "" for cells in columns]
    return Table(path, names, [cells[has_header:] for cells in columns], numbers[has_header:])


def _list(path: str, lines: list[str]) -> Table:
    """Each line is a path, and then whatever else the file says of that image."""
    paths, rests, numbers, ignored = [], [], [], []
    for number, line in enumerate(lines, 1):
        if not (line := line.strip().rstrip(f"{SEPARATORS} ")) or _is_comment(line):
            continue
        if match := _LINE.fullmatch(line):
            paths.append(_unquoted(match[1]))
            rests.append((next((mark for mark in match[2] or "" if mark in SEPARATORS), ""), match[3] or ""))
            numbers.append(number)
        elif paths or re.search(r"\.[A-Za-z]\w{1,3}\b", line):  # Any other line is part of a title.
            ignored.append(number)
    by_words = _are_columns([rest.split() for separator, rest in set(rests) if rest and not separator])

    @functools.cache
    def cells_of(separator: str, rest: str) -> list[str]:
        if _unquoted(rest) != rest and rest[0] not in rest[1:-1].replace(2 * rest[0], ""):
            return [_unquoted(rest)]
        if separator:
            return [cell.strip() for cell in next(csv.reader([rest], delimiter=separator, skipinitialspace=True), [])]
        return rest.split() if by_words else re.split(r" {2,}|\t+", rest)

    columns = [paths, *itertools.zip_longest(*itertools.starmap(cells_of, rests), fillvalue="")]
    header = lines[numbers[0] - 2].strip() if numbers and numbers[0] > 1 else ""
    above = cells_of(rests[0][0], header) if header and rests[0][0] else header.split()
    return Table(path, above if len(above) == len(columns) > 2 else [""] * len(columns), columns, numbers, ignored)


def _are_columns(rests: list[list[str]]) -> bool:
    """Whether single spaces separate columns, as in `cat indoor`, or are part of a label, as in `tabby cat`.

    Columns have the same number of words on every line, and their values combine freely, or are numbers.
    """
    if len(set(map(len, rests))) != 1 or len(rests[0]) < 2 or any('"' in word for words in rests for word in words):
        return False
    whole = {tuple(words) for words in rests}
    first, others = {words[0] for words in whole}, {words[1:] for words in whole}
    numeric = [all(map(is_numeric, cells)) for cells in zip(*whole, strict=True)]
    fewer = sorted([len(first), len(others)])
    return all(numeric) or (fewer[0] > 1 and len(whole) > fewer[0 if any(numeric) else 1])


def _is_comment(text: str) -> bool:
    return text.strip() == "#" or text.startswith("# ")


def _unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].replace(2 * text[0], text[0]).strip() if quoted else text
