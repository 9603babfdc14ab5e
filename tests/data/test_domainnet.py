"""DomainNet, on a stand-in with the official archives' layout and lists' format, from a server of our own."""

import hashlib
import http.server
import json
import posixpath
import re
import shutil
import types
from unittest import mock

import pytest
import tensorflow_datasets as tfds
from etils import epath
from tensorflow_datasets.image_classification.domainnet import domainnet as tfds_domainnet

from tests.support import assert_same_images_and_labels, load_domains, read_predictions, serving, write_class_folders
from uda_jax import InputError
from uda_jax.data import cache
from uda_jax.data.benchmarks.domainnet import DOMAINNET, FILES, official_file
from uda_jax.datasets import DomainNet
from uda_jax.main import main

CLASSES = ["cello", "cell_phone", "trumpet", "t-shirt"]  # In the official order, which no sorting gives.
LACKING = {("painting", "train"): "t-shirt", ("painting", "test"): "cello"}


def domainnet(source="painting", target="sketch", root="", **settings):
    return load_domains(source, target, "domainnet", root, **settings)


@pytest.fixture
def files(tmp_path):
    """Each of the site's files by its address there. The images also lie unpacked."""
    files = {}
    for seed, domain in enumerate(["clipart", "painting", "sketch"]):
        folder = write_class_folders(
            tmp_path / "unpacked" / domain, per_class=5, seed=seed, classes=CLASSES, suffix=".jpg"
        )
        for split, part in {"train": slice(3), "test": slice(3, None)}.items():
            lines = [
                f"{domain}/{name}/{image.name} {number}\n"
                for number, name in enumerate(CLASSES)
                for image in sorted((folder / name).iterdir())[part]
                if LACKING.get((domain, split)) != name
            ]
            files[f"domainnet/txt/{domain}_{split}.txt"] = "".join(lines).encode()
        archive = tmp_path / shutil.make_archive(tmp_path / domain, "zip", folder.parent, domain)
        files[archive.name if domain == "sketch" else f"groundtruth/{archive.name}"] = archive.read_bytes()
    return files


@pytest.fixture
def site(files, monkeypatch):
    """Records the requests. It sends at most `limit` bytes of a file, and obeys a range if it `has_ranges`.

    It first answers with each of `errors`.
    """
    site = types.SimpleNamespace(requests=[], limit=None, has_ranges=True, errors=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(re.sub(r"\D", "", self.headers.get("Range", "0"))) * site.has_ranges
            site.requests.append((self.path[1:], start))
            if site.errors:
                return self.send_error(site.errors.pop())
            content = files[self.path[1:]][start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: site.limit])

    facts = {
        posixpath.basename(name): (len(content), hashlib.sha256(content).hexdigest()) for name, content in files.items()
    }
    with serving(Handler) as url:
        monkeypatch.setattr("uda_jax.data.benchmarks.domainnet.SITE", url)
        monkeypatch.setattr("uda_jax.data.benchmarks.domainnet.FILES", facts)
        # So that the check of the disk asks for what the stand-in needs.
        for domain in ("clipart", "painting", "sketch"):
            monkeypatch.setitem(DOMAINNET.sizes, domain, {"train": 12, "test": 8})
        yield site


def test_the_addresses_and_the_classes_agree_with_tfdss_own_builder():
    assert len(tfds_domainnet._CLASS_NAMES) == DOMAINNET.num_classes
    assert {config.name for config in tfds_domainnet.Domainnet.BUILDER_CONFIGS} == set(DOMAINNET.sizes)

    for config in tfds_domainnet.Domainnet.BUILDER_CONFIGS:
        builder = mock.Mock(builder_config=config, _BASE_URL=tfds_domainnet.Domainnet._BASE_URL)
        tfds_domainnet.Domainnet._split_generators(builder, manager := mock.Mock())
        theirs = {*manager.download_and_extract.call_args.args, *manager.download.call_args.args[0].values()}
        assert {official_file(name).url for name in FILES if name.startswith(config.name)} == theirs


@pytest.mark.full
def test_the_shipped_config_goes_from_nothing_to_a_result_and_then_needs_no_network(site, tmp_path, capsys):
    small = {"model.backbone": "small_cnn", "data.image_size": 16, "train.steps": 2, "train.batch_size": 8}
    flags = ["--config=configs/scda_domainnet.py", *(f"--config.{key}={value}" for key, value in small.items())]
    assert main([*flags, f"--workdir={tmp_path / 'run'}"]) == 0
    assert re.match(r"DomainNet: will download [\d.]+ kB .* and store [\d.]+ kB in all", capsys.readouterr().err)
    assert sorted(posixpath.basename(path) for path, _ in site.requests) == [
        f"{domain}{ending}" for domain in ("clipart", "sketch") for ending in (".zip", "_test.txt", "_train.txt")
    ]
    result, rows = json.loads((tmp_path / "run" / "result.json").read_text()), read_predictions(tmp_path / "run")
    assert result["classes"] == CLASSES
    assert len(rows) == 8
    assert result["accuracy"]["last"] == sum(row["path"].split("/")[-2] == row["label"] for row in rows) / 8

    site.requests.clear()
    assert main([*flags, f"--workdir={tmp_path / 'again'}"]) == 0
    assert not site.requests
    assert "will download" not in capsys.readouterr().err


def test_a_class_that_the_sources_train_list_lacks_is_still_a_class(site, caplog):
    domains = domainnet()
    assert domains.classes == CLASSES
    assert "t-shirt" not in domains.source.labels
    assert [len(domain.paths) for domain in domains.by_role.values()] == [9, 12, 8]
    assert set(domains.target.paths).isdisjoint(domains.test.paths)
    assert "match no source class" not in caplog.text
    assert "has 9 images in 4 classes, where DomainNet's painting train has 12 in 345" in caplog.text


def test_too_small_a_disk_is_refused_before_any_download_with_the_official_sizes(monkeypatch, caplog, no_network):
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=5e9))
    with caplog.at_level("INFO", "uda_jax"), pytest.raises(InputError, match=r"needs 7.4 GB more .* 5.0 GB is free"):
        domainnet("clipart", image_size=256)
    assert "will download 3.9 GB" in caplog.text


def test_a_download_that_breaks_off_goes_on_from_where_it_was(site, files):
    site.limit = 5000
    assert len(domainnet().test.paths) == 8
    starts = [start for path, start in site.requests if path == "sketch.zip"]
    assert starts == list(range(0, len(files["sketch.zip"]), 5000))


def test_a_download_is_tried_again_unless_the_server_lacks_the_file(site):
    site.errors = [404]
    with pytest.raises(InputError, match=r"Could not download .*404"):
        domainnet()
    assert len(site.requests) == 1
    site.errors = [503, 429, 500]
    assert len(domainnet().test.paths) == 8


def test_weights_that_cannot_be_had_are_refused_before_any_download_with_others_that_fit(site, tmp_path, capsys):
    with (
        mock.patch("huggingface_hub.try_to_load_from_cache"),
        mock.patch("huggingface_hub.get_hf_file_metadata", side_effect=OSError),
    ):
        assert main(["--config=scda_domainnet", f"--workdir={tmp_path / 'run'}"]) == 2
    error = capsys.readouterr().err
    assert re.search(r"Could not fetch .*resnet101.tv_in1k.*\n(.*\n)*  model.weights=timm/resnet101.a1_in1k", error)
    assert "model.backbone=resnet50 with model.weights=paper" in error
    assert not site.requests


def test_a_server_without_ranges_that_breaks_off_gives_an_error_and_later_the_whole_file(site):
    site.limit, site.has_ranges = 5000, False
    with pytest.raises(InputError, match=r"Could not download http.*painting.zip .*set data.root"):
        domainnet()
    site.limit = None
    assert len(domainnet().test.paths) == 8


@pytest.mark.parametrize("copy", ["zips", "unpacked", "one archive", "no lists"])
def test_any_copy_equals_the_download(site, files, tmp_path, copy):
    expected, root = domainnet(), tmp_path / ("zips" if copy == "zips" else "unpacked")
    shutil.rmtree(tmp_path / "cache")
    site.requests.clear()
    for name, content in files.items():
        if copy == "zips":
            path = root / posixpath.basename(name)
        elif name.endswith(".txt") and copy != "no lists":
            path = root / "image_list" / posixpath.basename(name)
            content = re.sub(rb"(?m)^(.+)\n", rb"/data1/DomainNet/\1\r\n", content)
        else:
            continue
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    if copy == "one archive":
        root = shutil.make_archive(tmp_path / "all", "tar", root)
    domains = domainnet(root=root)
    for role, domain in expected.by_role.items():
        assert_same_images_and_labels(domains.by_role[role], domain)
    assert [path.endswith(".txt") for path, _ in site.requests] == [True] * (4 if copy == "no lists" else 0)


def test_a_copy_or_a_cache_in_a_bucket_spares_another_machine_the_download(site, files, tmp_path, bucket, monkeypatch):
    monkeypatch.setenv("UDA_JAX_CACHE", f"{bucket}/cache")
    expected = domainnet()
    site.requests.clear()
    for name, content in files.items():
        epath.Path(bucket, "copy", posixpath.basename(name)).write_bytes(content)
    for machine, root in enumerate(["", f"{bucket}/copy"]):
        monkeypatch.setenv("UDA_JAX_LOCAL_CACHE", str(tmp_path / str(machine)))
        assert_same_images_and_labels(domainnet(root=root).test, expected.test)
    assert not site.requests


def test_the_builder_downloads_a_domain_even_if_the_manual_dir_holds_office_homes_clipart(site, tmp_path):
    manual = tmp_path / "tensorflow_datasets" / "downloads" / "manual"
    write_class_folders(manual / "OfficeHomeDataset_10072016" / "Clipart", per_class=1, seed=9)
    splits = tfds.data_source("domainnet/clipart")
    names = DomainNet(config="clipart").info.features["label"].names
    for split, per_class in {"train": 3, "test": 2}.items():
        assert sorted(names[example["label"]] for example in splits[split]) == sorted(CLASSES * per_class)
    assert splits["test"][0]["image"].shape == (20, 24, 3)
    assert len(site.requests) == 3


@pytest.mark.parametrize("folder", ["", "DomainNet"])
def test_the_builder_downloads_nothing_that_the_manual_dir_holds(site, files, tmp_path, folder):
    (manual := tmp_path / "tensorflow_datasets" / "downloads" / "manual" / folder).mkdir(parents=True)
    for name, content in files.items():
        (manual / posixpath.basename(name)).write_bytes(content)
    assert len(tfds.data_source("domainnet/sketch", split="test")) == 8
    assert not site.requests


def test_tfds_domainnet_as_a_source_still_means_what_is_prepared_in_tfdss_folder(site, folders):
    DomainNet(config="sketch").download_and_prepare()
    site.requests.clear()
    source = load_domains("tfds:domainnet/sketch@test", folders[1]).source
    assert sorted(source.paths) == [f"domainnet/sketch/test/{index}" for index in range(8)]
    assert sorted(source.labels) == sorted(CLASSES * 2)
    assert not site.requests


def test_a_listed_file_that_a_copy_lacks_is_reported_with_its_line(site, tmp_path):
    min((tmp_path / "unpacked" / "sketch" / "cell_phone").iterdir()).unlink()
    with pytest.raises(InputError, match=r"sketch_train.txt, line 4: .*sketch has no file cell_phone/"):
        domainnet(root=tmp_path / "unpacked")
