"""TIFF files with their bands in any layout, and the same images as arrays, Pillow images and `.npz` files."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

import uda_jax
from tests.support import assert_same_images_and_labels, load_domains, read_predictions
from uda_jax import InputError
from uda_jax.data.decode import decode
from uda_jax.data.feature_files import is_feature_file
from uda_jax.data.given import decoded_as_given, list_given
from uda_jax.data.pixels import prepare
from uda_jax.data.resizing import Resizing
from uda_jax.data.settings import DataSettings
from uda_jax.main import main

BANDS = np.random.default_rng(0).integers(0, 256, (16, 16, 13), np.uint8)
RGB, GREY, PLANES = BANDS[..., :3], BANDS[..., [0, 0, 0]], np.moveaxis(BANDS, 2, 0)


def tiff(*arrays, imagej=False, ome=None, byteorder=None, **options):
    with tifffile.TiffWriter(file := io.BytesIO(), imagej=imagej, ome=ome, byteorder=byteorder) as writer:
        for array in arrays:
            writer.write(array, **options)
    return file.getvalue()


def by_pillow(image, **options):
    image.save(file := io.BytesIO(), "TIFF", **options)
    return file.getvalue()


SEPARATE = {"photometric": "minisblack", "planarconfig": "separate"}
TOGETHER = {"photometric": "minisblack", "planarconfig": "contig"}
PALETTE = Image.fromarray(RGB).quantize(256)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (tiff(PLANES[:3], imagej=True, metadata={"axes": "CYX"}), RGB),
        (tiff(PLANES[None, None, :3], ome=True, photometric="minisblack", metadata={"axes": "TZCYX"}), RGB),
        (tiff(PLANES[:3], compression="lzw", **SEPARATE), RGB),
        (tiff(RGB * np.uint16(257), tile=(16, 16), byteorder=">", **TOGETHER), RGB),
        (tiff(PLANES[:2], imagej=True, metadata={"axes": "CYX"}), RGB * [1, 1, 0]),
        (tiff(RGB, RGB[::2, ::2]), RGB),  # The second image is a preview.
        (tiff(255 - PLANES[0], photometric="miniswhite"), GREY),
        (tiff((255 - PLANES[0]) * np.uint16(257), photometric="miniswhite"), GREY),
        (tiff(PLANES[0] < 99, photometric="miniswhite"), (GREY >= 99) * 255),
        (tiff(np.dstack([RGB, 0 * PLANES[0]]), extrasamples=["unassalpha"]), 0 * RGB + 255),
        (tiff(np.dstack([0 * RGB, PLANES[0]]), extrasamples=["assocalpha"]), 255 - GREY),
        (tiff(np.rot90(RGB), extratags=[(274, "H", 1, 6)]), RGB),
        (by_pillow(PALETTE), np.array(PALETTE.convert("RGB"))),
        (by_pillow(Image.fromarray(RGB).convert("CMYK")), RGB),
    ],
    ids=lambda value: "",
)
def test_a_tiff_file_is_read_by_its_axes(content, expected):
    np.testing.assert_array_equal(decode(content, Resizing(16)), expected)


@pytest.mark.parametrize(
    "content",
    [
        tiff(BANDS, **TOGETHER),
        tiff(PLANES, **SEPARATE),
        tiff(PLANES, imagej=True, metadata={"axes": "CYX"}),
        tiff(PLANES[:4], imagej=True, metadata={"axes": "ZYX"}),
        tiff(BANDS),
        tiff(*PLANES[:4]),
        tiff(BANDS[..., :4], photometric="rgb", extrasamples=["unspecified"]),
    ],
    ids=lambda value: "",
)
def test_more_bands_need_a_choice_which_leaves_photos_alone(folders, content):
    (folders[1] / "red" / "tile.tif").write_bytes(content)
    with pytest.raises(InputError, match=r"tile.tif: it has \d+ (bands|pages). Set data.bands"):
        load_domains(*folders)
    with pytest.raises(InputError, match=r"has only \d+ bands, but data.bands names band 14"):
        load_domains(*folders, bands="14")
    for text, chosen in (("4,3,2", [3, 2, 1]), (" 3, 2, 1", [2, 1, 0]), ("2", [1, 1, 1])):
        domains = load_domains(*folders, bands=text, image_size=16)
        row = [path.endswith("tile.tif") for path in domains.target.paths].index(True)
        np.testing.assert_array_equal(domains.target.pixels[row], BANDS[..., chosen])
        assert_same_images_and_labels(domains.source, load_domains(folders[0], folders[0], image_size=16).source)


def test_only_the_chosen_bands_decide_the_range(folders):
    (folders[1] / "red" / "tile.tif").write_bytes(tiff(BANDS * np.array([257, *[16] * 12], np.uint16), **TOGETHER))
    assert len(load_domains(*folders, bands="1").target.paths) == 40
    with pytest.raises(InputError, match=r"data.intensity_range"):
        load_domains(*folders, bands="4,3,2")


def test_a_stack_of_slices_with_channels_is_refused():
    with pytest.raises(ValueError, match="stack of 4 × 3 planes"):
        decode(
            tiff(PLANES[:12].reshape(4, 3, 16, 16), imagej=True, metadata={"axes": "ZCYX"}), Resizing(16), bands=(1,)
        )


@pytest.mark.parametrize("text", ["0,1,2", "4,3", "red", "1,2,3,4", "-1"])
def test_a_wrong_choice_is_refused(folders, text):
    with pytest.raises(InputError, match="such as 4,3,2"):
        load_domains(*folders, bands=text)


@pytest.fixture(params=["to fit", "to predict"])
def given(request):
    def pixels_of(image, **keys):
        settings = DataSettings(image_size=16, crop="none", **keys)
        if request.param == "to predict":
            return next(decoded_as_given(iter([image]), settings))[1]
        return prepare([list_given("X", [image], settings)], settings)[0].pixels[0]

    return pixels_of


def test_arrays_and_pillow_images_get_the_checks_of_files(given, tmp_path):
    twelve_bits = PLANES[0] * np.uint16(16)
    (tmp_path / "deep.tif").write_bytes(tiff(RGB * np.uint16(16)))
    for image in (twelve_bits, Image.fromarray(twelve_bits), Image.open(tmp_path / "deep.tif"), tmp_path / "deep.tif"):
        with pytest.raises(InputError, match=r"data.intensity_range"):
            given(image)
        np.testing.assert_array_equal(given(image, intensity_range="0,4080")[..., 0], PLANES[0])
    np.testing.assert_array_equal(given(RGB * np.uint16(257)), RGB)
    with pytest.raises(InputError, match=r"13 bands. Set data.bands"):
        given(BANDS)
    np.testing.assert_array_equal(given(BANDS, bands="4,3,2"), BANDS[..., [3, 2, 1]])
    with pytest.raises(InputError, match="must be the last axis"):
        given(PLANES, bands="4,3,2")


def test_a_tiff_file_that_pillow_has_opened_keeps_its_channels_and_its_changes(given, tmp_path):
    (tmp_path / "cells.tif").write_bytes(content := tiff(PLANES[:3], imagej=True, metadata={"axes": "CYX"}))
    (loaded := Image.open(tmp_path / "cells.tif")).load()
    for image in (Image.open(io.BytesIO(content)), loaded):
        np.testing.assert_array_equal(given(image), RGB)
    (tmp_path / "photo.tif").write_bytes(tiff(RGB))
    (painted := Image.open(tmp_path / "photo.tif")).paste("black", (0, 0, 16, 16))
    assert not given(painted).any()


@pytest.fixture
def arrays(folders):
    """The target's images and labels."""
    files = sorted(folders[1].glob("*/*"))
    return np.stack([Image.open(file) for file in files]), np.array([file.parent.name for file in files])


def contents_of(domain):
    return sorted((row.tobytes(), label) for row, label in zip(domain.pixels[:], domain.labels, strict=True))


def test_images_in_an_array_equal_their_files(arrays, folders, tmp_path):
    (images, labels), expected = arrays, contents_of(load_domains(*folders).target)
    np.savez(tmp_path / "one.npz", images=images, labels=labels[:, None])
    np.savez_compressed(tmp_path / "keras.npz", x_test=images[:5], y_test=labels[-5:], x_train=images, y_train=labels)
    np.save(tmp_path / "X_a.npy", images)
    np.save(tmp_path / "y_a.npy", labels)
    for name in ("one.npz", "keras.npz", "X_a.npy"):
        assert not is_feature_file(tmp_path / name)
        assert contents_of(load_domains(tmp_path / name, folders[1]).source) == expected
    keras = tmp_path / "keras.npz"
    domains = load_domains(folders[0], keras, target_rows="split=test", target_test=str(keras))
    assert list(domains.target.labels) == list(domains.test.labels) == ["red"] * 5


def test_arrays_of_images_that_cannot_be_used_are_explained(arrays, folders, tmp_path):
    images, labels = arrays
    for content, message in (
        ({"a": images, "b": images}, "data.source_rows=array=a"),
        ({"images": images}, "not every image"),
        ({"images": images, "labels": labels[1:]}, "39 rows"),
        ({"images": images / 255, "labels": labels}, "Give uint8"),
    ):
        np.savez(tmp_path / "a.npz", **content)
        with pytest.raises(InputError, match=message):
            load_domains(tmp_path / "a.npz", folders[1])


@pytest.mark.full
def test_a_model_and_its_export_keep_their_bands(arrays, make_config, tmp_path):
    images, labels = arrays
    tiles = np.concatenate([0 * images[..., :1], images[..., ::-1], 0 * images], axis=-1)
    np.savez(tmp_path / "tiles.npz", images=tiles, labels=labels)
    changes = {"data__bands": "4,3,2", "model__freeze_backbone": True, "train__steps": 40}
    result = uda_jax.train_and_evaluate(
        make_config(data__target=str(tmp_path / "tiles.npz"), **changes), tmp_path / "run"
    )
    assert result["accuracy"]["last"] == 1
    assert uda_jax.load(tmp_path / "run").predict(tiles).labels == list(labels)
    assert main(["export", str(tmp_path / "run")]) == 0
    flags = [f"--input={tmp_path / 'tiles.npz'}", f"--output={tmp_path / 'new'}", "--config.train.report=False"]
    assert main(["adapt", f"--workdir={tmp_path / 'run/export'}", *flags, "--config.train.steps=100"]) == 0
    assert all(
        row["label"] == labels[int(row["path"].rpartition("/")[2])] for row in read_predictions(tmp_path / "new")
    )
