import io
import shutil
import tarfile
import zipfile

import pytest

from tests.support import assert_same_images_and_labels, load_domains
from uda_jax import InputError


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_equals_its_folder(folders, tmp_path, kind):
    (folders[0] / "red" / "._a.png").write_text("litter")
    source = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "source")
    target = shutil.make_archive(tmp_path / "other", kind, folders[1])
    packed, expected = load_domains(source, target), load_domains(*folders)
    assert_same_images_and_labels(packed.source, expected.source)
    assert_same_images_and_labels(packed.target, expected.target)
    assert packed.target.paths[0] == expected.target.paths[0].replace(str(folders[1]), target)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_changed_archive_is_noticed(folders, tmp_path, kind):
    before = load_domains(folders[0], shutil.make_archive(tmp_path / "packed", kind, folders[1]))
    shutil.copy(next(folders[0].glob("red/*")), next(folders[1].glob("red/*")))
    after = load_domains(folders[0], shutil.make_archive(tmp_path / "packed", kind, folders[1]))
    assert before.target.fingerprint != after.target.fingerprint == load_domains(*folders).target.fingerprint


@pytest.mark.parametrize("name", ["../escaped.png", "a/../../escaped.png", "..\\escaped.png", "{}/escaped.png"])
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_that_points_outside_itself_is_refused_and_writes_nothing(folders, tmp_path, name, kind):
    name, path = name.format(tmp_path), tmp_path / f"bad.{kind}"
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(name, b"")
    else:
        with tarfile.open(path, "w") as archive:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(InputError, match=r"escaped.png', which points outside the archive"):
        load_domains(folders[0], path)
    assert not list(tmp_path.rglob("escaped.png"))


def test_a_link_in_an_archive_cannot_reach_a_file_outside_it(folders, tmp_path):
    link = tarfile.TarInfo("a.png")
    link.type, link.linkname = tarfile.SYMTYPE, str(next(folders[1].glob("red/*")))
    with tarfile.open(tmp_path / "bad.tar", "w") as archive:
        archive.addfile(link)
    with pytest.raises(InputError, match=r"Cannot read .*bad.tar as an archive"):
        load_domains(folders[0], tmp_path / "bad.tar")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_that_is_cut_short_or_overwritten_never_passes_for_a_smaller_one(folders, tmp_path, kind):
    path = tmp_path / shutil.make_archive(tmp_path / "packed", kind, folders[1])
    content = path.read_bytes()
    # A tar file is made of 512-byte blocks. Any 8 blocks in a row include every part of some member.
    for number, place in enumerate(range(20_480, 20_480 + 8 * 512, 512)):
        for rest in (b"", b"x" * 4096 + content[place + 4096 :]):
            damaged = path.with_name(f"{number}-{len(rest)}-{path.name}")
            damaged.write_bytes(content[:place] + rest)
            with pytest.raises(InputError, match=r"(?s)Cannot read .*packed"):
                load_domains(folders[0], damaged)


@pytest.mark.parametrize("name", ["zeros.bin", "zeros.png"])
def test_a_small_tar_file_cannot_fill_the_cache(folders, tmp_path, name):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(folders[1], "images")
        (zeros := tarfile.TarInfo(name)).size = 20_000_000
        archive.addfile(zeros, io.BytesIO(bytes(zeros.size)))
        for number in range(50):
            link = tarfile.TarInfo(f"{number}{name}")
            link.type, link.linkname = tarfile.LNKTYPE, name
            archive.addfile(link)
    if name.endswith(".png"):
        with pytest.raises(InputError, match="unpacks to more than"):
            load_domains(folders[0], tmp_path / "a.tar.gz")
    else:
        assert len(load_domains(folders[0], tmp_path / "a.tar.gz").target.paths) == 39
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) < 10**6
