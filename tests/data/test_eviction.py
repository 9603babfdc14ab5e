"""A disk that holds only some of the domains."""

import os
import subprocess
import sys
import types

import pytest

from tests.support import assert_same_images_and_labels, contents, load_domains, write_class_folders
from uda_jax import InputError
from uda_jax.data import cache, eviction, pixels

SIDE = 64
DOMAIN_BYTES = 12 * SIDE * SIDE * 3


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Prepares two of the domains a to e as a run would, on a disk with room for three and a half."""

    def disk_usage(folder):
        return types.SimpleNamespace(free=3.5 * DOMAIN_BYTES - sum(map(len, contents(folder).values())))

    def load(source, target):
        with eviction.claims_released_afterwards():
            return load_domains(tmp_path / source, tmp_path / target, image_size=SIDE)

    for seed, name in enumerate("abcde"):
        write_class_folders(tmp_path / name, per_class=4, seed=seed)
    monkeypatch.setattr(cache.shutil, "disk_usage", disk_usage)
    monkeypatch.setattr(cache, "_SPARE_BYTES", 1000)
    monkeypatch.setattr(cache, "_COPIES_AT_ONCE", 1)  # `disk_usage` above cannot read a folder while it is renamed.
    return load


def is_on_disk(domain):
    return all(entry.exists() for entry in domain.pixels.entries)


def test_the_domain_that_has_gone_unused_for_longest_makes_way(load):
    first, second = load("a", "b"), load("a", "c")
    expected = first.target.pixels[:]
    os.utime(first.target.pixels.entries[0], (0, 0))
    os.utime(first.source.pixels.entries[0], (0, 0))
    load("a", "c")
    third = load("c", "d")
    assert list(map(is_on_disk, [first.source, first.target, second.target, third.target])) == [True, False, True, True]
    assert (load("a", "b").target.pixels[:] == expected).all()


def test_copies_from_a_bucket_make_way_and_come_back_without_decoding(load, bucket, monkeypatch):
    monkeypatch.setenv("UDA_JAX_CACHE", f"{bucket}/cache")
    first = load("a", "b")
    load("c", "d"), load("d", "e")
    assert not is_on_disk(first.source)
    monkeypatch.setattr(pixels, "decode", lambda *arguments: pytest.fail("decoded an image again"))
    assert_same_images_and_labels(load("a", "b").source, first.source)


def test_what_another_process_uses_stays_until_that_process_is_killed(load):
    first = load("a", "b")
    names = [cache.entry_name(entry) for domain in (first.source, first.target) for entry in domain.pixels.entries]
    program = f"from uda_jax.data.cache import entry_named; [entry_named(it) for it in {names}]; print(); input()"
    with subprocess.Popen([sys.executable, "-uc", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(InputError, match=cache.LACK_OF_SPACE):
            load("c", "d")
        other.kill()
    assert is_on_disk(first.source)
    assert is_on_disk(load("c", "d").target)


def test_nothing_is_removed_in_vain_and_never_the_only_copy_of_a_download(load, tmp_path):
    first = load("a", "b")
    (download := tmp_path / "cache" / "v1" / "downloads" / "0").mkdir(parents=True)
    (download / "real.zip").write_bytes(bytes(DOMAIN_BYTES))
    with pytest.raises(InputError, match=cache.LACK_OF_SPACE):
        cache.require_space(3 * DOMAIN_BYTES)
    assert is_on_disk(first.source)
    load("c", "d")
    assert download.exists()
