import bz2
import functools
import gzip
import hashlib
import http.server
import shutil

import h5py
import numpy as np
import pytest
import scipy.io
import tensorflow_datasets as tfds
from PIL import Image
from uda_jax.configs import pfan_digits

from tests.support import (
    SHARED_DATA,
    assert_same_bits,
    load_domains,
    needs_digits,
    read_checkpoint,
    read_metrics,
    read_predictions,
    serving,
    upload,
)
from uda_jax import InputError, train_and_evaluate
from uda_jax.data.benchmarks.digits import DATASETS, split_files
from uda_jax.datasets import Digits
from uda_jax.tasks.benchmarks import SAMPLE_SIZES, load_digits

SIZES = {"train": 30, "test": 11}


def examples(domain, split):
    random = np.random.default_rng([len(split), *DATASETS[domain].shape])
    return random.integers(0, 256, (SIZES[split], *DATASETS[domain].shape), np.uint8), np.arange(SIZES[split]) % 10


def write_mnist(folder, packed=True):
    for split, prefix in (("train", "train"), ("test", "t10k")):
        pixels, labels = examples("mnist", split)
        for kind, array in (("images", pixels[..., 0]), ("labels", labels.astype(np.uint8))):
            content = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.tobytes()
            name = f"{prefix}-{kind}-idx{array.ndim}-ubyte.gz" if packed else f"{prefix}-{kind}.idx{array.ndim}-ubyte"
            (folder / name).write_bytes(gzip.compress(content) if packed else content)


def write_libsvm(folder, packed=True):
    for split, name in (("train", "usps"), ("test", "usps.t")):
        lines = [
            f"{label + 1} " + " ".join(f"{n}:{value / 127.5 - 1:.6f}" for n, value in enumerate(image.ravel(), 1))
            for image, label in zip(*examples("usps", split), strict=True)
        ]
        if packed:
            (folder / f"{name}.bz2").write_bytes(bz2.compress("\n".join(lines).encode()))
        else:
            (folder / name.upper()).write_text("\r\n".join([*lines, "", ""]))


def write_hdf5(folder, relabel=lambda labels: labels, scale=255):
    with h5py.File(folder / "usps.h5", "w") as file:
        for split in SIZES:
            pixels, labels = examples("usps", split)
            file[f"{split}/data"] = pixels.reshape(-1, 256).astype(np.float32) / scale
            file[f"{split}/target"] = relabel(labels) if split == "train" else labels


def write_svhn(folder):
    for split in SIZES:
        pixels, labels = examples("svhn", split)
        content = {"X": pixels.transpose(1, 2, 3, 0), "y": np.where(labels == 0, 10, labels)[:, None]}
        scipy.io.savemat(folder / f"{split}_32x32.mat", content)


@pytest.fixture
def root(tmp_path):
    for place, write in {"MNIST/raw": write_mnist, "usps": write_hdf5, "svhn-cropped": write_svhn}.items():
        (tmp_path / "digits" / place).mkdir(parents=True)
        write(tmp_path / "digits" / place)
    return tmp_path / "digits"


@pytest.mark.parametrize(
    ("domain", "write"),
    [
        ("mnist", write_mnist),
        ("mnist", functools.partial(write_mnist, packed=False)),
        ("usps", write_libsvm),
        ("usps", functools.partial(write_libsvm, packed=False)),
        ("usps", write_hdf5),
        ("svhn", write_svhn),
    ],
)
@pytest.mark.parametrize("split", SIZES)
def test_every_form_gives_the_same_pixels_and_digits(tmp_path, domain, write, split):
    write(tmp_path)
    for found, expected in zip(split_files(str(tmp_path), domain, split).read(), examples(domain, split), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("domain", DATASETS)
def test_through_tfds_a_path_leads_back_to_its_image_and_label(root, tmp_path, caplog, domain):
    loaded = load_digits(str(root), domain, 28, "test")
    assert f"has 11 images, where the official test split of {domain.upper()} has" in caplog.text
    pixels, labels = examples(domain, "test")
    indices = [int(path.removeprefix(f"{domain}/test/")) for path in loaded.paths]
    assert sorted(indices) == list(range(11)) != indices
    assert loaded.labels == tuple(map(str, labels[indices]))
    for image, original in zip(loaded.pixels[:], pixels[indices], strict=True):
        expected = Image.fromarray(original.squeeze()).resize((28, 28), Image.BILINEAR)
        np.testing.assert_array_equal(image, expected.convert("RGB"))
    (prepared,) = (tmp_path / "cache").glob(f"*/tfds/*/digits/{domain}/1.0.0")
    assert tfds.builder_from_directory(prepared).info.splits["test"].num_examples == 11


@pytest.mark.parametrize("domain", DATASETS)
def test_the_builder_gives_both_splits_unchanged(root, domain):
    config = tfds.download.DownloadConfig(manual_dir=root, try_download_gcs=False)
    splits = tfds.data_source(f"digits/{domain}", download_and_prepare_kwargs={"download_config": config})
    for split in SIZES:
        pixels, labels = examples(domain, split)
        np.testing.assert_array_equal([example["image"] for example in splits[split]], pixels)
        np.testing.assert_array_equal([example["label"] for example in splits[split]], labels)


def test_an_archive_equals_its_folder(root, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, root.name)
    for domain in DATASETS:
        np.testing.assert_array_equal(split_files(archive, domain, "test").read()[0], examples(domain, "test")[0])


def test_a_copy_in_a_bucket_equals_that_on_a_disk(root, bucket):
    for domain in DATASETS:
        found = split_files(upload(root, f"{bucket}/digits"), domain, "test").read()
        np.testing.assert_array_equal(found[0], examples(domain, "test")[0])


@pytest.fixture
def small_samples(monkeypatch):
    monkeypatch.setitem(SAMPLE_SIZES, "mnist", 20)
    monkeypatch.setitem(SAMPLE_SIZES, "usps", 18)


def test_only_mnist_with_usps_is_sampled_and_the_seed_picks_the_sample(root, small_samples):
    def load(source, target, seed=0, **options):
        return load_domains(source, target, "digits", root, seed=seed, image_size=28, **options)

    def sizes(*arguments, **options):
        return [len(domain.pixels) for domain in load(*arguments, **options).by_role.values()]

    assert sizes("mnist", "usps") == [20, 18, 11]
    assert sizes("USPS", "mnist") == [18, 20, 11]
    assert sizes("svhn", "mnist") == sizes("mnist", "usps", subsample=False) == [30, 30, 11]
    assert sizes("svhn,mnist", "usps") == [30, 30, 30, 11]
    first, again, other = (load("mnist", "usps", seed).target for seed in (0, 0, 1))
    assert (first.paths, first.fingerprint) == (again.paths, again.fingerprint)
    assert first.paths != other.paths
    assert first.labels == tuple(path[-1] for path in first.paths)


@pytest.mark.full
def test_a_run_scores_the_test_split_and_no_target_label_changes_a_weight(root, tmp_path, small_samples):
    config = pfan_digits.get_config()
    config.update_from_flattened_dict({"data.root": str(root), "train.steps": 6, "train.batch_size": 8})
    config.pfan.rounds = 2
    result = train_and_evaluate(config, tmp_path / "true")
    rows = read_predictions(tmp_path / "true")
    assert sorted(row["path"] for row in rows) == sorted(f"usps/test/{index}" for index in range(11))
    assert result["accuracy"]["last"] == np.mean([row["label"] == row["path"][-1] for row in rows])

    # The first run's own pseudo-labels become the labels, which makes each one right.
    state = read_checkpoint(tmp_path / "true")
    labels = np.zeros(30, int)
    target = load_domains("mnist", "usps", "digits", root, image_size=28).target
    labels[[int(path.split("/")[-1]) for path in target.paths]] = state["method_state/pfan/pseudo_labels"]
    write_hdf5(root / "usps", relabel=lambda _: labels)
    train_and_evaluate(config, tmp_path / "relabelled")
    assert_same_bits(read_checkpoint(tmp_path / "relabelled"), state)
    before, after = (read_metrics(tmp_path / name)[-1]["pseudo_label_accuracy"] for name in ("true", "relabelled"))
    assert before < after == 1


@pytest.mark.parametrize(
    ("domain", "spoil", "message"),
    [
        ("usps", lambda root: shutil.rmtree(root), "there is no folder"),
        ("usps", lambda root: shutil.rmtree(root / "usps"), "found no usps.bz2 or usps.h5"),
        ("usps", lambda root: (root / "usps" / "usps.h5").write_text("<html>"), "Cannot read .*usps.h5 as USPS"),
        ("usps", lambda root: write_hdf5(root / "usps", relabel=lambda labels: labels + 1), "labels are numbered"),
        ("usps", lambda root: write_hdf5(root / "usps", relabel=lambda labels: labels[1:]), "30 images and 29 labels"),
        ("usps", lambda root: write_hdf5(root / "usps", scale=1), "another scale"),
        ("svhn", lambda root: shutil.copytree(root / "svhn-cropped", root / "svhn2"), "several copies"),
        ("mnist", lambda root: next(root.rglob("train-images*")).write_bytes(gzip.compress(bytes(99))), "no IDX"),
    ],
)
def test_a_missing_or_damaged_copy_is_explained(root, domain, spoil, message):
    spoil(root)
    with pytest.raises(InputError, match=f"{message}.*(data.root|Keep one)"):
        load_digits(str(root), domain, 28)


@pytest.fixture
def official_site(tmp_path, monkeypatch):
    """A server of our own in place of USPS's."""
    site = tmp_path / "site"
    site.mkdir()
    write_libsvm(site)
    sums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in site.iterdir()}
    with serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)) as url:
        monkeypatch.setitem(DATASETS, "usps", DATASETS["usps"]._replace(url=url, sha256=sums))
        yield site


def test_without_a_root_the_files_are_downloaded_once(official_site):
    np.testing.assert_array_equal(split_files("", "usps", "train").read()[0], examples("usps", "train")[0])
    (official_site / "usps.bz2").unlink()
    assert len(load_digits("", "usps", 28).paths) == 30


def test_the_builder_downloads_the_files_if_there_is_no_manual_copy(official_site):
    (builder := Digits(config="usps")).download_and_prepare()
    np.testing.assert_array_equal(builder.as_data_source("test")[3]["image"], examples("usps", "test")[0][3])


def test_a_download_that_fails_or_differs_is_explained_and_not_kept(official_site, tmp_path):
    (official_site / "usps.bz2").write_text("Please log in")
    (official_site / "usps.t.bz2").unlink()
    for split, message in (("train", "checksum"), ("test", "404")):
        with pytest.raises(InputError, match=f"{message}.*set data.root"):
            split_files("", "usps", split)
    assert not list((tmp_path / "cache").glob("*/downloads/[!.]*"))


@needs_digits
def test_the_real_files_have_their_published_counts_and_checksums():
    counts = {
        "mnist": [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009],
        "usps": [359, 264, 198, 166, 200, 160, 170, 147, 166, 177],
        "svhn": [129, 406, 268, 216, 213, 195, 164, 146, 140, 123],  # Those of the unofficial subset.
    }
    for domain, expected in counts.items():
        assert np.bincount(split_files(str(SHARED_DATA), domain, "test").read()[1]).tolist() == expected
    for name, sha256 in DATASETS["mnist"].sha256.items():
        assert hashlib.sha256((SHARED_DATA / "mnist" / name).read_bytes()).hexdigest() == sha256
