"""The builders as someone else's program uses them: through tfds, by name."""

import importlib.util
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import uda_jax.datasets
from tests.support import (
    OFFICE31,
    REPOSITORY,
    SHARED_DATA,
    load_domains,
    needs_digits,
    needs_office31,
    write_class_folders,
)
from uda_jax import InputError
from uda_jax.tasks.domains import domains_of

pytestmark = pytest.mark.usefixtures("no_network")


def data_source(name, manual_dir, split="train", **options):
    config = tfds.download.DownloadConfig(manual_dir=manual_dir, try_download_gcs=False)
    return tfds.data_source(name, split=split, download_and_prepare_kwargs={"download_config": config}, **options)


def class_names(examples):
    return [examples.dataset_info.features["label"].int2str(example["label"]) for example in examples]


def output_of(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture
def office31(tmp_path):
    for seed, domain in enumerate(["amazon", "webcam"]):
        folder = tmp_path / "office31" / domain / "images"
        write_class_folders(folder, per_class=3, seed=seed, classes=["bike", "mug", "pen"], suffix=".jpg")
    return tmp_path / "office31"


@pytest.mark.parametrize(
    ("name", "num_classes", "first", "last"),
    [
        ("office31", 31, "back_pack", "trash_can"),
        ("officehome", 65, "Alarm_Clock", "Webcam"),
        ("imageclef", 12, "aeroplane", "people"),
        ("domainnet", 345, "aircraft_carrier", "zigzag"),
        ("digits", 10, "0", "9"),
    ],
)
def test_every_domain_of_the_trainer_has_a_builder_that_knows_its_classes_in_advance(name, num_classes, first, last):
    for domain in domains_of(name):
        builder = tfds.builder(f"{name}/{domain}")
        names = builder.info.features["label"].names
        assert (len(names), names[0], names[-1]) == (num_classes, first, last)
        assert type(builder).__name__ in uda_jax.datasets.__all__
        assert "manual_dir" in builder.MANUAL_DOWNLOAD_INSTRUCTIONS
        assert not builder.is_prepared()


def test_a_fresh_process_reads_the_default_manual_dir_without_tensorflow_or_jax(office31, tmp_path):
    shutil.copytree(office31, tmp_path / "tensorflow_datasets" / "downloads" / "manual")
    program = """
import json, sys
import tensorflow_datasets as tfds
import uda_jax.datasets
examples = tfds.data_source("office31/amazon", split="train")
labels = sorted(int(example["label"]) for example in examples)
print(json.dumps([labels, examples[0]["image"].shape, sorted({"tensorflow", "jax"} & set(sys.modules))]))
"""
    assert json.loads(output_of(program).splitlines()[-1]) == [[1] * 3 + [17] * 3 + [19] * 3, [20, 24, 3], []]


def test_a_run_whose_pixels_are_cached_does_not_import_tfds(office31):
    load_domains("amazon", "webcam", "office31", office31)
    program = """
import sys
from uda_jax.tasks.domains import locate_domains
from uda_jax.data.settings import DataSettings
locate_domains(DataSettings("office31", sys.argv[1], "amazon", "webcam", 8, "none"))()
print("tensorflow_datasets" in sys.modules)
"""
    assert output_of(program, office31) == "False\n"


@pytest.mark.parametrize("copy", ["folder", "archive"])
def test_each_example_is_its_file_and_they_come_in_the_trainers_order(office31, tmp_path, copy, monkeypatch):
    monkeypatch.setattr(uda_jax.datasets.Office31, "IMAGES_PER_SHARD", 4)
    root = office31 if copy == "folder" else shutil.make_archive(tmp_path / "packed", "gztar", office31)
    examples = data_source("office31/amazon", root, data_dir=tmp_path / "mine")
    paths = [office31 / "amazon" / example["path"].decode() for example in examples]
    assert list(map(str, paths)) == list(load_domains("amazon", "webcam", "office31", office31).source.paths)
    assert class_names(examples) == [path.parent.name for path in paths]
    for example, path in zip(examples, paths, strict=True):
        np.testing.assert_array_equal(example["image"], Image.open(path))


def test_prepared_data_needs_no_copy_and_can_be_sent_to_a_worker_process(office31):
    expected = class_names(data_source("office31/webcam", office31))
    shutil.rmtree(office31)
    examples = tfds.data_source("office31/webcam", split="train")
    assert class_names(pickle.loads(pickle.dumps(examples))) == expected


def test_every_image_is_decoded_as_rgb_and_classes_match_in_any_letter_case(tmp_path):
    folder = tmp_path / "OfficeHome" / "Real World"
    for name, mode, ending in [("alarm_clock", "CMYK", "jpg"), ("Bed", "P", "png"), ("tv", "RGBA", "png")]:
        (folder / name).mkdir(parents=True)
        Image.new("RGB", (5, 4), (255, 0, 0)).convert(mode).save(folder / name / f"1.{ending}")
    examples = data_source("officehome/real_world", tmp_path)
    assert sorted(class_names(examples)) == ["Alarm_Clock", "Bed", "TV"]
    for example in examples:
        np.testing.assert_allclose(example["image"], np.broadcast_to([255, 0, 0], (4, 5, 3)), atol=2)


def test_imageclef_keeps_the_numbers_of_its_lists(tmp_path):
    images = sorted(write_class_folders(tmp_path / "clef" / "c", per_class=2, seed=0, classes=["all"]).glob("*/*"))
    (tmp_path / "clef" / "cList.txt").write_text(f"c/{images[0].name} 11\nc/{images[1].name} 2\n")
    labels = {example["path"].decode(): example["label"] for example in data_source("imageclef/c", tmp_path / "clef")}
    assert labels == {f"all/{images[0].name}": 11, f"all/{images[1].name}": 2}


def test_a_missing_or_wrong_copy_is_explained_and_leaves_nothing_prepared(office31):
    with pytest.raises(InputError, match=r"downloads/manual\. Download domain_adaptation_images.*Set manual_dir to"):
        tfds.data_source("office31/amazon", split="train")
    (office31 / "amazon" / "images" / "mug" / "bad.jpg").write_text("no image")
    with pytest.raises(InputError, match=r"Cannot read .*bad.jpg \(not an image\)"):
        data_source("office31/amazon", office31)
    (office31 / "amazon" / "images" / "mug").rename(office31 / "amazon" / "images" / "teapot")
    with pytest.raises(InputError, match="classes that Office-31 does not have: teapot"):
        data_source("office31/amazon", office31)
    assert not tfds.builder("office31/amazon").is_prepared()


def test_domainnet_stays_tfdss_own_builder_where_tensorflow_is_installed(monkeypatch):
    ours, find_spec = tfds.builder("domainnet"), importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name == "tensorflow" or find_spec(name, *rest))
    theirs = tfds.builder("domainnet")
    assert type(ours) is uda_jax.datasets.DomainNet
    assert type(theirs).__module__.startswith("tensorflow_datasets.")
    assert ours.data_dir == theirs.data_dir
    assert ours.info.features.to_json() == theirs.info.features.to_json()
    assert ours.info.features["label"].names == theirs.info.features["label"].names


@pytest.mark.full
@pytest.mark.parametrize("first", ["tfds.list_builders(with_community_datasets=False)", "import uda_jax.datasets"])
def test_the_import_hides_none_of_tfdss_builders_whenever_it_comes(first):
    start, end = "import tensorflow_datasets as tfds", "print(*tfds.list_builders(with_community_datasets=False))"
    without = set(output_of(f"{start}; {end}").split())
    with_ours = set(output_of(f"{start}; {first}; import uda_jax.datasets; {end}").split())
    assert with_ours == without | {"digits", "imageclef", "office31", "officehome"}


@needs_office31
@pytest.mark.full
@pytest.mark.parametrize(("domain", "count"), [("amazon", 2817), ("dslr", 498), ("webcam", 795)])
def test_the_real_office31(domain, count):
    examples = data_source(f"office31/{domain}", OFFICE31)
    names = examples.dataset_info.features["label"].names
    assert len(examples) == count
    assert names == sorted(path.name for path in (OFFICE31 / domain / "images").iterdir())
    for index in range(0, count, 50):
        path = OFFICE31 / domain / examples[index]["path"].decode()
        assert names[examples[index]["label"]] == path.parent.name
        np.testing.assert_array_equal(examples[index]["image"], Image.open(path))


@needs_digits
@pytest.mark.full
@pytest.mark.parametrize(
    ("domain", "side", "train_size", "test_counts"),
    [
        ("mnist", 28, 60_000, [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]),
        ("usps", 16, 7291, [359, 264, 198, 166, 200, 160, 170, 147, 166, 177]),
    ],
)
def test_the_real_digits(domain, side, train_size, test_counts):
    train, test = data_source(f"digits/{domain}", SHARED_DATA, split=["train", "test"])
    assert len(train) == train_size
    assert np.bincount([example["label"] for example in test]).tolist() == test_counts
    assert (train[0]["image"].shape, train[0]["image"].dtype) == ((side, side, 1), np.uint8)
