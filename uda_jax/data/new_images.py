"""Reads the images that a finished model is asked to classify. They are decoded as needed, and are not cached."""

import logging
import os
import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageOps

from uda_jax.data.classes import matcher
from uda_jax.data.decode import decode, is_image_name, squared
from uda_jax.data.listing import Listing
from uda_jax.data.own_data import list_target
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import ListedFiles
from uda_jax.errors import InputError, first_few
from uda_jax.files import located

NewImage: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray

_AT_ONCE = 256

_log = logging.getLogger(__name__)


def list_new_images(key: str, name: str | os.PathLike[str], classes: Collection[str]) -> Listing:
    """Lists one image, or anything that `data.target` accepts. Any labels are spelt as they are in `classes`."""
    name = os.fspath(name)
    if is_image_name(name) and (path := located(key, name)).is_file():
        return Listing(name, ListedFiles(path.parent), [str(path)], [None])
    listing, match = list_target(key, name, None, classes, {}), matcher(classes)
    return listing.labelled([label and (match(label) or label) for label in listing.labels])


def decoded(listing: Listing, settings: DataSettings, *, skip: bool = False) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each image's path and pixels. An unreadable image is an error, or only a warning if `skip` is set."""

    def attempt(index: int) -> np.ndarray | str:
        try:
            return decode(listing.read(index), settings.stored_side, settings.resize)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many types, from SyntaxError to struct.error.
            return f"{listing.path(index)}: {str(error) or type(error).__name__}"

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
            return str(path), decode(path.read_bytes(), settings.stored_side, settings.resize)
        except (OSError, ValueError, SyntaxError) as error:
            raise InputError(f"Cannot read {path} ({error}). Replace it, or leave it out.") from error
    return str(number), squared(as_pillow(image, number), settings.stored_side, settings.resize)


def as_pillow(image: Image.Image | np.ndarray, number: int) -> Image.Image:
    """Returns the image, turned upright. `number` is its position among the inputs."""
    if not isinstance(image, Image.Image):
        array = np.asarray(image)
        if array.dtype != np.uint8 or array.ndim < 2 or not array.size or array.shape[2:] not in ((), (1,), (3,), (4,)):
            raise InputError(
                f"Image {number} is {array.dtype}{list(array.shape)}. Give uint8 from 0 to 255, as [height, width] or "
                "[height, width, channels] with 1, 3 or 4 channels. Put several grey images in a list."
            )
        image = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    return ImageOps.exif_transpose(image)
