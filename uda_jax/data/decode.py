"""Decodes an image file's bytes into square RGB pixels."""

import contextlib
import io
import threading

import numpy as np
from PIL import ExifTags, Image, ImageOps

from uda_jax.data import tiff
from uda_jax.data.bands import Bands, Raster
from uda_jax.data.intensities import Range, in_eight_bits
from uda_jax.data.resizing import Resizing, squared

EXTENSIONS = frozenset(
    {
        ".avif",
        ".bmp",
        ".gif",
        ".heic",
        ".heif",
        ".jfif",
        ".jpeg",
        ".jpg",
        ".pgm",
        ".png",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    }
)
MAX_PIXELS = 178_000_000  # Just under the size at which Pillow refuses an image.
TOO_LARGE = f"above the limit of {MAX_PIXELS // 10**6} million pixels"
# Only these decoders are used, whatever a file's extension is, because some of Pillow's other decoders start programs.
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
# Decoding needs several copies of the image at 4 bytes a pixel. A huge image on every core could use up the memory.
_HUGE_PIXELS, _ONE_HUGE_IMAGE_AT_A_TIME = 30_000_000, threading.Lock()


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in EXTENSIONS


def decode(encoded: bytes, resizing: Resizing, shown: Range = None, bands: Bands = ()) -> np.ndarray:
    """Returns the image as uint8 `[side, side, 3]`, turned upright as an image viewer would show it.

    `shown` holds the values that mean black and white if the image has more than 8 bits. `bands` apply to a TIFF file.
    """
    image = None if encoded.startswith(tiff.SIGNATURES) else _header(encoded)
    if image is not None:
        # A JPEG decodes faster at a half, a quarter or an eighth of its size. Keep enough pixels to resize it smoothly.
        image.draft(None, (max(2 * resizing.side, 512),) * 2)
    pixels = tiff.count_values(encoded) // 3 if image is None else image.width * image.height
    with _ONE_HUGE_IMAGE_AT_A_TIME if pixels > _HUGE_PIXELS else contextlib.nullcontext():
        image = _opened(encoded, image, shown, bands)
        turn_upright(image)
        return np.asarray(squared(in_rgb(image, shown), resizing))


def turn_upright(image: Image.Image) -> None:
    image.load()
    with contextlib.suppress(Exception):  # A damaged EXIF block raises many types, but says nothing of the pixels.
        ImageOps.exif_transpose(image, in_place=True)


def deep_values(encoded: bytes, bands: Bands = ()) -> np.ndarray | None:
    """The values to show of an image that is not in uint8, or None for any other image."""
    if encoded.startswith(tiff.SIGNATURES):
        raster = tiff.read_tiff(encoded, MAX_PIXELS)
        values = None if raster is None else raster.shown(bands)[0]
        return None if values is None or values.dtype == np.uint8 else values
    image = _header(encoded)
    if is_cut_to_eight_bits(image, encoded):
        return _deep_png(encoded).values
    return np.asarray(image) if image.mode.startswith(("I", "F")) else None


def as_rgb_file(encoded: bytes) -> bytes:
    """Returns an RGB JPEG or PNG file unchanged, and converts any other image to an RGB PNG file of the same size."""
    image = _opened(encoded, None if encoded.startswith(tiff.SIGNATURES) else _header(encoded), None, ())
    if image.mode == "RGB" and image.format in ("JPEG", "MPO", "PNG") and not image.has_transparency_data:
        return encoded
    in_rgb(image).save(converted := io.BytesIO(), "PNG")
    return converted.getvalue()


def is_cut_to_eight_bits(image: Image.Image, encoded: bytes) -> bool:
    """Pillow keeps only the upper 8 bits of a PNG file with several channels."""
    return image.format == "PNG" and encoded[24] > 8 and image.mode in ("RGB", "RGBA", "LA")


def in_rgb(image: Image.Image, shown: Range = None) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip 16-bit and floating-point grey values.
        image = Image.fromarray(in_eight_bits(np.asarray(image), shown))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _header(encoded: bytes) -> Image.Image:
    formats: tuple[str, ...] = _FORMATS
    if encoded[4:8] == b"ftyp":  # Both AVIF and HEIC begin like this.
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats += ("HEIF",)
    try:
        image = Image.open(io.BytesIO(encoded), formats=formats)
    except Image.UnidentifiedImageError:
        raise ValueError("not an image") from None
    except Image.DecompressionBombError:
        raise ValueError(TOO_LARGE) from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(TOO_LARGE)
    return image


def _opened(encoded: bytes, header: Image.Image | None, shown: Range, bands: Bands) -> Image.Image:
    """A TIFF file has no `header`. Without `shown`, Pillow's way of cutting 16 bits to 8 is the right one."""
    if header is None:
        raster = tiff.read_tiff(encoded, MAX_PIXELS)
        return _header(encoded) if raster is None else _as_pillow(raster, shown, bands)
    if not (shown and is_cut_to_eight_bits(header, encoded)):
        return header
    raster = _deep_png(encoded)
    with contextlib.suppress(Exception):
        raster = raster._replace(orientation=header.getexif()[ExifTags.Base.Orientation])
    return _as_pillow(raster, shown, ())


def _deep_png(encoded: bytes) -> Raster:
    import imagecodecs  # It is slow to import, and seldom needed.

    values = imagecodecs.png_decode(encoded)
    return Raster(values[..., :3] if values.shape[2] > 2 else values[..., :1])


def _as_pillow(raster: Raster, shown: Range, bands: Bands) -> Image.Image:
    """Two bands are shown as red and green."""
    values, alpha = raster.shown(bands)
    if values.dtype != np.uint8:
        # If the values have a range of their own, nothing says which value of the opacity means opaque.
        values, alpha = in_eight_bits(values, shown), None if shown or alpha is None else in_eight_bits(alpha, None)
    values = 255 - values if raster.is_inverted else values
    planes = [Image.fromarray(values[..., band]) for band in range(values.shape[2])]
    planes = planes * 3 if len(planes) == 1 else [*planes, Image.new("L", planes[0].size)][:3]
    if alpha is None:
        image = Image.merge("RGB", planes)
    else:
        image = Image.merge("RGBa" if raster.is_premultiplied else "RGBA", [*planes, Image.fromarray(alpha)])
    image.getexif()[ExifTags.Base.Orientation] = raster.orientation
    return image
