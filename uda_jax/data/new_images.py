"""Reads the images that a finished model is asked to classify. They are decoded as needed, and are not cached."""

import dataclasses
import functools
import logging
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from uda_jax.data.classes import spelt_as
from uda_jax.data.columns import Reading
from uda_jax.data.decode import is_image_name
from uda_jax.data.listing import Listing, require_known_values
from uda_jax.data.own_data import list_target
from uda_jax.data.pixels import pillow_silenced, pixels_or_problem
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import ListedFiles
from uda_jax.errors import InputError, first_few
from uda_jax.storage.files import located

_AT_ONCE = 256

_log = logging.getLogger(__name__)


def list_new_images(
    key: str, name: str | os.PathLike[str], classes: Collection[str], settings: DataSettings
) -> Listing:
    """Lists one image, or anything that `data.target` accepts. Any labels are spelt as they are in `classes`."""
    name = os.fspath(name)
    if is_image_name(name) and (path := located(key, name)).is_file():
        return Listing(name, ListedFiles(path.parent), [str(path)], [None])
    listing = list_target(Reading(key, settings, classes), name, {})
    return listing.labelled(spelt_as(classes, listing.labels, settings.class_aliases))


def for_new_images(settings: DataSettings) -> DataSettings:
    """The keys that chose a run's own rows and folders say nothing of new images."""
    return dataclasses.replace(settings, root="", target_root="", target_rows="")


def attempt(listing: Listing, settings: DataSettings, index: int) -> np.ndarray | str:
    """Returns an image's pixels, or its path and the reason why it cannot be read."""
    try:
        result = pixels_or_problem(listing.read(index), settings)
    except OSError as error:
        result = str(error)
    return f"{listing.path(index)}: {result}" if isinstance(result, str) else result


def decoded(listing: Listing, settings: DataSettings, *, skip: bool = False) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each image's path and pixels. An unreadable image is an error, or only a warning if `skip` is set."""
    require_known_values(listing, settings)
    problems = list(listing.missing)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(listing.files), _AT_ONCE):
            indices = range(len(listing.files))[start : start + _AT_ONCE]
            with pillow_silenced():
                results = list(pool.map(functools.partial(attempt, listing, settings), indices))
            problems += [result for result in results if isinstance(result, str)]
            if problems and not skip:
                raise InputError(
                    "Cannot read these images:\n  " + first_few(problems, "\n  ", limit=20) + "\nReplace or remove "
                    "them, or pass --skip_unreadable to uda-jax predict."
                )
            yield from (
                (listing.path(index), result)
                for index, result in zip(indices, results, strict=True)
                if not isinstance(result, str)
            )
    if problems:
        _log.warning("Skipping %d unreadable images:\n  %s", len(problems), first_few(problems, "\n  ", limit=20))
