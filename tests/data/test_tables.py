"""Tables as public datasets have them, and the keys that say how to read them."""

import io
import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.support import CLASSES, assert_same_images_and_labels, load_domains
from uda_jax import InputError
from uda_jax.data.feature_files import is_feature_file
from uda_jax.tasks.domains import overlap_warnings


@pytest.fixture
def flat(folders, tmp_path):
    """The source's images in `set/train`, with numbers as names. Returns each number with its class."""
    (tmp_path / "set" / "train").mkdir(parents=True)
    files = sorted(folders[0].glob("*/*"), key=lambda file: file.name)
    for number, file in enumerate(files):
        shutil.copy(file, tmp_path / "set" / "train" / f"{number:03}.png")
    return [(f"{number:03}", file.parent.name) for number, file in enumerate(files)]


@pytest.fixture
def table(flat, tmp_path):
    def write(header, line, name="set/labels.csv"):
        rows = [
            line.format(id=path, label=label, site="ab"[int(path) % 2], number=CLASSES.index(label), hot=one_hot(label))
            for path, label in flat
        ]
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join([header] * bool(header) + rows) + "\n")
        return tmp_path / name

    return write


@pytest.fixture
def assert_is_source(folders):
    def check(name, **keys):
        assert_same_images_and_labels(load_domains(name, folders[1], **keys).source, load_domains(*folders).source)

    return check


def one_hot(label):
    return ",".join(str(int(label == name)) for name in CLASSES)


def as_people_save(text):
    yield text.encode()
    yield text.replace("\n", "\r\n").encode("utf-8-sig")
    yield text.replace(",", "\t").encode("utf-16")
    if "," in text:
        width = text.partition("\n")[0].count(",")
        yield f"Export{',' * width}\n{',' * width}\n{text}{',' * width}\n".replace(",", ";").encode("cp1252")
        yield "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in text.splitlines()).encode()


@pytest.mark.parametrize(
    ("header", "line", "keys"),
    [
        ("id,label", "{id},{label}", {}),
        ("Id,Breed", "{id},{label}", {}),
        ("", "{id},{label}", {}),
        ("", "{id} {label}", {}),
        ("id,photo,class", "7,train/{id}.png,{label}", {}),
        ("filename,blue,green,red", "{id}.png,{hot}", {}),
        ("file,site,blue,green,red", "{id}.png,{site},{hot}", {"label_column": "blue+green+red"}),
        ("lesion,isic,dx,age", "L{id},{id},{label},50", {"path_column": "ISIC", "label_column": "dx"}),
        ("lesion,isic,dx,age", "L{id},{id},{label},50", {"path_column": "2", "label_column": "3"}),
        ("photo,site,kind", "train/{id}.png,{site},{label}", {"label_column": "kind"}),
        ("", "{label},train/{id}.png", {"path_column": "2"}),
        ("", "train/{id}.png {label} {site}", {"label_column": "2"}),
        ("", "train/{id}.png  {site}    {label}", {"label_column": "3"}),
    ],
)
def test_a_table_equals_the_folders_however_it_is_saved(table, assert_is_source, header, line, keys):
    path = table(header, line)
    for content in as_people_save(path.read_text()):
        path.write_bytes(content)
        assert_is_source(path, **keys)


@pytest.mark.parametrize(
    ("header", "line", "keys", "message"),
    [
        ("path,site,kind", "train/{id}.png,{site},{label}", {}, r"2 site \(such as 'a'\).*Set data.label_column"),
        ("", "train/{id}.png {label} {site}", {}, "Set data.label_column"),
        ("", "train/{id}.png {number} {site}", {}, "Set data.label_column"),
        ("lesion,isic,label", "L{id},{id},{label}", {}, "Set data.path_column"),
        ("file,kind,male,female", "{id}.png,{label},1,0", {}, "Set data.label_column"),
        ("file,blue,green,red,dark", "{id}.png,{hot},1", {}, "line 2 is marked as both"),
        ("id,label", "{id},{label}", {"label_column": "dx"}, "no column 'dx'"),
        ("id,label,site", "{id},{label},{site}", {"source_rows": "site=c"}, "That column holds a, b"),
        ("id,label,site", "{id},{label},{site}", {"source_rows": "site"}, "Write column=value"),
        ("id,label", "{id},{label}", {"source_root": "nowhere"}, "data.source_root: there is no folder"),
    ],
)
def test_what_can_be_read_in_two_ways_is_refused(table, folders, header, line, keys, message):
    with pytest.raises(InputError, match=message):
        load_domains(table(header, line), folders[1], **keys)


def test_labels_of_several_words_stay_whole(table, folders):
    for line, keys in [("dark {label}", {}), ("{label} {site}", {"label_column": "2+3"}), ('"{label} {site}"', {})]:
        classes = load_domains(table("", f"train/{{id}}.png {line}"), folders[1], **keys).classes
        assert all(" " in name for name in classes)


def test_json_lines_and_a_folders_metadata(table, assert_is_source, folders, tmp_path):
    path = table("", '{{"file_name": "{id}.png", "label": "{label}", "more": null}}', "set/train/metadata.jsonl")
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert_is_source(path)
    assert_is_source(path.parent)
    table("file_name,label", "{id}.png,{label}", "set/train/metadata.csv")
    path.write_text("[1]")
    assert_is_source(shutil.make_archive(tmp_path / "packed", "gztar", tmp_path / "set"))
    assert_same_images_and_labels(load_domains(folders[1], path.parent).target, load_domains(*folders).source)
    with pytest.raises(InputError, match="line 1: this is no JSON object"):
        assert_is_source(path)


def test_metadata_without_labels_leaves_the_class_folders_as_they_are(folders, assert_is_source):
    rows = [f"{file.relative_to(folders[0])},a photo,{n}" for n, file in enumerate(folders[0].glob("*/*"))]
    for header in ("file_name,text,size", "file_name,text"):
        (folders[0] / "metadata.csv").write_text("\n".join([header, *rows]))
        assert len(load_domains(*folders).classes) == 3
        rows = [row.rpartition(",")[0] for row in rows]


def test_parquet_shards_with_embedded_images_and_class_names(flat, assert_is_source, folders, tmp_path):
    names = CLASSES[::-1]
    info = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})}

    def write(name, images):
        rows = [{"image": image(path), "label": names.index(label)} for image, its in images for path, label in its]
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows).replace_schema_metadata(info), tmp_path / name)
        return tmp_path / name

    def embedded(path):
        return {"bytes": (tmp_path / "set" / "train" / f"{path}.png").read_bytes(), "path": None}

    for number in (0, 1):
        write(f"hub/train-0000{number}-of-00002.parquet", [(embedded, flat[number::2])])
    assert_is_source(tmp_path / "hub")
    assert_is_source(write("set/paths.parquet", [(lambda path: {"bytes": None, "path": f"train/{path}.png"}, flat)]))
    assert len(load_domains(folders[0], tmp_path / "hub", target_rows="label=red").target.paths) == 7
    test = write("hub/test-00000-of-00001.parquet", [(embedded, flat)])
    with pytest.raises(InputError, match="Parquet files of several kinds"):
        assert_is_source(tmp_path / "hub")
    test.write_bytes(io.BytesIO(test.read_bytes()).read(500))
    with pytest.raises(InputError, match="as Parquet"):
        assert_is_source(test)


def test_one_table_gives_both_domains_only_with_their_rows(table, flat):
    path = table("path,label,site,year", "train/{id}.png,{label},{site},2020.0")
    with pytest.raises(InputError, match=r"3 site.*data.source_rows"):
        load_domains(path, path)
    domains = load_domains(path, path, source_rows="Site = A, year=2020", target_rows="site!=a,label=red,label=blue")
    assert sorted(Path(path).stem for path in domains.source.paths) == [path for path, _ in flat[::2]]
    assert sorted(Path(path).stem for path in domains.target.paths) == [
        path for path, name in flat[1::2] if name != "green"
    ]
    assert not overlap_warnings(domains)
    (warning,) = overlap_warnings(load_domains(path, path, source_rows="site=a"))
    assert warning["message"].startswith("11 of the 21 scored images")


def test_bare_names_are_never_bound_to_another_folder(table, assert_is_source, folders, tmp_path):
    path, test = table("", "{id}.png {label}", "set/train_labels.txt"), tmp_path / "set" / "test"
    assert_is_source(path)
    test.mkdir()
    shutil.copy(next(folders[1].glob("*/*")), test / "005.png")
    with pytest.raises(InputError, match=r"test/005.png or .*train/005.png. Set data.source_root"):
        load_domains(path, folders[1], skip_unreadable=True)
    assert_is_source(path, source_root=str(tmp_path / "set" / "train"))
    shutil.rmtree(test)
    with pytest.raises(InputError, match=r"another split. Set data.target_root"):
        load_domains(folders[0], path.rename(path.with_name("testLabels.txt")))


def test_paths_may_start_from_the_folder_above(table, assert_is_source, caplog):
    assert_is_source(table("", "train/{id}.png {label}", "set/image_list/a.txt"))
    assert not caplog.text


def test_minus_one_is_no_class_unless_the_other_is_one(table, folders, flat, caplog):
    path = table("", "train/{id}.png {number}")
    text = path.read_text()
    path.write_text(f"{text}train/000.png -1")
    assert load_domains(path, folders[1]).classes == ["0", "1", "2"]
    assert "Leaving out the 1 images" in caplog.text
    path.write_text(text.replace(" 2", " -1"))
    with pytest.raises(InputError, match="has the labels -1, 0 and 1"):
        load_domains(path, folders[1])
    assert load_domains(path, path, class_aliases="-1=-1").target.labels.count("-1") == 7
    assert len(load_domains(path, folders[1], class_aliases="-1=").source.paths) == 14
    path.write_text(text.replace(" 2", " -1").replace(" 0", " 1"))
    assert load_domains(path, path).target.labels.count("-1") == 7


def test_a_target_of_zeros_is_not_scored(table, caplog):
    source, target = table("", "train/{id}.png {number}"), table("", "train/{id}.png 0", "set/target.txt")
    assert set(load_domains(source, target).target.labels) == {None}
    assert "placeholder" in caplog.text
    assert set(load_domains(source, target, class_aliases="0=0").target.labels) == {"0"}


def test_classes_match_without_separators_or_through_aliases(folders):
    expected = load_domains(*folders).target
    for old, new in {"blue": "Bl-ue", "green": "Lime, light", "red": "Crimson"}.items():
        (folders[1] / old).rename(folders[1] / new)
    assert_same_images_and_labels(
        load_domains(*folders, class_aliases="crimson = Red, Lime, light=green").target, expected
    )
    for aliases, message in {"Crimson=rot": "no class named rot", "Crimson": "Write old=new"}.items():
        with pytest.raises(InputError, match=message):
            load_domains(*folders, class_aliases=aliases)


def test_a_link_that_points_to_itself_is_named(folders, caplog):
    for name in ("loop.png", "loop"):
        (folders[1] / "red" / name).symlink_to(name)
    with pytest.raises(InputError, match=r"red/loop.png: Too many levels"):
        load_domains(*folders)
    assert "red/loop, a symbolic link that leads nowhere" in caplog.text
    assert len(load_domains(*folders, skip_unreadable=True).target.paths) == 39


@pytest.mark.parametrize("tables", [["train/metadata.csv", "validation/metadata.csv"], ["metadata.csv"]])
def test_the_splits_of_a_folder_with_metadata_never_train_together(flat, folders, tmp_path, tables):
    (tmp_path / "set" / "validation").mkdir()
    files = {f"{'validation' if int(path) < 6 else 'train'}/{path}.png": label for path, label in flat}
    for file in files:
        (tmp_path / "set" / "train" / Path(file).name).rename(tmp_path / "set" / file)
    for name in tables:
        start = name.removesuffix("metadata.csv")
        rows = [f"{file.removeprefix(start)},{label}" for file, label in files.items() if file.startswith(start)]
        (tmp_path / "set" / name).write_text("\n".join(["file_name,label", *rows]))
    with pytest.raises(InputError, match=r"are splits, not classes.*set/train"):
        load_domains(tmp_path / "set", folders[1])
    assert len(load_domains(folders[0], tmp_path / "set").target.paths) == 21


@pytest.fixture
def coco(flat, tmp_path):
    def write(**changes):
        tables = {
            "info": {},
            "images": [
                {"id": f"i{path}", "file_name": f"train/{path}.png", "location": int(path) % 2} for path, _ in flat
            ],
            # An image may have several boxes of its category.
            "annotations": [
                {"image_id": f"i{path}", "category_id": 9 - CLASSES.index(name)} for path, name in flat * 2
            ],
            "categories": [{"id": 9 - number, "name": name} for number, name in enumerate(CLASSES)],
        }
        tables |= {name: change(tables[name]) for name, change in changes.items()}
        (tmp_path / "set" / "coco.json").write_text(json.dumps(tables, indent=1), encoding="utf-8-sig")
        return tmp_path / "set" / "coco.json"

    return write


def test_cocos_json_gives_each_image_its_category(coco, assert_is_source, folders):
    assert_is_source(coco())
    assert len(load_domains(coco(), coco(), source_rows="location=0", target_rows="location=1").target.paths) == 10
    assert load_domains(folders[0], coco(annotations=lambda rows: rows[:5])).target.labels.count(None) == 16
    with pytest.raises(InputError, match=r"train/000.png has the categories \w+, \w+"):
        assert_is_source(
            coco(annotations=lambda rows: [*rows, *({"image_id": "i000", "category_id": 9 - n} for n in (0, 1))])
        )


@pytest.mark.parametrize("name", ["a.json", "a.txt"])
@pytest.mark.parametrize(
    "text",
    [
        '{"000.png": "red",\n"001.png": "blue"}',
        '[{"path": "000.png", "label": "red"}]',
        '{"images": [1, 2',
        '["0.png"]',
    ],
)
def test_any_other_json_is_refused_as_json(assert_is_source, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="is JSON, but not COCO's"):
        assert_is_source(tmp_path / name)


def test_times_in_a_parquet_file_do_no_harm(flat, assert_is_source, tmp_path):
    moments = range(10**18, 10**18 + len(flat))
    columns = {"path": [f"train/{path}.png" for path, _ in flat], "label": [label for _, label in flat]}
    columns["taken"] = pyarrow.array(moments, pyarrow.timestamp("ns", "UTC"))
    columns["far"] = pyarrow.array(moments, pyarrow.timestamp("us"))  # Neither Python nor pandas has such a year.
    columns["exposure"] = pyarrow.array(moments, pyarrow.duration("ns"))
    columns["exif"] = pyarrow.StructArray.from_arrays([columns["far"]], ["time"])
    columns["box"] = [[0.1, 0.2, 0.3, 0.4]] * len(flat)
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "set" / "a.parquet")
    assert not is_feature_file(path)
    assert_is_source(path)
