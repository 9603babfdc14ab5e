"""What the cache keeps of decoded images, which changes to files it notices, and which failures it survives."""

import os
import shutil
import signal
import subprocess
import sys
import types

import numpy as np
import pytest

from tests.support import REPOSITORY, assert_same_images_and_labels, load_domains
from uda_jax import InputError
from uda_jax.data import cache, listing, pixels, rows, stores
from uda_jax.data.decode import decode
from uda_jax.data.resizing import Resizing

# Prints a dot for each image that it decodes, and is killed at the one whose number it is given.
PREPARER = """
import itertools, os, signal, sys, time
from uda_jax.data import pixels, rows, settings
from uda_jax.tasks import domains

rows._SHARD_ROWS, count, decode = 4, itertools.count(1), pixels.decode

def counting(*arguments):
    if next(count) == int(sys.argv[3]):
        os.kill(os.getpid(), signal.SIGKILL)
    os.write(1, b".")
    time.sleep(0.02)
    return decode(*arguments)

pixels.decode = counting
domains.locate_domains(settings.DataSettings("custom", "", *sys.argv[1:3], 8, "none"))()
"""


def start_preparer(folders, killed_at=0):
    command = [sys.executable, "-c", PREPARER, *folders, str(killed_at)]
    return subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE)


def calls_to(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


@pytest.fixture
def decoded(monkeypatch):
    """Has an item for each image that was decoded. Shards are small, so that there are several."""
    monkeypatch.setattr(rows, "_SHARD_ROWS", 4)
    return calls_to(monkeypatch, pixels, "decode")


def assert_each_row_is_its_file(domains):
    for domain in domains.by_role.values():
        for image, path in zip(domain.pixels[:], domain.paths, strict=True):
            with open(path, "rb") as file:
                np.testing.assert_array_equal(image, decode(file.read(), Resizing(8)))


@pytest.mark.parametrize("settled", [False, True], ids=["new files", "old files"])
def test_added_removed_and_changed_files_are_noticed_and_cost_one_shard(folders, decoded, monkeypatch, settled):
    monkeypatch.setattr(stores, "_SETTLED_NANOSECONDS", 0 if settled else 10**12)
    hashed = calls_to(monkeypatch, listing, "content_hash")
    fingerprints = {load_domains(*folders).target.fingerprint for _ in range(2)}
    assert (len(decoded), len(hashed)) == (60, 60 if settled else 120)

    image, other = next(folders[1].glob("red/*")), next(folders[0].glob("blue/*"))

    def overwrite_and_keep_the_time():
        status = image.stat()
        image.write_bytes(next(folders[0].glob("green/*")).read_bytes())
        os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))

    for change in (overwrite_and_keep_the_time, lambda: shutil.copy(other, folders[1]), image.unlink):
        decoded.clear()
        change()
        domains = load_domains(*folders)
        assert_each_row_is_its_file(domains)
        assert sorted(domains.target.paths) == sorted(map(str, folders[1].rglob("*.png")))
        assert len(decoded) < 12
        fingerprints.add(domains.target.fingerprint)
    assert len(fingerprints) == 4


def test_a_killed_preparation_goes_on_from_its_finished_shards(folders, decoded, tmp_path):
    with start_preparer(folders, killed_at=45) as process:
        assert process.wait() == -signal.SIGKILL
    assert list((tmp_path / "cache").rglob(".incomplete-*"))
    assert_each_row_is_its_file(load_domains(*folders))
    assert 15 < len(decoded) < 25
    assert [path.name for path in (tmp_path / "cache").rglob(".*")] == [".claims"]  # No lock or partial shard is left.


def test_two_runs_prepare_the_same_data_at_once_and_decode_each_image_once(folders, decoded):
    with start_preparer(folders) as one, start_preparer(folders) as other:
        assert len(one.communicate()[0] + other.communicate()[0]) == 60
    assert (one.returncode, other.returncode) == (0, 0)
    assert_each_row_is_its_file(load_domains(*folders))
    assert not decoded


def test_unreadable_images_of_both_domains_are_all_listed_and_skipping_equals_removing(folders, decoded):
    clean = load_domains(*folders)
    for number in range(25):
        (folders[0] / "red" / f"text{number}.jpg").write_text("no image")
    (folders[0] / "red" / "empty.jpg").touch()
    (folders[1] / "blue" / "cut.png").write_bytes(next(folders[0].glob("blue/*")).read_bytes()[:300])
    (folders[1] / "gone.png").symlink_to("nowhere")
    (folders[1] / "huge.pgm").write_bytes(b"P5 60000 60000 255\n")
    os.mkfifo(folders[1] / "pipe.png")
    with (folders[1] / "vast.tif").open("wb") as file:
        file.truncate(10**9 + 1)

    with pytest.raises(InputError, match=r"(?s)Cannot read 31 of the images.*data.skip_unreadable=True") as error:
        load_domains(*folders)
    reasons = ["empty.jpg: not an image", "cut.png: ", "gone.png: No such file", "huge.pgm: above the limit"]
    reasons += ["pipe.png: not a file", "vast.tif: above the limit", *(f"text{number}.jpg" for number in range(25))]
    assert not [reason for reason in reasons if reason not in str(error.value)]

    decoded.clear()
    skipping = load_domains(*folders, skip_unreadable=True)
    assert not decoded
    assert len(skipping.unreadable) == 31
    assert_same_images_and_labels(skipping.source, clean.source)
    assert_same_images_and_labels(skipping.target, clean.target)


def test_skipping_cannot_leave_a_domain_empty_or_one_class(folders):
    for image in folders[0].glob("*e*n/*"):
        image.write_text("no image")
    for image in folders[0].glob("blue/*"):
        image.write_text("no image")
    with pytest.raises(InputError, match="only one class, red"):
        load_domains(*folders, skip_unreadable=True)
    with pytest.raises(InputError, match=r"No image of .*blue can be read"):
        load_domains(folders[1], folders[0] / "blue", skip_unreadable=True)


def test_a_file_that_changes_while_it_is_prepared_does_not_reach_the_cache(folders, monkeypatch):
    image, other = next(folders[1].glob("red/*")), next(folders[1].glob("blue/*"))
    original = image.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(pixels, "require_space", lambda size: shutil.copy(other, image))
        with pytest.raises(InputError, match=f"{image.name} changed while it was read"):
            load_domains(*folders)
    image.write_bytes(original)
    assert_each_row_is_its_file(load_domains(*folders))


def test_too_small_a_disk_is_refused_before_any_decoding(folders, decoded, monkeypatch):
    monkeypatch.setattr(cache.shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=11_000))
    with pytest.raises(InputError, match=r"needs 11.5 kB more in .*cache, where 11.0 kB is free.*UDA_JAX_CACHE"):
        load_domains(*folders)
    assert not decoded


@pytest.mark.parametrize("name", ["rows.npy", "unreadable.json"])
def test_a_damaged_cache_entry_is_named(folders, tmp_path, name):
    load_domains(*folders)
    file = next((tmp_path / "cache").rglob(name))
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{file.parent.name} is damaged. Delete it"):
        load_domains(*folders)


def test_a_cache_that_cannot_be_written_names_its_variable(folders, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("UDA_JAX_CACHE", str(tmp_path / "file"))
    with pytest.raises(InputError, match="Set UDA_JAX_CACHE"):
        load_domains(*folders)
