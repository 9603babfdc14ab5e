"""Decodes an image file's bytes into square RGB pixels."""

import contextlib
import io
import os
import threading

import numpy as np
from PIL import Image, ImageOps

EXTENSIONS = frozenset({".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
MAX_PIXELS = 178_000_000  # Just under the size at which Pillow refuses an image.
# Only these decoders are used, whatever a file's extension is, because some of Pillow's other decoders start programs.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
# Decoding needs several copies of the image at 4 bytes a pixel. A huge image on every core could use up the memory.
_HUGE_PIXELS, _ONE_HUGE_IMAGE_AT_A_TIME = 30_000_000, threading.Lock()
_TOO_LARGE = f"above the limit of {MAX_PIXELS // 10**6} million pixels"


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in EXTENSIONS


def decode(encoded: bytes, side: int, resize: str = "squash") -> np.ndarray:
    """Returns the image as uint8 `[side, side, 3]`, turned upright as an image viewer would show it."""
    image = _opened(encoded)
    # A JPEG decodes faster at a half, a quarter or an eighth of its size. Keep enough pixels to resize it smoothly.
    image.draft(None, (max(2 * side, 512),) * 2)
    with _ONE_HUGE_IMAGE_AT_A_TIME if image.width * image.height > _HUGE_PIXELS else contextlib.nullcontext():
        ImageOps.exif_transpose(image, in_place=True)
        return squared(image, side, resize)


def squared(image: Image.Image, side: int, resize: str) -> np.ndarray:
    return np.asarray(_square(in_rgb(image), side, resize))


def as_rgb_file(encoded: bytes) -> bytes:
    """Returns an RGB JPEG or PNG file unchanged, and converts any other image to an RGB PNG file of the same size."""
    image = _opened(encoded)
    if image.mode == "RGB" and image.format in ("JPEG", "MPO", "PNG") and not image.has_transparency_data:
        return encoded
    in_rgb(image).save(converted := io.BytesIO(), "PNG")
    return converted.getvalue()


def _opened(encoded: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError("not an image") from None
    except Image.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    return image


def in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip 16-bit and floating-point grey values.
        values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not all between 0 and {white}")
        image = Image.fromarray((np.rint(values * 255) if white == 1 else values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _square(image: Image.Image, side: int, resize: str) -> Image.Image:
    if resize == "squash":
        return image.resize((side, side), Image.Resampling.BILINEAR)
    if resize == "crop":
        return ImageOps.fit(image, (side, side), Image.Resampling.BILINEAR)
    width, height = (max(1, round(length * side / max(image.size))) for length in image.size)
    square = Image.new("RGB", (side, side))
    square.paste(image.resize((width, height), Image.Resampling.BILINEAR), ((side - width) // 2, (side - height) // 2))
    return square
