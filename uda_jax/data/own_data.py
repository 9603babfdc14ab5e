"""A user's own domains: folders, archives, lists, CSV files and tfds datasets."""

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence

from uda_jax.data import folders, lists
from uda_jax.data.domain import Domain
from uda_jax.data.listing import Listing, unreadable
from uda_jax.data.pixels import prepare
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import ARCHIVE_ENDING, Archive, folder_at
from uda_jax.errors import InputError
from uda_jax.files import Location, located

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
    settings: DataSettings, sources: Sequence[str], known_classes: Sequence[str] = ()
) -> Callable[[], list[Domain]]:
    """Lists each source, the target and any test set, and returns a function that decodes their images.

    In a run without sources, `known_classes` takes the place of the sources' classes.
    """
    for key, given, contents in (
        ("data.source", sources or known_classes, "one folder of images for each class"),
        ("data.target", settings.target, "the images to adapt to"),
    ):
        if not given:
            raise InputError(f"{key} is not set. Pass --config.{key}=FOLDER, a folder that holds {contents}.")
    root = located("data.root", settings.root) if settings.root else None
    if root and not root.is_dir():
        raise InputError(f"data.root: there is no folder {root}. Correct it, or leave it unset.")

    listings, numbering = _sources(sources, root)
    classes = {label for listing in listings for label in listing.labels if label} or set(known_classes)
    for key, name in {"data.target": settings.target, "data.target_test": settings.target_test}.items():
        if name:
            listings.append(list_target(key, name, root, classes, numbering))
    if (missing := [line for listing in listings for line in listing.missing]) and not settings.skip_unreadable:
        raise unreadable(missing)
    return functools.partial(prepare, listings, settings)


def list_target(
    key: str, name: str, root: Location | None, classes: Collection[str], numbering: Mapping[str, str]
) -> Listing:
    """Lists a target's images, whose labels are optional.

    `numbering` maps each numeric label in the sources' lists to the name of its class.
    """
    listing, written_out = listing_of(key, name, root)
    if written_out:
        return lists.label_target(listing, classes, numbering)
    return folders.label_by_known_classes(listing, classes)


def _sources(names: Sequence[str], root: Location | None) -> tuple[list[Listing], dict[str, str]]:
    """Lists and labels the sources. Also returns the class name of each numeric label, if their lists agree on it."""
    listings = [listing_of("data.source", name, root) for name in names]
    numberings = [lists.folders_behind_numbers(listing) for listing, _ in listings]
    # If all the images are in one folder, its name may be something like `images` rather than a class.
    numberings = [numbering if len(numbering) > 1 else {} for numbering in numberings]
    pairs = {pair for numbering in numberings for pair in numbering.items()}
    agreed = dict(pairs) if len(pairs) == len(dict(pairs)) else {}
    labelled = []
    for (listing, written_out), numbering in zip(listings, numberings, strict=True):
        if not written_out:
            labelled.append(folders.label_by_class_folder("data.source", listing))
        elif None in listing.labels:
            raise InputError(f"data.source: not every image of {listing.name} has a label. Choose another split.")
        else:
            labelled.append(lists.with_names(listing, numbering or agreed))
    return labelled, agreed


def listing_of(key: str, name: str, root: Location | None) -> tuple[Listing, bool]:
    """Lists the images at `name`. Also returns True if it states their labels, and False if folders must give them."""
    if name.lower().startswith(TFDS):
        from uda_jax.data.tfds_datasets import list_dataset  # tfds is slow to import.

        return list_dataset(key, name[len(TFDS) :], root), True
    path = located(key, name)
    if not path.exists():
        raise InputError(
            f"{key}: {path} does not exist. Set {key} to a folder or an archive of images, a list, a CSV file, "
            f"or {TFDS}NAME."
        )
    if path.is_dir() or ARCHIVE_ENDING.search(path.name):
        return folders.list_images(key, folder_at(path) if path.is_dir() else Archive(path), str(path)), False
    return lists.list_lines(path, root, needs_labels=key == "data.source"), True
