import io

import numpy as np
import pytest
from PIL import Image

from uda_jax.data._decode import decode


def encoded(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "colour", "file_format", "expected"),
    [
        ("RGB", (200, 100, 50), "JPEG", (200, 100, 50)),
        ("RGB", (200, 100, 50), "GIF", (200, 100, 50)),
        ("RGB", (200, 100, 50), "WEBP", (200, 100, 50)),
        ("L", 90, "BMP", (90, 90, 90)),
        ("I;16", 90 * 257, "PNG", (90, 90, 90)),
        ("I;16", 90 * 257, "TIFF", (90, 90, 90)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (0, 0, 255, 128), "PNG", (127, 127, 255)),
    ],
)
def test_every_kind_of_image_becomes_the_rgb_that_a_viewer_shows(mode, colour, file_format, expected):
    pixels = decode(encoded(Image.new(mode, (30, 20), colour), file_format), 8)
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, (8, 8, 3)), atol=3)


def test_a_photo_is_turned_upright():
    upright = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # To view it, turn it clockwise.
    np.testing.assert_array_equal(decode(encoded(Image.fromarray(np.rot90(upright)), "PNG", exif=exif), 8), upright)
