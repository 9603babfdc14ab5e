import io

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from uda_jax.data.decode import decode
from uda_jax.data.resizing import Resizing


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
        ("F", 90 / 255, "TIFF", (90, 90, 90)),
        ("1", 1, "TIFF", (255, 255, 255)),
        ("LA", (0, 0), "PNG", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("RGBA", (0, 0, 255, 128), "PNG", (127, 127, 255)),
    ],
)
def test_every_kind_of_image_becomes_the_rgb_that_a_viewer_shows(mode, colour, file_format, expected):
    pixels = decode(encoded(Image.new(mode, (30, 20), colour), file_format), Resizing(8))
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, (8, 8, 3)), atol=3)


def test_a_photo_is_turned_upright():
    upright = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # To view it, turn it clockwise.
    np.testing.assert_array_equal(
        decode(encoded(Image.fromarray(np.rot90(upright)), "PNG", exif=exif), Resizing(8)), upright
    )


def test_a_palettes_transparent_colour_becomes_white():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([255, 0, 0, 0, 0, 0])
    assert np.all(decode(encoded(image, "PNG", transparency=1), Resizing(8)) == 255)


def test_values_that_have_no_shade_of_grey_are_refused():
    with pytest.raises(ValueError, match="not all between 0 and 1"):
        decode(encoded(Image.new("F", (4, 4), 300.0), "TIFF"), Resizing(8))


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    ("resize", "top_row", "middle_row"),
    [("squash", "RRRGGGGGGBBB", "RRRGGGGGGBBB"), ("crop", "G" * 12, "G" * 12), ("pad", "." * 12, "RRRGGGGGGBBB")],
)
def test_a_wide_image_is_squashed_cropped_or_padded(resize, top_row, middle_row, turned):
    stripes = np.repeat(np.eye(3, dtype=np.uint8) * 255, [30, 60, 30], axis=0)[None].repeat(60, axis=0)
    exif = Image.Exif()
    exif[0x0112] = 6 if turned else 1
    pixels = decode(encoded(Image.fromarray(np.rot90(stripes, turned)), "PNG", exif=exif), Resizing(12, resize))
    rows = ["".join("RGB"[pixel.argmax()] if pixel.any() else "." for pixel in row) for row in pixels]
    assert (rows[2], rows[3], rows[8], rows[9]) == (top_row, middle_row, middle_row, top_row)


@pytest.mark.parametrize("resize", ["squash", "crop", "pad"])
@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (1, 5000)])
def test_any_shape_can_be_resized(resize, size):
    assert decode(encoded(Image.new("L", size, 200), "PNG"), Resizing(8, resize))[3, 3].tolist() == [200] * 3


def test_a_large_jpeg_is_decoded_at_a_reduced_size_with_nearly_the_same_result(monkeypatch):
    photo = encoded(Image.fromarray(load_sample_images().images[0]).resize((4800, 3200)), "JPEG")
    expected = np.asarray(Image.open(io.BytesIO(photo)).resize((256, 256), Image.BILINEAR))
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda image, *rest: sizes.append(image.size) or resize(image, *rest))
    assert np.abs(decode(photo, Resizing(256)) / 1 - expected).mean() < 1
    assert sizes == [(1200, 800)]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(17_801, 10_000), (60_000, 60_000)])
def test_an_image_above_the_pixel_limit_is_refused_from_its_header(size):
    header = b"P5 %d %d 255\n" % size  # With no pixels after it, decoding would fail in another way.
    with pytest.raises(ValueError, match="above the limit of 178 million pixels"):
        decode(header, Resizing(8))


@pytest.mark.parametrize("file_format", ["AVIF", "HEIF"])
def test_photos_from_the_web_and_from_phones_are_read_upright(file_format):
    pillow_heif.register_heif_opener()
    upright = np.array(Image.fromarray(load_sample_images().images[0]).resize((64, 64)))
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encoded(Image.fromarray(np.rot90(upright)), file_format, exif=exif.tobytes(), quality=100)
    assert np.abs(decode(file, Resizing(64)) / 1 - upright).mean() < 4
