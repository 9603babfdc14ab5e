"""Reads the images that a finished model is asked to classify. They are decoded as needed, and are not cached."""

import logging
import os
import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
from PIL import Image

from uda_jax.data.classes import spelt_as
from uda_jax.data.columns import Reading
from uda_jax.data.decode import decode, is_image_name, squared, turn_upright
from uda_jax.data.intensities import Range, in_eight_bits, parse_range
from uda_jax.data.listing import Listing, require_known_intensities
from uda_jax.data.own_data import list_target
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import ListedFiles
from uda_jax.errors import InputError, first_few
from uda_jax.files import located

NewImage: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray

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


def decoded(listing: Listing, settings: DataSettings, *, skip: bool = False) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each image's path and pixels. An unreadable image is an error, or only a warning if `skip` is set."""

    def attempt(index: int) -> np.ndarray | str:
        try:
            return decode(listing.read(index), *settings.decoding)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many types, from SyntaxError to struct.error.
            return f"{listing.path(index)}: {str(error) or type(error).__name__}"

    require_known_intensities(listing, settings)
    problems = list(listing.missing)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(listing.files), _AT_ONCE):
            indices = range(len(listing.files))[start : start + _AT_ONCE]
            with warnings.catch_warnings():
                # Pillow's warnings are about size or metadata, and do not say which file they mean.
                warnings.filterwarnings("ignore", module="PIL")
                results = list(pool.map(attempt, indices))
            problems += [result for result in results if isinstance(result, str)]
            if problems and not skip:
                raise InputError(
                    "Cannot read these images:\n  " + first_few(problems, "\n  ", limit=20) + "\nReplace or remove "
                    "them, or pass --skip_unreadable to uda-jax predict."
                )
            yield from (
                (listing.path(n), it) for n, it in zip(indices, results, strict=True) if not isinstance(it, str)
            )
    if problems:
        _log.warning("Skipping %d unreadable images:\n  %s", len(problems), first_few(problems, "\n  ", limit=20))


def pixels_of(image: NewImage, number: int, settings: DataSettings) -> tuple[str, np.ndarray]:
    """Returns one image's name and pixels. An image that is not a file is named by `number`, its position."""
    if isinstance(image, str | os.PathLike):
        path = located("An image", image)
        try:
            return str(path), decode(path.read_bytes(), *settings.decoding)
        except (OSError, ValueError, SyntaxError) as error:
            raise InputError(f"Cannot read {path} ({error}). Replace it, or leave it out.") from error
    return str(number), squared(as_pillow(image, number, parse_range(settings.intensity_range)), *settings.decoding)


def as_pillow(image: Image.Image | np.ndarray, number: int, shown: Range) -> Image.Image:
    """Returns the image, turned upright. `number` is its position among the inputs."""
    if not isinstance(image, Image.Image):
        array = np.asarray(image)
        array = in_eight_bits(array, shown) if shown and array.dtype.kind in "fiu" and array.itemsize > 1 else array
        if array.dtype != np.uint8 or array.ndim < 2 or not array.size or array.shape[2:] not in ((), (1,), (3,), (4,)):
            raise InputError(
                f"Image {number} is {array.dtype}{list(array.shape)}. Give uint8 from 0 to 255, as [height, width] or "
                "[height, width, channels] with 1, 3 or 4 channels. Put several grey images in a list. For "
                "other values, set data.intensity_range."
            )
        image = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    turn_upright(image := image.copy())
    return image
