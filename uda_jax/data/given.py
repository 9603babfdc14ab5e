"""Images that a program hands over as arrays, Pillow images or paths. They are prepared as a folder's images are."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from uda_jax.data.decode import decode
from uda_jax.data.in_memory import ImagesInMemory, NewImage, as_file
from uda_jax.data.listing import IMAGES_LOOKED_AT, Listing, require_known_values
from uda_jax.data.new_images import list_new_images
from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError
from uda_jax.storage.files import located

Images: TypeAlias = NewImage | Iterable[NewImage]  # A path may also be that of a folder, an archive or a list.


def are_images(inputs: Any) -> bool:
    """Whether `inputs` are images, and not rows of features. An array of images has at least three axes."""
    if isinstance(inputs, str | os.PathLike):
        return True
    if hasattr(inputs, "ndim") and (inputs.ndim != 1 or not hasattr(inputs, "__iter__")):
        return inputs.ndim > 2
    first = next(iter(inputs), None) if isinstance(inputs, Iterable) else None
    return isinstance(first, str | os.PathLike | Image.Image) or getattr(first, "ndim", 0) >= 2


def list_given(name: str, images: Any, settings: DataSettings) -> Listing:
    """Lists several images, or what is at the one path that `images` names. The listing has no labels."""
    if isinstance(images, str | os.PathLike):
        listing = list_new_images(name, images, (), settings)
        return listing.labelled([None] * len(listing.files))
    if not (images := list(images)):
        raise InputError(f"{name} has no image. Give at least one.")
    files = [_name_of(image, number) for number, image in enumerate(images)]
    return Listing(name, ImagesInMemory(name, images, settings), files, [None] * len(files))


def decoded_as_given(images: Iterable[NewImage], settings: DataSettings) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each image's name and pixels. Of an iterable that may be lazy, only the first images serve as a sample."""
    rest = iter(images)
    if checked := list(itertools.islice(rest, None if isinstance(images, list | np.ndarray) else IMAGES_LOOKED_AT)):
        require_known_values(list_given("images", checked, settings), settings)
    for number, image in enumerate(itertools.chain(checked, rest)):
        name = _name_of(image, number)
        try:
            yield name, decode(as_file(image, number, settings), *settings.decoding)
        except InputError:
            raise
        except (OSError, ValueError, SyntaxError, RuntimeError) as error:
            raise InputError(f"Cannot read the image {name} ({error}). Replace it, or leave it out.") from error


def _name_of(image: NewImage, number: int) -> str:
    return str(located("An image", image) if isinstance(image, str | os.PathLike) else number)
