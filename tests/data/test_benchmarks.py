"""Office-31, Office-Home and ImageCLEF-DA, on stand-ins laid out as the copies in circulation are."""

import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds

from tests.support import (
    CLASSES,
    OFFICE31,
    assert_same_images_and_labels,
    load_domains,
    needs_office31,
    write_class_folders,
)
from uda_jax import InputError
from uda_jax.data.settings import DATASETS
from uda_jax.datasets import Office31
from uda_jax.tasks.domains import domains_of

pytestmark = pytest.mark.usefixtures("no_network")


def office31(root, source="amazon", target="webcam", **settings):
    return load_domains(source, target, "office31", root, **settings)


@pytest.fixture
def stand_in(tmp_path):
    """Both of the layouts in which Office-31 circulates."""
    write_class_folders(tmp_path / "office" / "amazon" / "images", per_class=3, seed=0, suffix=".jpg")
    write_class_folders(tmp_path / "office" / "Webcam", per_class=2, seed=1, suffix=".jpg")
    return tmp_path / "office"


def test_every_dataset_has_a_loader():
    assert [name for name in DATASETS if not domains_of(name)] == ["custom", "features"]


def test_office31_through_tfds_equals_its_folders_read_directly(stand_in, tmp_path, caplog, capsys, monkeypatch):
    monkeypatch.setattr(Office31, "IMAGES_PER_SHARD", 4)
    through_tfds = office31(stand_in)
    assert "has 9 images in 3 classes, where Office-31's amazon has 2817 in 31" in caplog.text
    assert not capsys.readouterr().out

    (prepared,) = (tmp_path / "cache").glob("*/tfds/*/office31/amazon/1.0.0")
    builder = tfds.builder_from_directory(prepared)
    assert builder.info.features["label"].names == list(CLASSES)
    examples = builder.as_data_source("train")
    assert len(examples) == 9
    for example in examples:
        assert CLASSES[example["label"]] == example["path"].decode().split("/")[1]
        assert example["image"].shape == (20, 24, 3)

    direct = load_domains(stand_in / "amazon", stand_in / "Webcam")
    for role, domain in through_tfds.by_role.items():
        assert_same_images_and_labels(domain, direct.by_role[role])
        assert domain.paths == direct.by_role[role].paths


@pytest.mark.parametrize(
    "copy",
    ["official archive", "its folder", "renamed archive", "unpacked", "archive of each", "beside other datasets"],
)
def test_any_copy_of_office_home_gives_the_same_domains(tmp_path, copy, caplog):
    real_world = "RealWorld" if copy == "unpacked" else "Real World"
    top, data = tmp_path / "made" / "OfficeHomeDataset_10072016", tmp_path / "data"
    for seed, name in enumerate(["Clipart", real_world, "Art"]):
        write_class_folders(top / name, per_class=2, seed=seed, suffix=".jpg")
    expected, root = load_domains(top / "Clipart", top / real_world), data
    if copy in ("official archive", "its folder", "renamed archive"):
        archive = shutil.make_archive(data / ("x" if "renamed" in copy else top.name), "zip", top.parent, top.name)
        root = data if copy == "its folder" else archive
    elif copy == "archive of each":
        shutil.make_archive(data / "Clipart", "gztar", top, "Clipart")
        shutil.make_archive(data / "Real_World", "zip", top / real_world)
    else:
        shutil.copytree(top.parent, data if copy == "unpacked" else data / "office-home")
    if copy == "beside other datasets":
        write_class_folders(data / "domainnet" / "clipart", per_class=1, seed=9)
    domains = load_domains("Clipart", "real_world", "officehome", root)
    assert_same_images_and_labels(domains.source, expected.source)
    assert_same_images_and_labels(domains.target, expected.target)
    assert "where Office-Home's real_world has 4357 in 65" in caplog.text
    assert len(list((tmp_path / "cache").glob("*/tfds/*/officehome/*/1.0.0"))) == 2


def test_office31_is_read_from_its_official_archive(stand_in, tmp_path):
    shutil.make_archive(tmp_path / "downloads" / "domain_adaptation_images", "gztar", stand_in)
    (tmp_path / "downloads" / "unrelated.zip").write_text("not to be opened")
    assert_same_images_and_labels(office31(tmp_path / "downloads").source, office31(stand_in).source)


@pytest.mark.parametrize("copy", ["lists", "archive", "numbered folders"])
def test_imageclef_is_read_from_flat_folders_with_lists_or_from_class_folders(tmp_path, copy):
    root, names = tmp_path / "image_CLEF", {"0": "aeroplane", "2": "bird", "11": "people"}
    (root / "list").mkdir(parents=True)
    expected = {}
    for seed, domain in enumerate("ip"):
        images = list(write_class_folders(root / domain, per_class=2, seed=seed, classes=names).glob("*/*"))
        expected[domain] = [(image.name, names[image.parent.name]) for image in images]
        if copy != "numbered folders":
            lines = [f"/home/someone/{domain}/{image.name} {image.parent.name}" for image in images]
            # As in the real list of p, a file is named twice, under different classes.
            (root / "list" / f"{domain}List.txt").write_text("\r\n".join([*lines, f"{domain}/{images[0].name} 5"]))
            expected[domain].append((images[0].name, "bus"))
            for image in images:
                image.rename(root / domain / image.name)
    if copy == "archive":
        root = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "image_CLEF")
    domains = load_domains("i", "P", "imageclef", root)
    for name, domain in {"i": domains.source, "p": domains.target}.items():
        found = [(path.split("/")[-1], label) for path, label in zip(domain.paths, domain.labels, strict=True)]
        assert sorted(found) == sorted(expected[name])

    if copy == "lists":
        (root / "list" / "pList.txt").unlink()
        with pytest.raises(InputError, match=r"found no pList.txt"):
            load_domains("i", "p", "imageclef", root)


@pytest.mark.parametrize("renamed", [False, True])
def test_imageclefs_lists_beat_its_folders_unless_they_name_other_files(tmp_path, caplog, renamed):
    expected = {}
    for seed, domain in enumerate("cp"):
        folder = write_class_folders(tmp_path / "clef" / domain, per_class=2, seed=seed, classes=["251.jets", "044.x"])
        images = sorted(folder.glob("*/*"))
        shutil.copy(images[0], folder / "251.jets")  # Copies that are sorted into folders hold p's repeats twice.
        labels = zip([*images, images[0]], [2, 2, 0, 11, 5], strict=True)
        lines = [f"/data/{domain}/{'other_' * renamed}{image.name} {label}\n" for image, label in labels]
        (tmp_path / "clef" / f"{domain}List.txt").write_text("".join(lines))
        expected[domain] = (
            ["044.x"] * 2 + ["251.jets"] * 3 if renamed else ["aeroplane", "bird", "bird", "bus", "people"]
        )
    domains = load_domains("c", "p", "imageclef", tmp_path / "clef")
    assert {"c": sorted(domains.source.labels), "p": sorted(domains.target.labels)} == expected
    assert ("its folders give the labels" in caplog.text) == renamed


@pytest.mark.parametrize(
    ("dataset", "domains", "message"),
    [
        ("office31", ("amazon", "dslr"), "domain_adaptation_images.tar.gz from https://"),
        ("officehome", ("art", "product"), "https://.* OfficeHomeDataset_10072016.zip"),
        ("imageclef", ("c", "i"), "https://www.imageclef.org"),
    ],
)
def test_a_missing_copy_or_domain_says_what_to_fetch_and_where_to_put_it(stand_in, dataset, domains, message):
    for root, problem in [("", "is not set"), (stand_in / "no", "there is no folder"), (stand_in, "has no folder")]:
        with pytest.raises(InputError, match=f"{problem}.*{message}.*Set data.root to"):
            load_domains(*domains, dataset, root)


def test_two_copies_are_not_guessed_between(stand_in, tmp_path):
    for name in ("old", "new"):
        shutil.copytree(stand_in, tmp_path / "data" / name)
    with pytest.raises(InputError, match=r"several copies of amazon: .*new/amazon, .*old/amazon"):
        office31(tmp_path / "data")


def test_an_unreadable_image_is_named_or_skipped(stand_in):
    (stand_in / "Webcam" / "red" / "bad.jpg").write_text("no image")
    (stand_in / "Webcam" / "red" / "gone.jpg").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"(?s)bad.jpg: not an image.*gone.jpg"):
        office31(stand_in)
    assert len(office31(stand_in, skip_unreadable=True).target.paths) == 6


def test_settings_that_do_not_fit_a_benchmark_are_explained(stand_in):
    with pytest.raises(InputError, match=r"data.target.*'webcm'. Did you mean 'webcam'"):
        office31(stand_in, target="webcm")
    with pytest.raises(InputError, match=r"data.target_test is for your own data"):
        office31(stand_in, target_test="dslr")


@needs_office31
@pytest.mark.full
def test_the_real_office31_has_its_published_counts(caplog):
    domains = office31(OFFICE31, "amazon,dslr")
    assert [len(domain.paths) for domain in domains.by_role.values()] == [2817, 498, 795]
    assert len(domains.classes) == 31
    assert set(domains.source.labels) == set(domains.target.labels)
    assert not caplog.text


def test_the_quickstarts_domains_split_scikit_learns_digits():
    plain, tinted = load_domains("plain", "tinted", "tinted_digits", image_size=16).by_role.values()
    assert len(plain.pixels) + len(tinted.pixels) == 1797
    assert set(plain.labels) == set(tinted.labels) == set("0123456789")
    assert not np.ptp(plain.pixels[:], axis=-1).any()
    assert np.ptp(tinted.pixels[:], axis=-1).mean() > 20
    assert set(tinted.paths) == {f"tinted/train/{index}" for index in range(898)}


def test_a_large_split_is_read_from_its_records_and_a_damaged_image_is_still_found_first(
    stand_in, tmp_path, monkeypatch
):
    monkeypatch.setattr(Office31, "IMAGES_PER_SHARD", 4)
    (stand_in / "Webcam" / "red" / "cut.jpg").write_bytes(min(stand_in.glob("Webcam/red/*")).read_bytes()[:300])
    decoded_once = office31(stand_in, skip_unreadable=True)
    monkeypatch.setattr("uda_jax.tasks.benchmarks.MOST_DECODED_BYTES", 0)
    with pytest.raises(InputError, match=r"Cannot read 1 of the images:\n.*cut.jpg"):
        office31(stand_in)
    from_records = office31(stand_in, skip_unreadable=True)
    for role, domain in from_records.by_role.items():
        assert [entry.parent.name for entry in domain.pixels.entries] == ["tfds"]
        assert_same_images_and_labels(domain, decoded_once.by_role[role])
    np.testing.assert_array_equal(from_records.source.pixels[[8, 0, 8]], decoded_once.source.pixels[[8, 0, 8]])

    for shard in from_records.source.pixels.entries[0].rglob("*.array_record-*"):
        shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match="is damaged"):
        office31(stand_in, skip_unreadable=True).source.pixels[:]
