"""Commands replace only the files that they wrote, and never an input."""

import json
import shutil

import pytest

from tests.support import contents
from uda_jax import InputError, train_and_evaluate
from uda_jax.main import main

PREDICT = ["predict", "run", "--input=photos"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ([*PREDICT, "--output=mine/a.csv"], "a.csv"),
        ([*PREDICT, "--features=mine/a.npz"], "a.npz"),
        ([*PREDICT, "--scores=mine/a.json"], "a.json"),
        (["report", "run", "--output=mine/a.html"], "a.html"),
        *(
            (["export", "run", "--output=mine"], name)
            for name in ("model.json", "weights.safetensors", "MODEL_CARD.md")
        ),
        *((["--config=quickstart", "--workdir=mine"], name) for name in ("report.html", "analysis.npz")),
        (["data", "--config=quickstart", "--workdir=mine"], "data_check/duplicates.csv"),
        (["sweep", "--config=quickstart", "--workdir=mine"], "table.md"),
    ],
)
def test_a_file_of_the_users_is_kept(moved, tmp_path, capsys, command, name):
    (path := tmp_path / "mine" / name).parent.mkdir(parents=True)
    path.write_text("path,label\nmy own,work\n")
    assert main(command) == 2
    assert f"would replace {path}" in capsys.readouterr().err
    assert contents(tmp_path / "mine") == {path: b"path,label\nmy own,work\n"}


def test_our_own_files_are_replaced_unless_they_are_the_input(moved, tmp_path, capsys):
    (tmp_path / "link").symlink_to(tmp_path)
    (tmp_path / "out" / ".incomplete-model.jax-1f").mkdir(parents=True)
    for _ in range(2):
        assert main([*PREDICT, "--output=in.csv", "--features=a.npz", "--scores=a.json"]) == 0
        assert main(["export", "run", "--output=out", "--onnx"]) == 0
    assert not list((tmp_path / "out").glob(".*"))
    assert main(["predict", "run", "--input=link/in.csv", "--output=in.csv"]) == 2
    assert "which is an input" in capsys.readouterr().err


def test_lost_files_of_a_finished_run_are_rebuilt(make_config, tmp_path):
    result, run = train_and_evaluate(make_config(), tmp_path / "run"), tmp_path / "run"
    before = {name: (run / name).read_bytes() for name in ("predictions.csv", "model.safetensors", "metrics.jsonl")}
    (run / "predictions.csv").unlink()
    (run / "model.safetensors").write_bytes(before["model.safetensors"][:-100])
    assert train_and_evaluate(make_config(), run) == result
    assert {name: (run / name).read_bytes() for name in before} == before
    shutil.rmtree(run / "checkpoints")
    (run / "predictions.csv").unlink()
    with pytest.raises(InputError, match=r"no checkpoint.*predictions\.csv"):
        train_and_evaluate(make_config(), run)


def test_several_targets_are_scored_together_and_apart(make_config, folders, tmp_path):
    (tmp_path / "other").mkdir()
    shutil.move(folders[1] / "red", tmp_path / "other")
    names = [str(folders[1]), str(tmp_path / "other")]
    result = train_and_evaluate(make_config(data__target=",".join(names)), tmp_path / "run")
    first, second = (result["targets"][name]["scores"] for name in names)
    assert (first["images"], second["images"], result["scores"]["images"]) == (26, 13, 39)
    assert second["accuracy"] == result["scores"]["per_class"]["red"]["recall"]
    assert (2 * first["accuracy"] + second["accuracy"]) / 3 == pytest.approx(result["scores"]["accuracy"])


def test_predict_takes_the_keys_that_say_how_to_read_its_input(moved, tmp_path):
    rows = [f'"{file}",{number % 3},x' for number, file in enumerate(sorted(tmp_path.glob("photos/<script>/*")))]
    (tmp_path / "new.csv").write_text("\n".join(["photo,site,kind", *rows]), encoding="utf-8")
    keys = ["label_column=kind", "target_rows=site=1", "class_aliases=x=<script>"]
    assert main(["predict", "run", "--input=new.csv", "--scores=a.json", *(f"--config.data.{it}" for it in keys)]) == 0
    assert json.loads((tmp_path / "a.json").read_text())["per_class"]["<script>"]["images"] == 4
