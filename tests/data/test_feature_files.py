"""Features that were computed elsewhere."""

import json

import h5py
import numpy as np
import pytest
import scipy.io

import uda_jax
from tests.support import (
    assert_reproduces,
    assert_same_bits,
    load_domains,
    read_checkpoint,
    read_predictions,
    tiny_config,
    upload,
)
from uda_jax import InputError, train_and_evaluate
from uda_jax.data.feature_files import is_feature_file
from uda_jax.main import main

LABELS = np.arange(30) % 3
SOURCE, TARGET = (3 * np.eye(5)[LABELS] + np.random.default_rng(0).random((2, 30, 5))).astype(np.float32)


@pytest.fixture
def save(tmp_path):
    def save(name, **arrays):
        np.savez(tmp_path / f"{name}.npz", **arrays)
        return tmp_path / f"{name}.npz"

    return save


def test_a_run_learns_from_them_predicts_them_and_ignores_the_targets_labels_and_order(save, tmp_path):
    source, changes = (
        save("source", features=SOURCE, labels=LABELS),
        {"train__steps": 40, "model__backbone": "resnet50"},
    )
    target = save("target", features=TARGET, labels=LABELS, paths=[f"photo{n}" for n in range(30)])
    assert train_and_evaluate(tiny_config(source, target, **changes), tmp_path / "run")["accuracy"]["last"] == 1
    assert {row["path"]: int(row["label"]) for row in read_predictions(tmp_path / "run")}["photo5"] == 2

    model = uda_jax.load(tmp_path / "run")
    found = model.predict(target)
    assert_reproduces(tmp_path / "run", zip(found.paths, found.labels, found.confidence, strict=True))
    assert model.predict(TARGET[:4]).labels == ["0", "1", "2", "0"]
    for wrong, message in ((TARGET[:, :4], "4 wide"), (TARGET[0], r"\[images, width\]"), (tmp_path, "an .npz file")):
        with pytest.raises(InputError, match=message):
            model.predict(wrong)

    train_and_evaluate(tiny_config(source, save("bare", features=TARGET[::-1]), **changes), tmp_path / "bare")
    assert_same_bits(read_checkpoint(tmp_path / "bare"), read_checkpoint(tmp_path / "run"))


@pytest.mark.full
def test_each_command_works_on_them_or_says_why_not(save, tmp_path, capsys):
    source, target = save("source", features=SOURCE, labels=LABELS), save("target", features=TARGET, labels=LABELS)
    workdir = f"--workdir={tmp_path / 'run'}"
    flags = ["--config=custom", f"--config.data.source={source}", f"--config.data.target={target}", workdir]
    assert main(["data", *flags]) == 0
    assert main([*flags, "--config.train.steps=40", "--config.train.baseline=True", "--config.method=pfan"]) == 0
    assert "target.npz/" in (tmp_path / "run/report.html").read_text()
    assert main(["predict", workdir, f"--input={target}", f"--scores={tmp_path / 'scores.json'}"]) == 0
    assert json.loads((tmp_path / "scores.json").read_text())["accuracy"] == 1
    for command in (["export", workdir], ["compile", "--devices=cpu-8", *flags], [*flags, "--config.method=dcan"]):
        capsys.readouterr()
        assert main(command) == 2
        assert "features" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arrays",
    [
        {"features": SOURCE.astype(np.float64), "labels": LABELS.astype(float)},
        {"Features": np.asfortranarray(SOURCE), "LABELS": LABELS[:, None], "notes": np.array([{}])},
        {"features": SOURCE, "labels": LABELS.astype(bytes)},
        {"X": SOURCE, "y": np.eye(3)[LABELS]},
        {"resnet50": SOURCE, "label": LABELS[None]},
        {"features": SOURCE[::-1], "labels": [f" {label}" for label in LABELS[::-1]]},
    ],
)
def test_every_form_gives_the_same_domain(save, arrays):
    clean = save("clean", features=SOURCE, labels=LABELS)
    domains = load_domains(save("source", **arrays), clean, "features")
    np.testing.assert_array_equal(domains.source.pixels[:], domains.target.pixels[:])
    assert domains.source.labels == domains.target.labels


def test_several_sources_a_test_set_and_a_bucket(save, bucket):
    first, second = (save(f"half{n}", features=SOURCE[n::2], labels=LABELS[n::2]) for n in (0, 1))
    target = upload(save("target", features=TARGET, labels=np.where(LABELS, LABELS, -1)), f"{bucket}/target.npz")
    domains = load_domains(f"{first},{second}", target, "features", target_test=str(first))
    assert [len(domain.paths) for domain in (domains.source, domains.target, domains.test)] == [30, 30, 15]
    assert domains.target.labels.count(None) == 10


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": SOURCE, "b": SOURCE}, "it has a, b, but no array named features"),
        ({"features": SOURCE}, "not every row"),
        ({"features": SOURCE, "labels": LABELS[1:]}, "30 rows of features, but"),
        ({"features": SOURCE, "labels": np.ones((30, 3))}, "do not mark one class in each row"),
        ({"features": SOURCE, "labels": LABELS + 0.5}, "neither a whole number"),
        ({"features": SOURCE, "labels": LABELS.astype(object)}, "Python objects"),
        ({"features": SOURCE[:0], "labels": LABELS[:0]}, r"float32\[0, 5\]"),
        ({"features": np.where(LABELS[:, None] == 2, 1e300, SOURCE.astype(float)), "labels": LABELS}, "row 2 of"),
        ({"features": SOURCE[:, :4], "labels": LABELS}, "widths differ: 4 in"),
    ],
)
def test_a_file_that_cannot_be_used_is_explained(save, arrays, message):
    with pytest.raises(InputError, match=message):
        load_domains(save("source", **arrays), save("target", features=TARGET), "features")


def test_features_do_not_mix_with_images_and_must_be_an_npz(save, folders, tmp_path):
    features = save("source", features=SOURCE, labels=LABELS)
    (tmp_path / "text.npz").write_text("1,2,3")
    for pair, message in (
        ((features, folders[1]), "data.target is .* works on features"),
        ((folders[0], features), "data.source is .* works on features"),
        ((features, tmp_path / "text.npz"), "cannot use"),
    ):
        with pytest.raises(InputError, match=message):
            train_and_evaluate(tiny_config(*pair), tmp_path / "run")


def as_csv(path, header, separator=",", decimal=".", rows=SOURCE):
    cells = [
        [*(repr(float(value)).replace(".", decimal) for value in row), str(n)]
        for row, n in zip(rows, LABELS, strict=True)
    ]
    path.write_text("\r\n".join([*header, *map(separator.join, cells)]), encoding="utf-8-sig")


def as_matlab_7_3(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["fts"], file["labels"] = SOURCE.T, LABELS[None] * 1.0


@pytest.mark.parametrize(
    ("name", "write", "keys"),
    [
        ("a.mat", lambda path: scipy.io.savemat(path, {"feas": SOURCE, "labels": LABELS[:, None]}), {}),
        ("a.mat", lambda path: scipy.io.savemat(path, {"fea": SOURCE.T, "gnd": LABELS}), {}),
        ("a.mat", as_matlab_7_3, {}),
        ("X_a.npy", lambda path: (np.save(path, SOURCE), np.save(path.with_name("y_a.npy"), LABELS)), {}),
        ("a.npy", lambda path: np.save(path, np.c_[LABELS, SOURCE]), {"label_column": "1"}),
        ("a.npz", lambda path: np.savez(path, features=SOURCE, kind=LABELS), {"label_column": "kind"}),
        ("a.csv", lambda path: as_csv(path, ["0,1,2,3,4,y"]), {}),
        ("a.csv", lambda path: as_csv(path, ["My features;;;;;", "", "a;b;c;d;e;Label"], ";", ","), {}),
        ("a.csv", lambda path: np.savetxt(path, np.c_[SOURCE, LABELS], delimiter=","), {"label_column": "6"}),
    ],
)
def test_every_kind_of_file_gives_the_same_domain(save, tmp_path, name, write, keys):
    write(tmp_path / name)
    assert is_feature_file(tmp_path / name)
    domains = load_domains(tmp_path / name, save("clean", features=SOURCE, labels=LABELS), "features", **keys)
    np.testing.assert_array_equal(domains.source.pixels[:], domains.target.pixels[:])
    assert domains.source.labels == domains.target.labels


@pytest.mark.parametrize("text", ["path,label,x,y\na.jpg,1,0.5,0.25", "id,label,age,size\n1,0,5.5,1.5", "1,0\n2,1"])
def test_a_table_of_images_with_a_few_numbers_holds_no_features(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert not is_feature_file(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("source", "target"), [(LABELS, LABELS + 1), (LABELS % 2 * 2 - 1,) * 2, (LABELS % 2, LABELS % 2 * 2 - 1)]
)
def test_classes_may_be_numbered_from_one_or_by_their_sign(save, source, target):
    files = save("a", features=SOURCE, labels=source), save("b", features=SOURCE, labels=target)
    domains = load_domains(*files, "features")
    assert list(domains.source.labels) == list(domains.target.labels)
    assert len(domains.source.labels) == 30
