import shutil
import socket

import numpy as np
import pytest
import tensorflow_datasets as tfds

from tests.support import CLASSES, OFFICE31, needs_office31, write_class_folders
from uda_jax import InputError
from uda_jax.data._datasets import DataSettings, load_domains


def office31(root, source="amazon", target="webcam", image_size=14):
    return load_domains(DataSettings("office31", str(root), source, target, image_size))[:2]


@pytest.fixture
def stand_in(tmp_path):
    """Both of the layouts in which Office-31 circulates."""
    write_class_folders(tmp_path / "office" / "amazon" / "images", per_class=3, seed=0, suffix=".jpg")
    write_class_folders(tmp_path / "office" / "Webcam", per_class=2, seed=1, suffix=".jpg")
    return tmp_path / "office"


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("preparing a local dataset looked for a host")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


def test_office31_through_tfds_equals_its_folders_read_directly(stand_in, tmp_path, caplog, capsys):
    through_tfds = office31(stand_in)
    assert "has 9 images in 3 classes, where Office-31's amazon has 2817 in 31" in caplog.text
    assert not capsys.readouterr().out

    (prepared,) = (tmp_path / "cache").glob("*/tfds/*/office31/amazon/1.0.0")
    builder = tfds.builder_from_directory(prepared)
    assert builder.info.features["label"].names == list(CLASSES)
    assert builder.info.splits["train"].num_examples == 9

    shutil.rmtree(tmp_path / "cache")
    direct = load_domains(DataSettings("custom", "", str(stand_in / "amazon"), str(stand_in / "Webcam"), 14))[:2]
    for one, other in zip(through_tfds, direct, strict=True):
        np.testing.assert_array_equal(one.pixels, other.pixels)
        assert (one.labels, one.paths) == (other.labels, other.paths)


def test_an_unreadable_office31_image_is_named(stand_in):
    (stand_in / "Webcam" / "red" / "bad.jpg").write_text("no image")
    with pytest.raises(InputError, match=r"bad.jpg: not an image"):
        office31(stand_in)


def test_an_unknown_domain_names_the_nearest(stand_in):
    with pytest.raises(InputError, match=r"data.target.*'webcm'. Did you mean 'webcam'"):
        office31(stand_in, target="webcm")


def test_a_missing_copy_or_domain_says_what_to_set(stand_in):
    for root, problem in [("", "is not set"), (stand_in / "no", "there is no folder"), (stand_in, "no folder named")]:
        with pytest.raises(InputError, match=f"{problem}.*Set data.root"):
            office31(root, source="dslr")


@needs_office31
def test_the_real_office31_has_its_published_counts(caplog):
    amazon, webcam = office31(OFFICE31)
    assert (len(amazon.pixels), len(webcam.pixels)) == (2817, 795)
    assert len(set(amazon.labels)) == 31
    assert set(amazon.labels) == set(webcam.labels)
    assert "Do not compare" not in caplog.text


def test_the_quickstarts_domains_split_scikit_learns_digits():
    plain, tinted, _ = load_domains(DataSettings("tinted_digits", "", "plain", "tinted", 16, "none"))
    assert len(plain.pixels) + len(tinted.pixels) == 1797
    assert set(plain.labels) == set(tinted.labels) == set("0123456789")
    assert not np.ptp(plain.pixels, axis=-1).any()
    assert np.ptp(tinted.pixels, axis=-1).mean() > 20
    assert set(tinted.paths) == {f"tinted/train/{index}" for index in range(898)}
