"""Writes CSV files in which a spreadsheet cannot mistake a file name or a class name for a formula."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

_FORMULA = r"\s*[=+\-@]"


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    return "".join(f"{line}\r\n" for line in csv_lines(header, rows)).encode(errors="surrogateescape")


def csv_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yields the header and then each row as a line of CSV, without a line ending."""
    for row in itertools.chain([header], rows):
        csv.writer(line := io.StringIO()).writerow([_as_text(str(cell)) for cell in row])
        yield line.getvalue().removesuffix("\r\n")


def from_cell(cell: str) -> str:
    """Returns the original text of a cell, without the apostrophe that `as_csv` may have added."""
    return cell[1:] if re.match(f"'{_FORMULA}", cell) else cell


def _as_text(cell: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula. Numbers such as -1 are unchanged."""
    return f"'{cell}" if re.match(_FORMULA, cell) and not re.fullmatch(r"[+-]?\d+(\.\d+)?", cell) else cell
