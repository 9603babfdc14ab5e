"""Writing CSV files in which users' file and class names stay text."""

import csv
import re
from collections.abc import Iterable, Sequence

from uda_jax._files import Location, atomically

_FORMULA = r"\s*[=+\-@]"


def write_csv(path: Location, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomically(path) as scratch, scratch.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows([_as_text(str(cell)) for cell in row] for row in rows)


def from_cell(cell: str) -> str:
    """The name behind a cell that `write_csv` wrote."""
    return cell[1:] if re.match(f"'{_FORMULA}", cell) else cell


def _as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a name as a formula. A number such as -1 is harmless as it is."""
    return f"'{cell}" if re.match(_FORMULA, cell) and not re.fullmatch(r"[+-]?\d+(\.\d+)?", cell) else cell
