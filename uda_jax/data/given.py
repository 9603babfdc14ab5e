"""Images that a program hands over as arrays, Pillow images or paths. They are prepared as a folder's images are."""

import io
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from uda_jax.data.decode import in_rgb
from uda_jax.data.intensities import Range, parse_range
from uda_jax.data.listing import Listing
from uda_jax.data.new_images import as_pillow, list_new_images
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import ListedFiles
from uda_jax.errors import InputError
from uda_jax.files import located


class _GivenImages(ListedFiles):
    """A store in which an image that is no file is named by its position, and is read as a lossless file."""

    def __init__(self, name: str, images: Sequence[Any], shown: Range) -> None:
        super().__init__(located(name, "."))
        self.location, self._images, self._shown = name, images, shown

    def read(self, name: str) -> bytes:
        if not name.isdigit():
            return super().read(name)
        image, file = as_pillow(self._images[int(name)], int(name), self._shown), io.BytesIO()
        if image.mode.startswith(("I", "F")):
            Image.fromarray(np.asarray(image)).save(file, "TIFF")
        else:
            Image.fromarray(np.asarray(in_rgb(image))).save(file, "PNG", compress_level=0)
        return file.getvalue()

    def stamp(self, name: str) -> str | None:
        return None if name.isdigit() else super().stamp(name)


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
    files = [
        str(located(name, image)) if isinstance(image, str | os.PathLike) else str(number)
        for number, image in enumerate(images)
    ]
    return Listing(name, _GivenImages(name, images, parse_range(settings.intensity_range)), files, [None] * len(files))
