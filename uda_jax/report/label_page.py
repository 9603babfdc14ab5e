"""`label.html` is the page on which a person labels the images of `to_label.csv`.

Nothing here reads a label of the target. The paths may name classes, so the page saves them but never shows them.
"""

import base64
import collections
import hashlib
import importlib.resources
import logging
from collections.abc import Callable, Sequence
from typing import TypedDict

import jinja2
import numpy as np
from PIL import Image

import uda_jax
from uda_jax.data.cache import digest
from uda_jax.data.classes import matcher
from uda_jax.data.domain import Domain, Domains
from uda_jax.data.labelled import row_checksum
from uda_jax.data.settings import DataSettings
from uda_jax.data.tables import Table, as_label, as_text, parse_text
from uda_jax.errors import InputError
from uda_jax.feature_space.suggestions import RANDOM
from uda_jax.report.next_command import Flags, NextCommand, next_command
from uda_jax.report.pictures import as_url, pictures_of
from uda_jax.results.to_label import Suggestion
from uda_jax.storage.files import Location
from uda_jax.storage.spreadsheets import csv_lines, from_cell
from uda_jax.tasks.inputs import Inputs

_SIDE = 720
_LIKELY = 9  # So many classes get the keys 1 to 9.
# For up to so many classes: the number of examples of each, and their side in pixels.
_EXAMPLES = ((4, 4, 320), (12, 3, 224), (60, 2, 160), (400, 1, 128), (2000, 1, 72))
_MOST_ORIGINAL_EXAMPLES = 120  # More would take long to decode, so they are made from the stored pixels.
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("uda_jax.report", ""), autoescape=True)

_log = logging.getLogger(__name__)


class _Image(TypedDict):
    line: int  # Its position among the lines of the file.
    picture: str
    isRandom: bool
    likely: list[int]  # Positions among the classes, the likeliest first.
    label: int | None  # What the user has already written in the file.


def label_page(
    folder: Location,
    inputs: Inputs,
    to_label: bytes,
    suggestions: Sequence[Suggestion],
    predicted: np.ndarray,
    flags: Flags | None,
) -> bytes | None:
    """Returns the page of the run in `folder`, or None if the run has no images or its `to_label.csv` is damaged.

    Args:
        folder: The run's workdir.
        inputs: What the run has loaded.
        to_label: The content of `to_label.csv`. It may be from an earlier end of the run, and may have been edited.
        suggestions: The images that the model suggests now.
        predicted: The class of each scored image.
        flags: Those of the command that began the run, if they are known.
    """
    if not inputs.settings.data.has_images:
        return None
    domains = inputs.domains
    orders = {each.row: np.argsort(-each.probabilities, kind="stable")[:_LIKELY].tolist() for each in suggestions}

    def likely_of(row: int) -> list[int]:
        return orders.get(row) or ([] if domains.test else [int(predicted[row])])

    try:
        return _page(to_label, domains, inputs.settings.data, likely_of, next_command(inputs.settings, folder, flags))
    except InputError as error:  # That must not cost the run its result.
        _log.warning("Cannot write label.html in %s. %s Then run the same command again.", folder, error)
        return None


def _page(
    to_label: bytes,
    domains: Domains,
    settings: DataSettings,
    likely_of: Callable[[int], list[int]],
    command: NextCommand,
) -> bytes:
    table = parse_text("to_label.csv", as_text(to_label), ["path"])
    paths, labels, reasons = (table.find([name]) for name in ("path", "label", "reason"))
    if paths is None or labels is None:
        raise InputError("to_label.csv has lost its column path or its column label. Put that back.")
    lines = [list(map(from_cell, cells)) for cells in zip(*table.columns, strict=True)]
    found = _rows_in(domains.target, table, [cells[paths] for cells in lines])
    pictures = pictures_of(domains.target, list(found.values()), "data.target", settings, _SIDE)

    classes, match, images = domains.predicted_classes, matcher(domains.predicted_classes), []
    for (line, row), picture in zip(found.items(), pictures, strict=True):
        cells = lines[line]
        cells[paths] = domains.target.paths[row]
        is_random, label = reasons is not None and cells[reasons] == RANDOM, match(as_label(cells[labels]))
        likely = [] if is_random else likely_of(row)
        position = classes.index(label) if label else None
        images.append(_Image(line=line, picture=picture, isRandom=is_random, likely=likely, label=position))

    examples = _examples(domains, settings)
    content = {
        # The browser keeps the work under this name. It stays the same if the run goes on and writes the page again.
        "id": digest([command["workdir"], classes, [domains.target.hashes[row] for row in found.values()]]),
        "header": list(map(_as_cell, table.names)),
        "lines": [list(map(_as_cell, cells)) for cells in lines],
        "labelColumn": labels,
        "images": images,
        "classes": [{"name": name, "cell": _as_cell(name), "examples": examples.get(name, [])} for name in classes],
        "hasUnknown": domains.has_unknown,
        "command": command,
    }
    script = importlib.resources.files("uda_jax.report").joinpath("label.js").read_text(encoding="utf-8")
    page = _TEMPLATES.get_template("label.html.jinja").render(
        content=content,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        has_source=bool(domains.sources),
        left_out=len(lines) - len(images),
        version=uda_jax.__version__,
    )
    return page.encode()


def _as_cell(text: str) -> str:
    """The text as it stands in a CSV file. The page only joins such cells, so it needs no rules of its own."""
    return text and next(csv_lines([text], []))


def _rows_in(target: Domain, table: Table, paths: Sequence[str]) -> dict[int, int]:
    """For each line of the table whose image the target has, that image's row.

    An image is known by its checksum or its path. If the target has moved, the end of its path is enough.
    """

    def names_of(path: str, checksum: str) -> list[str]:
        parts = path.replace("\\", "/").split("/")
        return [checksum] if checksum else [path, "/".join(parts[-2:]), parts[-1]]

    column, rows_named = table.find(["checksum"]), collections.defaultdict(set)
    checksums = [""] * len(paths) if column is None else table.columns[column]
    wanted = [names_of(path, checksum) for path, checksum in zip(paths, checksums, strict=True)]
    known = {name for names in wanted for name in names}
    for row, (path, content) in enumerate(zip(target.paths, target.hashes, strict=True)):
        for name in known.intersection([*names_of(path, ""), row_checksum(content)]):
            rows_named[name].add(row)

    def are_one_image(rows: set[int]) -> bool:
        return len({target.hashes[row] for row in rows}) == 1

    found = {}
    for line, names in enumerate(wanted):
        if rows := next(filter(are_one_image, (rows_named[name] for name in names)), None):
            found[line] = min(rows, key=lambda row: (target.paths[row] != paths[line], row))
    return found


def _examples(domains: Domains, settings: DataSettings) -> dict[str, list[str]]:
    """Pictures of each class from the source. Its images are sorted by their hashes, so the first ones are random."""
    source = domains.source
    count, side = next((plan for most, *plan in _EXAMPLES if len(domains.classes) <= most), (0, 0))
    rows_of: dict[str, list[int]] = collections.defaultdict(list)
    for row, label in enumerate(source.labels):
        if len(own := rows_of[str(label)]) < count:
            own.append(row)
    rows = [row for own in rows_of.values() for row in own]
    if len(rows) <= _MOST_ORIGINAL_EXAMPLES:
        pictures = iter(pictures_of(source, rows, "data.source", settings, side))
    else:
        pictures = (as_url(Image.fromarray(source.pixels[row]), side) for row in rows)
    return {name: [next(pictures) for _ in own] for name, own in rows_of.items()}
