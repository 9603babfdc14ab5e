"""Arrays and Pillow images are read as lossless files, so that they get the checks and the decoding that files get."""

import contextlib
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from uda_jax.data.decode import MAX_PIXELS, TOO_LARGE, in_rgb, is_cut_to_eight_bits, turn_upright
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import ListedFiles
from uda_jax.data.tiff import as_tiff
from uda_jax.errors import InputError
from uda_jax.storage.files import located

NewImage: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray


class ImagesInMemory(ListedFiles):
    """A store in which an image that is no file is named by its position."""

    def __init__(self, name: str, images: Sequence[NewImage] | np.ndarray, settings: DataSettings) -> None:
        super().__init__(located(name, "."))
        self.location, self._images, self._settings = name, images, settings

    def read(self, name: str) -> bytes:
        return as_file(self._images[int(name)], int(name), self._settings) if name.isdigit() else super().read(name)

    def stamp(self, name: str) -> str | None:
        return None if name.isdigit() else super().stamp(name)


def as_file(image: NewImage, number: int, settings: DataSettings) -> bytes:
    """The content of a file that holds the image. `number` is its position among the inputs."""
    if isinstance(image, str | os.PathLike):
        return located("An image", image).read_bytes()
    if not isinstance(image, Image.Image):
        array = np.atleast_3d(_checked(np.asarray(image), number, settings))
        if array.dtype != np.uint8 or array.shape[2] not in (1, 3, 4) or settings.bands.strip():
            return as_tiff(array)
        image = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"Image {number} is {TOO_LARGE}. Make it smaller.")
    if original := _file_that_holds_more(image):
        return original
    if image.format == "TIFF" and getattr(image, "is_animated", False) and not image.tell():
        raise InputError(f"Image {number} is the first of several pages. Give its file, or an array of all its bands.")
    turn_upright(image := image.copy())
    if image.mode.startswith(("I", "F")):
        return as_tiff(np.atleast_3d(np.asarray(image)))
    in_rgb(image).save(file := io.BytesIO(), "PPM")
    return file.getvalue()


def _checked(array: np.ndarray, number: int, settings: DataSettings) -> np.ndarray:
    """Programs keep pixels on many scales, so types other than uint8 and uint16 need a stated range."""
    found = f"Image {number} is {array.dtype}{list(array.shape)}."
    has_scale = array.dtype in (np.uint8, np.uint16) or (array.dtype.kind in "fiu" and settings.intensity_range.strip())
    if not (has_scale and array.ndim in (2, 3) and array.size):
        raise InputError(
            f"{found} Give uint8 from 0 to 255, as [height, width] or [height, width, channels]. For other values, "
            "set data.intensity_range."
        )
    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] < min(array.shape[1:]):
        raise InputError(
            f"{found} Its channels must be the last axis, and data.bands chooses among more than three. Put several "
            "grey images in a list."
        )
    return array


def _file_that_holds_more(image: Any) -> bytes | None:
    """Pillow shows only the first page of a TIFF file, and may cut its bits. An unchanged image is read again."""
    if image.format not in ("TIFF", "PNG") or image.tell():
        return None
    with contextlib.suppress(OSError, ValueError, AttributeError):  # The file may be gone, or closed.
        encoded = Path(image.filename).read_bytes() if image.filename else image.fp.getvalue()
        original = Image.open(io.BytesIO(encoded), formats=[image.format])
        if image.format == "TIFF" or is_cut_to_eight_bits(original, encoded):
            is_unloaded = bool(image.tile)
            if is_unloaded or (original.tobytes(), original.size) == (image.tobytes(), image.size):
                return encoded
    return None
