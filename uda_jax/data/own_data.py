"""A user's own domains: folders, archives, lists, tables and tfds datasets."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence

from uda_jax.data import folders, lists
from uda_jax.data.array_files import ARRAYS
from uda_jax.data.classes import aliases_in, folders_behind_numbers, one_spelling_each, with_names
from uda_jax.data.columns import Reading
from uda_jax.data.decode import is_image_name
from uda_jax.data.domain import Domain
from uda_jax.data.image_arrays import list_image_array
from uda_jax.data.listing import Listing, unreadable
from uda_jax.data.pixels import prepare
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import ARCHIVE_ENDING, Archive, folder_at
from uda_jax.errors import InputError
from uda_jax.progress import elapsed_shown
from uda_jax.storage.files import Location, located
from uda_jax.storage.outputs import is_same_file

TFDS = "tfds:"


def split_names(setting: str) -> list[str]:
    """Splits a setting at its commas, except for commas that are part of an existing file's or folder's name."""
    pieces, names = setting.split(","), []
    while pieces:
        joined = (",".join(pieces[:count]).strip() for count in range(len(pieces), 0, -1))
        name = next((name for name in joined if os.path.exists(os.path.expanduser(name))), pieces[0].strip())
        names.append(name)
        pieces = pieces[name.count(",") + 1 :]
    return list(filter(None, names))


def locate(
    settings: DataSettings, sources: Sequence[str], targets: Sequence[str], known_classes: Sequence[str] = ()
) -> Callable[[], list[Domain]]:
    """Lists each source, each target and any test set, and returns a function that decodes their images.

    In a run without sources, `known_classes` takes the place of the sources' classes.
    """
    for key, given, contents in (
        ("data.source", sources or known_classes, "one folder of images for each class"),
        ("data.target", targets, "the images to adapt to"),
    ):
        if not given:
            raise InputError(f"{key} is not set. Pass --config.{key}=FOLDER, a folder that holds {contents}.")
    reading = Reading("data.source", settings)
    for name in sources:
        if not (settings.source_rows or settings.target_rows or name.lower().startswith(TFDS)):
            _refuse_one_table_for_both(located("data.source", name), targets, reading)

    listings, numbering = _sources(sources, reading)
    spelling = one_spelling_each((label for listing in listings for label in listing.labels), settings.class_aliases)
    classes = set(spelling.values()) or set(known_classes)
    named = [("data.target", name) for name in targets] + [("data.target_test", settings.target_test)]
    listings += [list_target(Reading(key, settings, classes), name, numbering) for key, name in named if name]
    if (missing := [line for listing in listings for line in listing.missing]) and not settings.skip_unreadable:
        raise unreadable(missing)
    return functools.partial(prepare, listings, settings)


def list_target(reading: Reading, name: str, numbering: Mapping[str, str]) -> Listing:
    """Lists a target's images, whose labels are optional.

    `numbering` maps each numeric label in the sources' lists to the name of its class.
    """
    aliases = aliases_in(reading.settings.class_aliases)
    reading = reading._replace(classes={*reading.classes, *aliases, *filter(None, aliases.values())})
    listing, written_out = listing_of(reading, name)
    if written_out:
        return lists.label_target(listing, reading, numbering)
    return folders.label_by_known_classes(listing, reading.classes)


def is_text_table(path: Location) -> bool:
    return path.is_file() and not (ARCHIVE_ENDING.search(path.name) or path.suffix.lower() in (lists.PARQUET, *ARRAYS))


def _refuse_one_table_for_both(path: Location, targets: Sequence[str], reading: Reading) -> None:
    """A table with more than a path and a label most likely has a column for the domain."""
    if is_text_table(path) and any(is_same_file(path, name) for name in targets):
        table = lists.text_table(folder_at(path.parent), path.name, reading)
        if len(table.columns) > 2 and reading.settings.source_root == reading.settings.target_root:
            remedy = "Choose each domain's rows, as in data.source_rows=site=studio and data.target_rows=site=field."
            raise table.error("it is both the source and the target, so the training images would be scored", remedy)


def _sources(names: Sequence[str], reading: Reading) -> tuple[list[Listing], dict[str, str]]:
    """Lists and labels the sources. Also returns the class name of each numeric label, if their lists agree on it."""
    listings = [listing_of(reading, name) for name in names]
    numberings = [folders_behind_numbers(listing.files, listing.labels) for listing, _ in listings]
    # If all the images are in one folder, its name may be something like `images` rather than a class.
    numberings = [numbering if len(numbering) > 1 else {} for numbering in numberings]
    pairs = {pair for numbering in numberings for pair in numbering.items()}
    agreed = dict(pairs) if len(pairs) == len(dict(pairs)) else {}
    labelled = []
    for (listing, written_out), numbering in zip(listings, numberings, strict=True):
        if not written_out:
            labelled.append(folders.label_by_class_folder("data.source", listing))
        elif None in listing.labels:
            raise InputError(
                f"data.source: not every image of {listing.name} has a label. Add labels, or choose another split."
            )
        else:
            labelled.append(listing.labelled(with_names(listing.labels, numbering or agreed)))
    return labelled, agreed


def listing_of(reading: Reading, name: str) -> tuple[Listing, bool]:
    """Lists the images at `name`. Also returns True if it states their labels, and False if folders must give them."""
    key, root = reading.key, reading.common_root
    if name.lower().startswith(TFDS):
        from uda_jax.data.tfds_datasets import list_dataset  # tfds is slow to import.

        _refuse_rows(reading, name)
        return list_dataset(key, name[len(TFDS) :], root), True
    path = located(key, name)
    if not path.exists():
        raise InputError(
            f"{key}: {path} does not exist. Set {key} to a folder or an archive of images, a list, a table, "
            f"or {TFDS}NAME."
        )
    if path.suffix.lower() in ARRAYS and path.is_file():
        return list_image_array(path, reading), True
    if not (path.is_dir() or ARCHIVE_ENDING.search(path.name)):
        return lists.list_table(path, reading), True
    store = folder_at(path) if path.is_dir() else Archive(path)
    with elapsed_shown(f"Listing {path.name}"):
        names = store.names()
    shards = [path / name for name in names if name.lower().endswith(lists.PARQUET)] if path.is_dir() else []
    if shards and not any(map(is_image_name, names)):
        return lists.list_table(path, reading, shards), True
    images = folders.list_images(key, store, str(path), names)
    if described := lists.from_metadata(images, names, reading):
        if reading.is_source:
            folders.refuse_splits(key, images.name, described.files)
        return described, True
    _refuse_rows(reading, name)
    return images, False


def _refuse_rows(reading: Reading, name: str) -> None:
    if reading.rows[1]:
        raise InputError(f"{reading.rows[0]} chooses rows of a table, but {name} is none. Give the table, or unset it.")
