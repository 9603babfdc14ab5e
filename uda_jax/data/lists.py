"""Lists of `path label` lines, and CSV files.

`read_list` parses one, in any of the ways in which people and spreadsheets save them. `list_lines` then finds the files
that it names, and the functions after that turn numeric labels into class names.
"""

import collections
import csv
import functools
import io
import logging
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from bs4 import UnicodeDammit

from uda_jax.buckets import SCHEME, is_in_bucket
from uda_jax.data.classes import caseless, folded, is_number, matcher
from uda_jax.data.decode import EXTENSIONS, is_image_name
from uda_jax.data.folders import shared_start
from uda_jax.data.listing import Listing
from uda_jax.data.stores import ListedFiles, Store, folder_at
from uda_jax.errors import InputError, first_few
from uda_jax.files import Location
from uda_jax.spreadsheets import from_cell

SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # A header is looked for in this many lines at the top.
_PATH_NAMES = ("path", "filepath", "imagepath", "filename", "file", "image")  # In order of preference.
_LABEL_NAMES = ("label", "labels", "class", "classname", "category")
# The file extension marks the end of a path, so both the path and the label may contain spaces.
_ENDINGS = "|".join(map(re.escape, sorted(EXTENSIONS)))
_LINE = re.compile(rf"""(.*(?:{_ENDINGS})["']?)(?:([\s{SEPARATORS}]+)(.*))?""", re.IGNORECASE)
_FORM = "A list has an image's path and its label on each line, and a CSV file has the columns path and label."
_AGREEMENT = 0.9  # The share of a list's lines that must agree with the folders. The rest may be corrections.

_log = logging.getLogger(__name__)


class Line(NamedTuple):
    number: int
    path: str  # Always written with forward slashes.
    label: str | None


class _Header(NamedTuple):
    number: int  # The number of the header's line, counted from 1.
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
    text = as_text(content)
    if "\0" in text:
        raise InputError(f"{path} is not plain text. {_FORM} From a spreadsheet, save it as CSV UTF-8.")
    rows = list(io.StringIO(text, newline=None))
    header = _header(path, rows)
    lines = list(_below_header(path, rows, header) if header else _without_header(path, rows))
    if not lines:
        raise InputError(f"{path} names no image. {_FORM}")
    return lines


def as_text(content: bytes) -> str:
    """Decodes a file in any of the encodings that Windows and spreadsheets write."""
    return UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def list_lines(path: Location, root: Location | None, *, needs_labels: bool) -> Listing:
    """Lists the images that the file at `path` names."""
    return listing_of_lines(path, read_list(folder_at(path.parent), path.name), root, needs_labels=needs_labels)


def listing_of_lines(
    path: Location, lines: Sequence[Line], root: Location | None, *, needs_labels: bool = False
) -> Listing:
    """Finds the images of some lines of the list at `path`. If none is where it says, it searches below `root`."""
    lines = [line for line in lines if not posixpath.basename(line.path).startswith(".")]
    store = ListedFiles(path.parent)
    names_in = functools.cache(functools.partial(_names_by_spelling, store))
    for base in filter(None, (path.parent, root)):
        if any(files := [_existing(base, names_in, line.path) for line in lines]):
            break
    else:
        files = _elsewhere(path, lines, root or path.parent)

    kept, missing, others = [], [], []
    for line, file in zip(lines, files, strict=True):
        if file is None:
            missing.append(f"{path}, line {line.number}: there is no file {line.path!r}")
        elif is_image_name(file) or not os.path.splitext(file)[1]:
            kept.append((line, file))
        else:
            others.append(str(line.number))
    if others:
        _log.warning("%s: ignoring the lines that name no image: %s.", path, first_few(others))
    if not kept:
        raise InputError(
            f"{first_few(missing, '; ', limit=3) or path}. None of the list's images was found. Its paths must be "
            "absolute or relative to it; or set data.root to the folder that holds the images."
        )
    if needs_labels and (bare := [str(line.number) for line, _ in kept if line.label is None]):
        raise InputError(
            f"{path}, line {first_few(bare)}: there is no label, which every source image needs. "
            "Add one, or remove the line."
        )
    return Listing(str(path), store, [file for _, file in kept], [line.label for line, _ in kept], missing=missing)


def folders_behind_numbers(listing: Listing) -> dict[str, str]:
    """Maps each numeric label to the name of the folder that holds its images.

    The result is empty unless all the labels are numbers, and the numbers and the folders correspond one to one.
    """
    pairs = collections.Counter(
        (folded(label), os.path.basename(os.path.dirname(file)))
        for file, label in zip(listing.files, listing.labels, strict=True)
        if label is not None
    )
    names = dict(sorted(pairs, key=lambda pair: (pairs[pair], pair)))  # Each number gets its most common folder.
    agreeing = sum(pairs[pair] for pair in names.items())
    paired_off = len(names) == len(set(names.values())) and agreeing >= _AGREEMENT * pairs.total()
    return names if paired_off and all(map(is_number, names)) else {}


def with_names(listing: Listing, names: Mapping[str, str]) -> Listing:
    """Replaces the labels by `names`, if all of them are numbers."""
    labels = set(filter(None, listing.labels))
    if not all(map(is_number, labels)):
        return listing
    name_of: dict[str | None, str] = {label: names.get(folded(label), label) for label in labels}
    return listing.labelled([name_of.get(label) for label in listing.labels])


def label_target(listing: Listing, classes: Collection[str], source_names: Mapping[str, str]) -> Listing:
    """Turns a target's numeric labels into class names.

    Different lists number the same classes in different orders. So the target's own class folders are used if it has
    any, and the source's numbering is used only otherwise.
    """
    if "-1" not in classes:
        listing = listing.labelled([None if label == "-1" else label for label in listing.labels])
    own = folders_behind_numbers(listing)
    return with_names(listing, own if any(map(matcher(classes), own.values())) else source_names)


def _header(path: str, rows: list[str]) -> _Header | None:
    """Finds the header line, if there is one. Any lines above it are treated as a title.

    A title can look like a header by chance, so a line that has a label column is preferred to one that does not.
    """
    found = []
    for number, row in enumerate(rows[:_HEADER_WITHIN], 1):
        for separator in SEPARATORS:
            names = [column_name(cell) for cell in next(csv.reader([row[:10_000]], delimiter=separator), [])]
            path_name = next((name for name in _PATH_NAMES if name in names), None)
            label_name = next((name for name in _LABEL_NAMES if name in names), None)
            # A file with a single column of paths needs no header, so it is read as a plain list.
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
            if any(cells) and not _is_comment(cells[0]) and column_name(image) != header.names[header.path]:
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
        row = row.strip().rstrip(f"{SEPARATORS} ")
        if not row or _is_comment(row):
            continue
        if not (match := _LINE.fullmatch(row)):
            if started or re.search(r"\.[A-Za-z]\w{1,3}\b", row):  # Any other line is part of a title.
                ignored.append(str(number))
            continue
        started, (image, between, label) = True, match.groups("")
        separators = set(between) & set(SEPARATORS)
        if re.fullmatch(r"\d+(\s+\d+)+", label) or separators & set(re.sub(r'"[^"]*"', "", label)):
            raise InputError(
                f"{path}, line {number}: there is more than a path and a label. "
                "Remove the rest, or make it a CSV file whose first line names the columns path and label."
            )
        yield _line(number, _unquoted(image), _unquoted(label))
    if ignored and started:
        _log.warning("%s: ignoring the lines that name no image: %s.", path, first_few(ignored))


def _line(number: int, path: str, label: str) -> Line:
    # pandas writes a column of whole numbers that has empty cells as 1.0, 2.0 and so on.
    label = re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", " ".join(from_cell(label).split()))
    return Line(number, from_cell(path).replace("\\", "/"), label or None)


def column_name(cell: str) -> str:
    return re.sub(r"""[\s_#"'-]""", "", cell).lower()


def _is_comment(text: str) -> bool:
    return text == "#" or text.startswith("# ")


def _unquoted(text: str) -> str:
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].replace(2 * text[0], text[0]).strip() if quoted else text


def _existing(folder: Location, names_in: Callable[[str], Mapping[str, list[str]]], listed: str) -> str | None:
    """Finds the file that a line names. Letter case may differ, since lists are also made on Windows and macOS."""
    if "\0" in listed:
        return None
    if is_in_bucket(url := listed if is_in_bucket(listed) else os.path.join(folder, os.path.expanduser(listed))):
        parent, name = posixpath.split(posixpath.normpath(url.removeprefix(SCHEME)))
        spellings = names_in(SCHEME + parent).get(caseless(name), []) if parent else []
        spellings = [name] if name in spellings else spellings
        return f"{SCHEME}{parent}/{spellings[0]}" if len(spellings) == 1 else None
    path = os.path.normpath(
        os.path.join(os.path.realpath(folder) if ".." in listed else folder, os.path.expanduser(listed))
    )
    if os.path.isfile(path):
        return path
    found = os.sep
    for name in path.split(os.sep)[1:]:
        if not os.path.exists(os.path.join(found, name)):
            spellings = names_in(found).get(caseless(name), [])
            if len(spellings) != 1:
                return None
            name = spellings[0]
        found = os.path.join(found, name)
    return found if os.path.isfile(found) else None


def _names_by_spelling(store: ListedFiles, folder: str) -> dict[str, list[str]]:
    if is_in_bucket(folder):
        found = store.in_bucket(folder).names()
    else:
        found = os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
    names = collections.defaultdict(list)
    for name in found:
        names[caseless(name)].append(name)
    return names


def _elsewhere(path: Location, lines: Sequence[Line], root: Location) -> list[str | None]:
    """Finds the files of a list that was made on another machine.

    For each line it chooses the file below `root` whose path has the longest ending in common with the line's path.
    Different domains often use the same file names, so the file must also be below the folder that all lines share.
    """

    def parts(file: str) -> list[str]:
        return [re.sub(r"[\s_-]", "", caseless(name)) for name in file.split("/") if name not in ("", ".")]

    listed = [parts(line.path) for line in lines]
    if not listed or not all(listed):
        return [None] * len(lines)
    folders = [names[:-1] for names in listed]
    shared = shared_start(folders)
    # The domain's folder is the last one that all lines share, not counting `images`. If the list has only one class,
    # the last shared folder is that class's, so the folder before it is required too.
    needed = [name for name in shared if name != "images"][-2 if len(shared) == max(map(len, folders)) else -1 :]
    candidates = collections.defaultdict(list)
    for file in (os.path.join(root, name) for name in folder_at(root).names()):
        if set(needed) <= set(names := parts(file)):
            candidates[tuple(names[-2:])].append(file)
            candidates[tuple(names[-1:])].append(file)

    def best(names: list[str]) -> str | None:
        by_length = collections.defaultdict(list)
        for file in candidates.get(tuple(names[-2:]), []):
            by_length[len(shared_start([names[::-1], parts(file)[::-1]]))].append(file)
        found = by_length[max(by_length, default=0)]
        return found[0] if len(found) == 1 else None

    files = list(map(best, listed))
    if example := next(((line.path, file) for line, file in zip(lines, files, strict=True) if file), None):
        _log.warning("%s: its files are not where it says, so %s is taken to be %s, and so on.", path, *example)
    return files
