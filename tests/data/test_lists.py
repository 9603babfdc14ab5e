"""Lists and CSV files, in the many forms in which people and spreadsheets save them."""

import shutil
from pathlib import Path

import pytest

from tests.support import CLASSES, SHARED_DATA, assert_same_images_and_labels, load_domains
from uda_jax import InputError
from uda_jax.data.lists import read_list
from uda_jax.data.stores import Folder

EXPECTED = [("my cats/é 1.JPG", "tabby cat"), ("dogs/2.png", "7"), ("3.webp", None)]
LIST = "my cats/é 1.JPG tabby cat\ndogs/2.png 7\n3.webp\n"
CSV = "path,label\nmy cats/é 1.JPG,tabby cat\ndogs/2.png,7\n3.webp,\n"
FORMS = {
    "list": LIST,
    "list with tabs": "my cats/é 1.JPG\ttabby cat\ndogs/2.png \t 7 \n3.webp\t\n",
    "list with a title, a header, comments and gaps": f"My images\n\npath label\n# old.jpg 3\n{LIST}\n  \n",
    "list with backslashes": LIST.replace("/", "\\"),
    "list with quotes": '"my cats/é 1.JPG" "tabby cat"\n\'dogs/2.png\' 7\n"3.webp"',
    "csv": CSV,
    "csv without a header": CSV.partition("\n")[2],
    "semicolons": "sep=;\n" + CSV.replace(",", ";"),
    "no-break spaces": CSV.replace("tabby ", "\xa0tabby\xa0"),
    "tabs": CSV.replace(",", "\t"),
    "spaces after commas": CSV.replace(",", " , "),
    "other names": CSV.replace("path,label", "File Name,CLASS"),
    "title and empty rows": "Image,export of May\n,\n\n" + CSV.replace("\n", "\n,\n") + "path,label\n",
    "from pandas": ",label,path\n0,tabby cat,my cats/é 1.JPG\n1,7.0,dogs/2.png\n2,,3.webp\n",
    "quotes and more columns": '"Path","Note","Label"\n"my cats/é 1.JPG","a,\nb","tabby cat"\ndogs/2.png,,"7"\n3.webp',
}


def read(tmp_path, content):
    (tmp_path / "list").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_list(Folder(tmp_path), "list")


def write_list(path, folder, label=lambda name: name, prefix=None):
    prefix = f"{folder.name}/" if prefix is None else prefix
    lines = [f"{prefix}{image.relative_to(folder)} {label(image.parent.name)}" for image in folder.glob("*/*")]
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_encoding_and_line_ending_gives_the_same_lines(tmp_path, form, caplog):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252", "mac_roman"):
        for ending in {"cp1252": ["\n", "\r\n"], "mac_roman": ["\r"]}.get(encoding, ["\n", "\r\n", "\r"]):
            lines = read(tmp_path, FORMS[form].replace("\n", ending).encode(encoding))
            assert [(line.path, line.label) for line in lines] == EXPECTED, (encoding, ending)
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "names no image"),
        ("path,label\n", "names no image"),
        (b"PK\3\4\0\0\0", "not plain text.*save it as CSV"),
        ("path,label\n\na.jpg,cat,black\n", "line 3: it has more cells than the header.*double quotes"),
        ('path,label\na.jpg,"cat\nb.jpg,dog\n', "line 2: .*close every quote"),
        ("path,label,Label\na.jpg,cat,dog\n", "there are two columns named label"),
        ("a.jpg,cat\nb.jpg,dog,0.9\n", "not clear which column holds the labels"),
        ("a.jpg 1 2\n", "not clear which column holds the labels"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_lines_and_columns_that_are_passed_over_are_named(tmp_path, caplog):
    assert len(read(tmp_path, "a.dng 1\nb.jpg 1\nThumbs.db\n")) == 1
    assert "name no image: 1, 3" in caplog.text
    assert read(tmp_path, "path,species\na.jpg,cat\n")[0].label is None
    assert "no column named label" in caplog.text
    assert read(tmp_path, ",path\n0,a.jpg\n") == [(2, "a.jpg", None)]


@pytest.mark.parametrize("prefix", [None, "./{name}/", "lists/../{name}/", "{folder}/", "{upper}\\"])
def test_a_list_equals_its_folders(folders, tmp_path, prefix):
    names = {"name": "source", "folder": folders[0], "upper": "SOURCE"}
    listed = load_domains(
        write_list(tmp_path / "a.txt", folders[0], prefix=prefix and prefix.format(**names)), folders[1]
    )
    expected = load_domains(*folders)
    assert_same_images_and_labels(listed.source, expected.source)
    assert listed.source.paths == expected.source.paths


def test_lists_that_number_the_classes_differently_match_by_their_folders(folders, tmp_path):
    source = write_list(tmp_path / "a.txt", folders[0], CLASSES.index)
    target = write_list(tmp_path / "b.txt", folders[1], CLASSES[::-1].index)
    expected = load_domains(*folders)
    for pair in [(source, target), (folders[0], target), (source, folders[1])]:
        domains = load_domains(*pair)
        assert domains.classes == list(CLASSES)
        assert_same_images_and_labels(domains.source, expected.source)
        assert_same_images_and_labels(domains.target, expected.target)


def test_a_corrected_line_keeps_its_label_and_does_not_undo_the_match_by_folders(folders, tmp_path):
    source = write_list(tmp_path / "a.txt", folders[0], CLASSES.index)
    source.write_text(source.read_text().replace(".png 0", ".png 2", 1))
    domains = load_domains(source, write_list(tmp_path / "b.txt", folders[1], CLASSES[::-1].index))
    assert [domains.source.labels.count(name) for name in CLASSES] == [6, 7, 8]
    assert_same_images_and_labels(domains.target, load_domains(*folders).target)


def test_paths_may_be_relative_to_the_root(folders, tmp_path, caplog):
    shutil.copytree(folders[0], tmp_path / "lists" / "source", ignore=shutil.ignore_patterns("*.png"))
    path = write_list(tmp_path / "lists" / "a.txt", folders[0])
    assert load_domains(path, folders[1], root=tmp_path).source.paths == load_domains(*folders).source.paths
    assert not caplog.text


def test_the_numbers_of_a_flat_target_mean_the_sources_numbers_and_never_a_position(folders, tmp_path, caplog):
    expected, number = load_domains(*folders), {"blue": 10, "green": 0, "red": 2}
    lines = [f"target/{image.name} {number[image.parent.name]:02}" for image in folders[1].glob("*/*")]
    for image in list(folders[1].glob("*/*")):
        image.rename(folders[1] / image.name)
    (tmp_path / "b.txt").write_text("\n".join(lines))
    source = write_list(tmp_path / "a.txt", folders[0], number.get)
    assert_same_images_and_labels(load_domains(source, tmp_path / "b.txt").target, expected.target)

    assert set(load_domains(folders[0], tmp_path / "b.txt").target.labels).isdisjoint(CLASSES)
    assert "match no source class, so their 39 images get no score: 00, 02, 10" in caplog.text
    assert load_domains(tmp_path / "b.txt", source).classes == ["00", "02", "10"]


def test_a_target_may_be_partly_labelled_and_a_source_may_not(folders, tmp_path, caplog):
    partly = write_list(tmp_path / "b.txt", folders[1], {"blue": "BLUE", "green": "", "red": "-1"}.get)
    target = load_domains(folders[0], partly).target
    labels = {Path(path).parent.name: label for path, label in zip(target.paths, target.labels, strict=True)}
    assert labels == {"blue": "blue", "green": None, "red": None}
    assert not caplog.text
    with pytest.raises(InputError, match=r"b.txt, line \d+.*there is no label"):
        load_domains(partly, folders[0])


@pytest.mark.parametrize(
    ("usual", "other"),
    [("cat", "CAT"), ("caf\u00e9", "cafe\u0301"), ("tabby_cat", "Tabby Cat"), ("backpack", "back-pack"), ("7", "007")],
)
def test_two_spellings_in_one_source_are_one_class(folders, tmp_path, caplog, usual, other):
    source = write_list(tmp_path / "a.txt", folders[0], {"blue": usual, "green": other, "red": "zebra"}.get)
    (folders[1] / "blue").rename(folders[1] / other.upper())
    domains = load_domains(source, folders[1])
    assert domains.classes == [usual, "zebra"]
    assert (domains.source.labels.count(usual), domains.target.labels.count(usual)) == (14, 13)
    assert f"{other} is taken for {usual}" in caplog.text
    assert len(load_domains(source, folders[1], class_aliases=f"{usual}={usual},{other}={other}").classes) == 3


def test_signs_keep_classes_apart_and_letters_need_a_decision(folders, tmp_path):
    source = write_list(tmp_path / "a.txt", folders[0], {"blue": "A", "green": "A-", "red": "A+"}.get)
    assert load_domains(source, folders[1]).classes == ["A", "A+", "A-"]
    source = write_list(tmp_path / "a.txt", folders[0], {"blue": "a", "green": "A", "red": "b"}.get)
    with pytest.raises(InputError, match=r"class_aliases=A=A,a=a\. If not, set data.class_aliases=A=a\."):
        load_domains(source, folders[1])
    assert load_domains(source, source, class_aliases="A=A,a=a").target.labels.count("A") == 7
    assert load_domains(source, folders[1], class_aliases="A=a").classes == ["a", "b"]


def test_missing_files_are_reported_with_their_lines_or_skipped(folders, tmp_path):
    path = write_list(tmp_path / "a.txt", folders[0])
    # A file of the same name in another domain must not be used in its place.
    elsewhere = next(folders[1].glob("red/*")).relative_to(folders[1])
    path.write_text(f"\nsource/red/gone.png red\n{path.read_text()}\nsource/{elsewhere} red")
    with pytest.raises(InputError, match=r"(?s)a.txt, line 2: there is no file 'source/red/gone.png'.*line 24:"):
        load_domains(path, folders[1])
    assert len(load_domains(path, folders[1], skip_unreadable=True).source.paths) == 21


def test_a_list_from_another_machine_finds_its_own_domain_below_the_root(folders, tmp_path, caplog):
    for name, folder in {"Real World/images": folders[0], "Art": folders[0]}.items():
        shutil.copytree(folder, tmp_path / "copy" / name)
    (tmp_path / "lists").mkdir()
    path = write_list(tmp_path / "lists" / "a.txt", folders[0], prefix="D:\\data\\RealWorld\\")
    with pytest.raises(InputError, match=r"a.txt, line 1: there is no file.*Set data.source_root"):
        load_domains(path, folders[1])
    source = load_domains(path, folders[1], root=tmp_path / "copy").source
    assert_same_images_and_labels(source, load_domains(*folders).source)
    assert all("/Real World/" in file for file in source.paths)
    assert "is taken to be" in caplog.text

    shutil.rmtree(tmp_path / "copy" / "Real World")
    with pytest.raises(InputError, match="None of the list's images was found"):
        load_domains(path, folders[1], root=tmp_path / "copy")


@pytest.mark.skipif(not (SHARED_DATA / "list-samples").is_dir(), reason=f"needs real lists in {SHARED_DATA}")
def test_real_lists_are_read(folders):
    samples = SHARED_DATA / "list-samples"
    for name, classes in {
        "domainnet-*_t*": "domainnet-classes.txt",
        "office-home-R*": "office-home-classes.txt",
    }.items():
        names, lines = (samples / classes).read_text().split(), read_list(Folder(samples), min(samples.glob(name)).name)
        assert len(lines) == 40
        assert [names[int(line.label)] for line in lines] == [line.path.split("/")[-2] for line in lines]
    amazon = load_domains(samples / "office31-amazon_31.txt", folders[1], root=SHARED_DATA / "office31").source
    assert len(amazon.paths) == 40
    assert [path.split("/")[-4:-1] for path in amazon.paths] == [["amazon", "images", name] for name in amazon.labels]
