"""`data.target_labelled` names the only target labels that may reach training. Their images are never scored."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from uda_jax.data import feature_files, folders, lists, own_data
from uda_jax.data.classes import NO_LABEL, aliases_in, in_order, matcher, spelt_as
from uda_jax.data.columns import Reading
from uda_jax.data.domain import UNKNOWN, Domain, Domains, joined
from uda_jax.data.listing import Listing, unreadable
from uda_jax.data.pixels import prepare
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import folder_at
from uda_jax.data.tables import Table
from uda_jax.errors import InputError, first_few
from uda_jax.storage.files import Location, located

_KEY = "data.target_labelled"
_CHECKSUM = "sha-"
_RANDOM = "random"  # The `reason` that marks a line of a table as part of a random sample.

_log = logging.getLogger(__name__)


class _Found(NamedTuple):
    parts: Sequence[Domain]
    random: Sequence[Domain] = ()  # Those of their images that were drawn at random.


def row_checksum(content_hash: str) -> str:
    """How `to_label.csv` identifies an example. The letters keep a spreadsheet from reading it as a number."""
    return f"{_CHECKSUM}{content_hash[:16]}"


def locate_labelled(settings: DataSettings) -> Callable[[Domains], Domains]:
    """Makes the quick checks. Returns a function that adds the labelled images to a run's domains."""
    readers = {name: _reader(name, settings) for name in own_data.split_names(settings.target_labelled)}

    def with_labelled(domains: Domains) -> Domains:
        if not readers:
            return domains
        found = {name: read(domains) for name, read in readers.items()}
        parts = [part for name, its in found.items() for part in _labelled(name, its.parts, domains, settings)]
        random = frozenset(text for its in found.values() for part in its.random for text in part.hashes)
        if any(part.pixels.row_shape != domains.target.pixels.row_shape for part in parts):
            raise InputError(f"{_KEY}: its features have another width than the target's. Compute them in one way.")
        labelled = _respelt(_once_each(joined(parts)), domains, settings)
        if labelled.unreadable and not settings.skip_unreadable:
            raise unreadable(labelled.unreadable)
        hashes = set(labelled.hashes)

        def unscored(domain: Domain) -> Domain:
            labels = [
                None if text in hashes else label for text, label in zip(domain.hashes, domain.labels, strict=True)
            ]
            return dataclasses.replace(domain, labels=labels)

        target, test = unscored(domains.target), domains.test and unscored(domains.test)
        return dataclasses.replace(domains, target=target, test=test, labelled=labelled, random=random & hashes)

    return with_labelled


def _reader(name: str, settings: DataSettings) -> Callable[[Domains], _Found]:
    def reading_for(domains: Domains) -> Reading:
        return Reading(
            _KEY, settings, [*domains.classes, UNKNOWN, *aliases_in(settings.class_aliases)], domains.columns
        )

    if feature_files.is_feature_file(name, settings):
        if settings.has_images:
            raise InputError(f"{_KEY}: {name} holds features, but this run works on images. Give images, or a list.")
        return lambda domains: _Found(
            [feature_files.as_domain(feature_files.read_features(reading_for(domains), name))]
        )
    if not name.lower().startswith(own_data.TFDS):
        path = located(_KEY, name)
        if own_data.is_text_table(path):
            table = lists.text_table(folder_at(path.parent), path.name, Reading(_KEY, settings))
            if not (lines := [line for line in lists.lines_of(table, Reading(_KEY, settings)) if line.label]):
                raise _no_labels(name)
            return lambda domains: _of_table(path, table, lines, reading_for(domains), domains)
    listing, written_out = own_data.listing_of(Reading(_KEY, settings), name)
    if not settings.has_images:
        raise InputError(f"{_KEY}: {name} holds images, but this run works on features. Give an .npz file, or a list.")

    def decoded(domains: Domains) -> _Found:
        named = listing if written_out else folders.label_by_known_classes(listing, reading_for(domains).classes)
        if not any(named.labels):  # The error then names the folders.
            named = named.labelled([os.path.basename(os.path.dirname(file)) or None for file in named.files])
        return _Found(_prepared(named, settings))

    return decoded


def _of_table(path: Location, table: Table, lines: Sequence[lists.Line], reading: Reading, domains: Domains) -> _Found:
    lines, column = _followed(table, lines, domains.target), table.find(["reason"])
    reasons = {} if column is None else dict(zip(table.numbers, table.columns[column], strict=True))
    is_random = matcher([_RANDOM])
    random = [line for line in lines if is_random(reasons.get(line.number, "").strip(". "))]
    return _Found(*(_listed(path, each, reading, domains) for each in (lines, random)))


def _followed(table: Table, lines: Sequence[lists.Line], target: Domain) -> list[lists.Line]:
    """A row's number changes if its file is written in another order, so a line with a checksum follows the content."""
    if (column := table.find(["checksum"])) is None:
        return list(lines)
    checksums = {number: cell.lower() for number, cell in zip(table.numbers, table.columns[column], strict=True)}
    content_at = {
        path.replace("\\", "/"): row_checksum(digest) for path, digest in zip(target.paths, target.hashes, strict=True)
    }
    path_of, followed = {checksum: path for path, checksum in content_at.items()}, []
    for line in lines:
        checksum = checksums[line.number]
        if checksum.startswith(_CHECKSUM) and content_at.get(line.path) != checksum:
            if checksum not in path_of:
                raise InputError(
                    f"{table.name}, line {line.number}: the target no longer has the content that {line.path} had. "
                    "Remove the line. Or, if the same rows were computed again in the same order, remove the column "
                    "checksum."
                )
            line = line._replace(path=path_of[checksum])
        followed.append(line)
    if moved := sum(new != old for new, old in zip(followed, lines, strict=True)):
        _log.warning("%d rows of %s have moved in the target. Their labels follow their content.", moved, table.name)
    return followed


def _listed(path: Location, lines: Sequence[lists.Line], reading: Reading, domains: Domains) -> list[Domain]:
    """A line may name an image as `to_label.csv` does, even one that is no file, such as a row of features."""
    target, settings = domains.target, reading.settings
    row_of = {name.replace("\\", "/"): row for row, name in enumerate(target.paths)}
    own, others = [line for line in lines if line.path in row_of], [line for line in lines if line.path not in row_of]
    found = target.selection(np.array([row_of[line.path] for line in own], int))
    parts = [dataclasses.replace(found, labels=[line.label for line in own], unreadable=())]
    if others and not settings.has_images:
        raise InputError(
            f"{path}, line {others[0].number}: the target has no row named {others[0].path!r}. "
            "Keep the paths as to_label.csv gives them."
        )
    if others:
        listing = lists.listing_of_lines(path, others, reading)
        is_numbered = not any(map(matcher(domains.classes), filter(None, listing.labels)))
        parts += _prepared(lists.label_target(listing, reading, {}) if is_numbered else listing, settings)
    return parts


def _prepared(listing: Listing, settings: DataSettings) -> list[Domain]:
    rows = [row for row, label in enumerate(listing.labels) if label]
    return prepare([listing.selection(rows)], settings) if rows else []


def _labelled(name: str, parts: Sequence[Domain], domains: Domains, settings: DataSettings) -> list[Domain]:
    parts = [dataclasses.replace(part, labels=spelt_as((), part.labels, settings.class_aliases)) for part in parts]
    absent = {None, NO_LABEL} - set(domains.classes)
    kept = [part.selection(np.flatnonzero([label not in absent for label in part.labels])) for part in parts]
    if not any(part.paths for part in kept):
        raise _no_labels(name)
    return kept


def _no_labels(name: str) -> InputError:
    return InputError(
        f"{_KEY}: no image in {name} has a label. Fill in the label column, or name the folders after the classes."
    )


def _once_each(labelled: Domain) -> Domain:
    first: dict[str, int] = {}
    for row, text in enumerate(labelled.hashes):
        labels = [str(labelled.labels[index]) for index in (first.setdefault(text, row), row)]
        if not matcher(labels[:1])(labels[1]):
            name = os.path.basename(labelled.paths[row])
            raise InputError(f"{_KEY}: the image {name} is labelled both {' and '.join(labels)}. Keep one label.")
    return labelled.selection(list(first.values()))


def _respelt(labelled: Domain, domains: Domains, settings: DataSettings) -> Domain:
    """Any other name may be a typing error, so it is refused. Only `unknown` marks an image of no class."""
    match = matcher([*domains.classes, UNKNOWN])
    labels = [match(str(label)) for label in labelled.labels]
    if strangers := in_order(str(label) for label, found in zip(labelled.labels, labels, strict=True) if not found):
        raise InputError(
            f"{_KEY}: the source has no class named {first_few(strangers)}. Its classes are "
            f"{first_few(domains.classes)}. Correct the label, or write {UNKNOWN} for an image of none of them."
        )
    if UNKNOWN in labels and UNKNOWN not in domains.predicted_classes:
        raise InputError(
            f"{_KEY}: {labels.count(UNKNOWN)} images are labelled {UNKNOWN}. Set data.unknown_classes=True, so that "
            "the model can give that label, or leave their labels empty."
        )
    return dataclasses.replace(labelled, labels=labels, name=settings.target_labelled)
