"""A user's list or CSV file: finding the files that it names, and the classes behind its numbers."""

import collections
import functools
import logging
import os
import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from uda_jax.buckets import SCHEME, is_in_bucket
from uda_jax.data.classes import caseless, folded, is_number, matcher
from uda_jax.data.decode import is_image_name
from uda_jax.data.folders import shared_start
from uda_jax.data.list_format import Line, read_list
from uda_jax.data.listing import Listing
from uda_jax.data.stores import ListedFiles, folder_at
from uda_jax.errors import InputError, first_few
from uda_jax.files import Location

_AGREEMENT = 0.9  # The share of a list's lines that must agree with the folders. The rest may be corrections.

_log = logging.getLogger(__name__)


def list_lines(path: Location, root: Location | None, *, needs_labels: bool) -> Listing:
    """The images that the list at `path` names. If none is where it says, they are looked for below `root`."""
    lines = read_list(folder_at(path.parent), path.name)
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
    """Each label's folder name, if the labels are numbers that pair off with the folders that hold the images."""
    pairs = collections.Counter(
        (folded(label), os.path.basename(os.path.dirname(file)))
        for file, label in zip(listing.files, listing.labels, strict=True)
        if label is not None
    )
    names = dict(sorted(pairs, key=lambda pair: (pairs[pair], pair)))  # A number keeps its most frequent folder.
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
    """Lists number the same classes in different orders, so a target's own class folders beat the source's numbers."""
    if "-1" not in classes:
        listing = listing.labelled([None if label == "-1" else label for label in listing.labels])
    own = folders_behind_numbers(listing)
    return with_names(listing, own if any(map(matcher(classes), own.values())) else source_names)


def _existing(folder: Location, names_in: Callable[[str], Mapping[str, list[str]]], listed: str) -> str | None:
    """The file that a line means. On Windows and macOS, where lists are made too, letter case does not matter."""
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
    """For a list from another machine: the file below `root` whose path ends most like each line's.

    Domains often use the same file names, so it must also lie below the folder that all the lines share.
    """

    def parts(file: str) -> list[str]:
        return [re.sub(r"[\s_-]", "", caseless(name)) for name in file.split("/") if name not in ("", ".")]

    listed = [parts(line.path) for line in lines]
    if not listed or not all(listed):
        return [None] * len(lines)
    folders = [names[:-1] for names in listed]
    shared = shared_start(folders)
    # The domain's folder is the last shared one, but for a wrapper and, in a list of one class, that class's.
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
