"""Images with more than 8 bits."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.support import load_domains
from uda_jax import InputError
from uda_jax.data.decode import decode
from uda_jax.data.resizing import Resizing

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)


def as_tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, photometric="rgb" if values.ndim == 3 else None, **options)
    return file.getvalue()


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]], ids=["rgb", "grey"])
@pytest.mark.parametrize(
    ("dtype", "low", "step", "encode"),
    [
        ("u2", 0, 16, imagecodecs.png_encode),
        ("u2", 0, 16, as_tiff),
        ("i2", -1000, 8, as_tiff),
        ("i4", -5, 1000, lambda values: as_tiff(values, compression="lzw")),
        ("u4", 0, 2**24, as_tiff),
        ("f4", -40, 0.5, lambda values: as_tiff(values, byteorder=">")),
        ("f8", 0, 1e-6, as_tiff),
    ],
)
def test_any_range_is_read_once_it_is_stated_and_is_asked_for_before(folders, pixels, dtype, low, step, encode):
    content = bytes(encode(np.ascontiguousarray(low + step * pixels.astype(float), dtype)))
    (folders[1] / "red" / "deep.tif").write_bytes(content)
    with pytest.raises(InputError, match=r"images with values from .*Set data.intensity_range"):
        load_domains(*folders, skip_unreadable=True)
    target = load_domains(*folders, intensity_range=f"{low}, {low + 255 * step}").target
    found = target.pixels[[path.endswith("deep.tif") for path in target.paths].index(True)]
    np.testing.assert_array_equal(found, np.broadcast_to(np.atleast_3d(pixels), (8, 8, 3)))


def test_the_usual_ranges_need_no_key_and_nan_is_black():
    np.testing.assert_array_equal(decode(imagecodecs.png_encode(PIXELS * np.uint16(257)), Resizing(8)), PIXELS)
    values = np.where(PIXELS < 9, np.nan, PIXELS / 255).astype(np.float32)
    planes = as_tiff(np.moveaxis(values, 2, 0), planarconfig="separate")
    np.testing.assert_array_equal(decode(planes, Resizing(8)), PIXELS * (PIXELS >= 9))


@pytest.mark.parametrize("text", ["4095", "5,1", "0,nan", "a,b"])
def test_a_wrong_range_is_refused(folders, text):
    with pytest.raises(InputError, match="such as 0,4095"):
        load_domains(*folders, intensity_range=text)


@pytest.mark.parametrize("file_format", ["PNG", "WEBP", "JPEG"])
@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_damaged_exif_block_changes_nothing(file_format, exif):
    files = io.BytesIO(), io.BytesIO()
    for file, block in zip(files, (exif, b""), strict=True):
        Image.fromarray(PIXELS).save(file, file_format, exif=block)
    np.testing.assert_array_equal(*(decode(file.getvalue(), Resizing(8)) for file in files))
