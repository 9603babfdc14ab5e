"""Tables of features: which tables are such, which columns count, and how columns and rows are matched."""

import csv

import numpy as np
import pandas as pd
import pytest

import uda_jax
from tests.support import assert_same_images_and_labels, load_domains, read_predictions, tiny_config
from uda_jax import InputError, train_and_evaluate
from uda_jax.data.feature_files import is_feature_file
from uda_jax.data.settings import DataSettings
from uda_jax.main import main

LABELS, ORDER = np.arange(30) % 3, np.random.default_rng(1).permutation(30)
SOURCE, TARGET = (3 * np.eye(12)[LABELS] + np.random.default_rng(0).random((2, 30, 12))).astype(np.float32)


def frame(rows, **more):
    return pd.DataFrame(rows.astype(float)).add_prefix("f").assign(**{"label": LABELS} | more)


@pytest.fixture
def save(tmp_path):
    def save(name, table, **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (table.to_parquet if name.endswith("parquet") else table.to_csv)(tmp_path / name, **{"index": False} | options)
        return tmp_path / name

    return save


@pytest.fixture
def assert_is_clean(save):
    def check(source, target, **keys):
        clean = load_domains(save("clean1.csv", frame(SOURCE)), save("clean2.csv", frame(TARGET)), "features")
        assert is_feature_file(source)
        found = load_domains(source, target, "features", **keys)
        assert_same_images_and_labels(found.source, clean.source)
        assert_same_images_and_labels(found.target, clean.target)
        return found

    return check


@pytest.mark.parametrize("ending", ["csv", "parquet"])
@pytest.mark.parametrize(
    "change",
    [
        lambda table: table[sorted(table.columns)],
        lambda table: table[table.columns[::-1]].rename(columns=str.upper),
        lambda table: table.assign(site="a", age=4.5)[["age", *table.columns[::-1], "site"]],
        lambda table: table.rename(columns=lambda name: name.removeprefix("f")),
    ],
)
def test_columns_are_matched_by_name(save, assert_is_clean, ending, change):
    assert_is_clean(save(f"a.{ending}", frame(SOURCE)), save(f"b.{ending}", change(frame(TARGET))))


def test_numbers_as_names_are_matched_in_any_order(save):
    target = save("b.csv", pd.DataFrame(SOURCE).rename(columns=str).sort_index(axis=1))
    domains = load_domains(save("a.csv", pd.DataFrame(SOURCE).assign(label=LABELS)), target, "features")
    np.testing.assert_array_equal(domains.target.pixels[:], domains.source.pixels[:])


@pytest.mark.parametrize(
    ("old", "new", "message"), [("f3", "g3", "lacks the columns f3"), ("more", "f4", "two features are named f4")]
)
def test_a_column_that_is_absent_or_doubled_is_named(save, old, new, message):
    target = save("b.csv", frame(TARGET, more=0.5).rename(columns={old: new}))
    with pytest.raises(InputError, match=message):
        load_domains(save("a.csv", frame(SOURCE)), target, "features")


def test_a_model_predicts_and_adapts_by_the_names_that_it_stores(save, tmp_path):
    config = tiny_config(save("a.csv", frame(SOURCE)), save("b.csv", frame(TARGET)), train__steps=40)
    train_and_evaluate(config, run := tmp_path / "run")
    new = save("new.csv", frame(TARGET).iloc[:, ::-1])
    assert uda_jax.load(run).predict(new).labels == list(map(str, LABELS))
    assert main(["predict", str(run), f"--input={new}", f"--output={tmp_path / 'new/predictions.csv'}"]) == 0
    assert [int(row["label"]) for row in read_predictions(tmp_path / "new")] == list(LABELS)
    config.train.start_from, config.data.source, config.data.target = str(run), str(new), str(new)
    train_and_evaluate(config, tmp_path / "again")
    assert uda_jax.load(tmp_path / "again").predict(TARGET).labels == list(map(str, LABELS))


@pytest.mark.parametrize(
    "numbers",
    [{"row": range(1, 31)}, {"X": ORDER}, {"sample": ORDER * 2}, {"n": np.arange(30) ** 5}, {"Unnamed: 0.1": LABELS}],
)
def test_row_numbers_are_no_feature(save, assert_is_clean, numbers):
    assert_is_clean(
        *(save(name, frame(rows, **numbers), index=True) for name, rows in (("a.csv", SOURCE), ("b.csv", TARGET)))
    )


@pytest.mark.parametrize("values", [LABELS + 20, np.random.default_rng(0).permutation(10**5)[:30]])
def test_measurements_in_whole_numbers_stay_features(save, values):
    target = save("b.csv", frame(TARGET, area=range(30)))
    assert load_domains(save("a.csv", frame(SOURCE, area=values)), target, "features").target.pixels.row_shape == (13,)


@pytest.mark.parametrize(
    ("columns", "keys", "expected"),
    [
        ({"patient": LABELS, "x_coord": ORDER, "y_coord": ORDER}, {}, False),
        ({"patient": LABELS, "slide": ORDER, "age": ORDER / 7}, {}, False),
        ({"patient": LABELS, "x_coord": ORDER, "y_coord": ORDER}, {"dataset": "features"}, True),
        ({"length": ORDER / 3, "width": ORDER / 7, "petals": LABELS}, {}, True),
        ({"patient": ORDER, "width": ORDER / 7, "age": ORDER / 7}, {"path_column": "patient"}, False),
        ({f"pixel{column}": ORDER for column in range(64)}, {}, True),
        ({"file": "a.jpg"} | {f"{axis}{column}": ORDER / 31 for axis in "xy" for column in range(4)}, {}, False),
        ({"file": "a.jpg"} | {f"prob_{column}": ORDER / 31 for column in range(10)}, {}, False),
        ({"photo": "a.jpg"} | {f"embedding_{column}": ORDER / 31 for column in range(4)}, {}, True),
    ],
)
def test_what_counts_as_a_table_of_features(save, columns, keys, expected):
    for name in ("a.csv", "a.parquet"):
        assert is_feature_file(save(name, pd.DataFrame(columns | {"label": LABELS})), DataSettings(**keys)) == expected


def test_a_few_whole_numbers_are_refused_with_both_remedies(save, tmp_path):
    table = pd.DataFrame({"patient": ORDER // 6, "x_coord": ORDER * 96, "y_coord": ORDER, "tumor": LABELS})
    config = tiny_config(save("a.csv", table), save("b.csv", table[::-1]), data__label_column="tumor")
    with pytest.raises(InputError, match=r"data.path_column.*data.dataset=features"):
        train_and_evaluate(config, tmp_path / "run")


def test_embeddings_in_parquet_with_names_times_and_shards(save, assert_is_clean, tmp_path):
    def table(rows):
        more = {"file_name": [f"{row}.jpg" for row in range(30)], "taken": pd.to_datetime(10**18 + ORDER), "width": 640}
        return pd.DataFrame({"clip": [[0.5]] * 30, "embedding": list(rows), "label": LABELS} | more)

    both = save("both.parquet", pd.concat([table(TARGET).assign(site="b"), table(SOURCE).assign(site="a")]))
    assert "7.jpg" in assert_is_clean(both, both, source_rows="site=a", target_rows="site=b").target.paths
    for number in (0, 1):
        save(f"shards/train-{number}-of-2.parquet", table(SOURCE)[number::2])
    assert_is_clean(tmp_path / "shards", save("wide.parquet", frame(TARGET, taken=pd.to_datetime(ORDER))))
    with pytest.raises(InputError, match="embedding of row 30 is missing or too short"):
        load_domains(save("bad.parquet", table([*SOURCE[:-1], None])), both, "features")


@pytest.mark.parametrize("separator", ["/", "\\"])
def test_labels_that_number_the_folders_follow_the_folders(save, separator):
    names = np.array(["ant", "bee", "cow"])
    files = {"filenames": [f"{name}{separator}{row}.jpg" for row, name in enumerate(names[LABELS])]}
    source = save("a.csv", frame(SOURCE, **files))
    without_ants = save("b.csv", frame(SOURCE, label=LABELS - 1, **files)[LABELS > 0])
    for target in (without_ants, save("c.csv", frame(SOURCE)), save("d.csv", frame(SOURCE, label=LABELS + 1))):
        domains = load_domains(source, target, "features")
        assert domains.classes == list(names)
        assert list(domains.target.labels) == list(names[domains.target.pixels[:].argmax(axis=1)])
    assert load_domains(source, source, "features", class_aliases="0=x,1=y,2=z").classes == ["x", "y", "z"]


def test_rows_in_another_order_neither_keep_old_predictions_nor_take_other_labels(save, tmp_path):
    source, target = save("a.csv", frame(SOURCE)), save("b.csv", frame(TARGET))
    train_and_evaluate(tiny_config(source, target, train__steps=40), tmp_path / "run")
    with (tmp_path / "run" / "to_label.csv").open(newline="") as file:
        table = pd.DataFrame(csv.DictReader(file))[:12]
    filled = save("filled.csv", table.assign(label=[LABELS[int(path.rpartition("/")[2])] for path in table["path"]]))

    save("b.csv", frame(TARGET).iloc[ORDER])
    with pytest.raises(InputError, match="rows are now in another order"):
        train_and_evaluate(tiny_config(source, target, train__steps=40), tmp_path / "run")
    labelled = load_domains(source, target, "features", target_labelled=str(filled)).labelled
    assert list(map(int, labelled.labels)) == list(labelled.pixels[:].argmax(axis=1))
    assert len(labelled.labels) == 12

    save("b.csv", frame(TARGET + 1))
    with pytest.raises(InputError, match=r"line 2: the target no longer has the content.*remove the column checksum"):
        load_domains(source, target, "features", target_labelled=str(filled))
