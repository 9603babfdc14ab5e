"""Decodes an image file's bytes into square RGB pixels."""

import contextlib
import io
import threading
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from uda_jax.data.intensities import Range, in_eight_bits, read_deep

EXTENSIONS = frozenset({".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
MAX_PIXELS = 178_000_000  # Just under the size at which Pillow refuses an image.
# Only these decoders are used, whatever a file's extension is, because some of Pillow's other decoders start programs.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
# Decoding needs several copies of the image at 4 bytes a pixel. A huge image on every core could use up the memory.
_HUGE_PIXELS, _ONE_HUGE_IMAGE_AT_A_TIME = 30_000_000, threading.Lock()
_TIFF = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_TOO_LARGE = f"above the limit of {MAX_PIXELS // 10**6} million pixels"


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in EXTENSIONS


def decode(encoded: bytes, side: int, resize: str = "squash", shown: Range = None) -> np.ndarray:
    """Returns the image as uint8 `[side, side, 3]`, turned upright as an image viewer would show it.

    `shown` holds the values that mean black and white if the image has more than 8 bits.
    """
    image = _opened(encoded, shown)
    # A JPEG decodes faster at a half, a quarter or an eighth of its size. Keep enough pixels to resize it smoothly.
    image.draft(None, (max(2 * side, 512),) * 2)
    with _ONE_HUGE_IMAGE_AT_A_TIME if image.width * image.height > _HUGE_PIXELS else contextlib.nullcontext():
        turn_upright(image)
        return squared(image, side, resize, shown)


def turn_upright(image: Image.Image) -> None:
    image.load()
    with contextlib.suppress(Exception):  # A damaged EXIF block raises many types, but says nothing of the pixels.
        ImageOps.exif_transpose(image, in_place=True)


def squared(image: Image.Image, side: int, resize: str, shown: Range = None) -> np.ndarray:
    return np.asarray(_square(in_rgb(image, shown), side, resize))


def deep_values(encoded: bytes) -> np.ndarray | None:
    """The values of an image with more than 8 bits in a channel, or None for any other image."""
    image = _header(encoded)
    if image is None or _is_cut_to_eight_bits(image, encoded):
        return read_deep(encoded, MAX_PIXELS)
    return np.asarray(image) if image.mode.startswith(("I", "F")) else None


def as_rgb_file(encoded: bytes) -> bytes:
    """Returns an RGB JPEG or PNG file unchanged, and converts any other image to an RGB PNG file of the same size."""
    image = _opened(encoded)
    if image.mode == "RGB" and image.format in ("JPEG", "MPO", "PNG") and not image.has_transparency_data:
        return encoded
    in_rgb(image).save(converted := io.BytesIO(), "PNG")
    return converted.getvalue()


def _opened(encoded: bytes, shown: Range = None) -> Image.Image:
    """Without `shown`, Pillow's way of cutting 16 bits to 8 is the right one."""
    image = _header(encoded)
    if image is not None and not (shown and _is_cut_to_eight_bits(image, encoded)):
        return image
    values = read_deep(encoded, MAX_PIXELS)
    # A second or a fourth channel is taken for opacity, which has no such range.
    values = values if values.ndim == 2 else values[..., :3] if values.shape[2] > 2 else values[..., 0]
    converted = Image.fromarray(values if values.dtype == np.uint8 else in_eight_bits(values, shown))
    with contextlib.suppress(Exception):
        converted.getexif()[ExifTags.Base.Orientation] = image.getexif()[ExifTags.Base.Orientation]  # type: ignore[union-attr]
    return converted


def _header(encoded: bytes) -> Image.Image | None:
    """It is None for a TIFF file of a kind that Pillow does not know."""
    try:
        image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        if encoded.startswith(_TIFF):
            return None
        raise ValueError("not an image") from None
    except Image.DecompressionBombError:
        raise ValueError(_TOO_LARGE) from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    # Pillow takes unsigned 32-bit values for signed ones.
    return None if image.mode == "I" and max(_bits(image, encoded)) > 16 else image


def _bits(image: Any, encoded: bytes) -> tuple[int, ...]:
    return image.tag_v2.get(258, (1,)) if image.format == "TIFF" else (encoded[24] if image.format == "PNG" else 8,)


def _is_cut_to_eight_bits(image: Image.Image, encoded: bytes) -> bool:
    return max(_bits(image, encoded)) > 8 and image.mode in ("RGB", "RGBA", "LA")


def in_rgb(image: Image.Image, shown: Range = None) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip 16-bit and floating-point grey values.
        image = Image.fromarray(in_eight_bits(np.asarray(image), shown))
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
