"""Commands replace only the files that they wrote, and never an input."""

import json
import shutil

import pytest

from tests.support import contents, when_step_begins
from uda_jax import InputError, train_and_evaluate
from uda_jax.main import main
from uda_jax.storage.outputs import RECORD, OutputFolder

PREDICT = ["predict", "run", "--input=photos"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ([*PREDICT, "--output=mine/a.csv"], "a.csv"),
        ([*PREDICT, "--features=mine/a.npz"], "a.npz"),
        ([*PREDICT, "--scores=mine/a.json"], "a.json"),
        (["report", "run", "--output=mine/a.html"], "a.html"),
        (["report", "run", "--figures=mine"], "noise.pdf"),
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


def edit(path):
    path.write_bytes(edited := path.read_bytes().replace(b"e", b"E", 1))
    return edited


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ([*PREDICT, "--output=a.csv"], "a.csv"),
        ([*PREDICT, "--scores=a.json"], "a.json"),
        (["export", "run"], "run/export/MODEL_CARD.md"),
        pytest.param(["report", "run"], "run/report.html", marks=pytest.mark.full),
        pytest.param(
            ["data", "--config=quickstart", "--workdir=new"], "new/data_check/counts.csv", marks=pytest.mark.full
        ),
    ],
)
def test_an_edited_output_stops_the_command(moved, tmp_path, capsys, command, name):
    assert main(command) == 0
    edited = edit(tmp_path / name)
    assert main(command) == 2
    assert f"{name}, which has been changed since" in capsys.readouterr().err
    assert (tmp_path / name).read_bytes() == edited


def test_predictions_are_rebuilt_if_cut_and_kept_if_edited(make_config, tmp_path):
    train_and_evaluate(make_config(), run := tmp_path / "run")
    whole = (path := run / "predictions.csv").read_bytes()
    for size in (5, len(whole) // 2, whole.rindex(b"\n", 0, -1) + 1):
        path.write_bytes(whole[:size])
        train_and_evaluate(make_config(), run)
        assert path.read_bytes() == whole

    path.write_bytes(edited := whole.replace(b"/blue/", b"/b/"))
    train_and_evaluate(make_config(), run)
    with pytest.raises(InputError, match=r"predictions.csv, which has been changed since"):
        train_and_evaluate(make_config(train__extra_steps=2), run)
    assert path.read_bytes() == edited

    path.write_bytes(whole[:-9])
    with when_step_begins(7, lambda: path.write_bytes(edited)):
        train_and_evaluate(make_config(train__extra_steps=2), run)
    assert (run / "predictions.kept-1.csv").read_bytes() == edited != path.read_bytes()


def test_a_workdir_without_a_record_goes_on_and_keeps_what_may_be_edited(make_config, tmp_path):
    train_and_evaluate(make_config(), run := tmp_path / "run")
    (run / RECORD).unlink()
    (run / "report.html").write_text("An earlier report.")
    train_and_evaluate(make_config(train__extra_steps=2), run)
    assert {path.name for path in run.glob("*.kept-*")} == {"report.kept-1.html", "label.kept-1.html"}
    assert (run / "report.kept-1.html").read_text() == "An earlier report."


def test_a_command_that_is_killed_after_writing_the_record_still_knows_the_old_file(tmp_path):
    outputs = OutputFolder("--output", tmp_path)
    for content in (b"first", b"second", b"third"):
        outputs.write({"a.csv": content})
    (tmp_path / "a.csv").write_bytes(b"second")
    outputs.check(["a.csv"])
    (tmp_path / "a.csv").write_bytes(b"first")
    with pytest.raises(InputError, match="has been changed"):
        outputs.check(["a.csv"])


def test_a_finished_run_is_refused_once_its_images_have_swapped_names(make_config, folders, tmp_path):
    train_and_evaluate(make_config(), tmp_path / "run")
    target = folders[1].rename(tmp_path / "moved")
    train_and_evaluate(make_config(data__target=str(target)), tmp_path / "run")
    first, second = sorted(target.glob("red/*"))[:2]
    first.rename(tmp_path / "aside"), second.rename(first), (tmp_path / "aside").rename(second)
    with pytest.raises(InputError, match="its images have other names"):
        train_and_evaluate(make_config(data__target=str(target)), tmp_path / "run")


def test_lost_files_of_a_finished_run_are_rebuilt(make_config, tmp_path):
    result, run = train_and_evaluate(make_config(), tmp_path / "run"), tmp_path / "run"
    before = {name: (run / name).read_bytes() for name in ("predictions.csv", "model.safetensors", "metrics.jsonl")}
    (run / "predictions.csv").unlink()
    (run / "model.safetensors").write_bytes(before["model.safetensors"][:-100])
    assert train_and_evaluate(make_config(), run) == result
    assert {name: (run / name).read_bytes() for name in before} == before
    shutil.rmtree(run / "checkpoints")
    (run / "predictions.csv").unlink()
    assert train_and_evaluate(make_config(), run) == result
    assert (run / "predictions.csv").read_bytes() == before["predictions.csv"]
    (run / "analysis.npz").unlink()
    with pytest.raises(InputError, match=r"no checkpoint.*analysis\.npz"):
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
    assert (
        main(["predict", "run", "--input=new.csv", "--scores=a.json", *(f"--config.data.{key}" for key in keys)]) == 0
    )
    assert json.loads((tmp_path / "a.json").read_text())["per_class"]["<script>"]["images"] == 4
