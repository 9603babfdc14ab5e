"""From an image file's bytes to square RGB pixels."""

import io

import numpy as np
from PIL import Image, ImageOps

EXTENSIONS = frozenset({".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
# Whatever its name says, a file is read by these decoders only. Some of Pillow's others start programs.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")


def decode(encoded: bytes, side: int) -> np.ndarray:
    """The image as a viewer shows it, squashed to `[side, side, 3]`, in uint8."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded), formats=_FORMATS))
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        image = Image.fromarray((np.clip(np.asarray(image), 0, 2**16 - 1) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR))
