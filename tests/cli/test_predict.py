import csv
import io
import json

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from tests.support import AWKWARD_CLASSES, assert_reproduces, contents, read_predictions, upload
from uda_jax import InputError, load, train_and_evaluate
from uda_jax.main import main


@pytest.fixture
def predict(moved, capsys):
    def predict(*flags, exit_code=0):
        assert main(["predict", "--workdir=run", *flags]) == exit_code
        output = capsys.readouterr()
        return list(csv.DictReader(io.StringIO(output.out))), output.err

    return predict


def test_a_moved_run_reproduces_its_predictions_and_scores(predict, moved, tmp_path, no_network):
    rows, log = predict("--input=photos", "--scores=scores.json", "--features")
    assert_reproduces(moved, [row.values() for row in rows])
    assert "'=cmd" in {row["label"] for row in rows}
    assert "These images look like the run's target" in log
    assert "On 39 labelled images" in log
    result = json.loads((moved / "result.json").read_text())
    drift = {"detected": False, "p_value": pytest.approx(0.505, abs=0.495)}
    expected = {"format_version": 1, **result["scores"], "gain": result["gain"], "drift": drift}
    assert json.loads((tmp_path / "scores.json").read_text()) == expected
    with np.load("features.npz") as saved:
        assert saved["paths"].tolist() == [row["path"] for row in rows]
        assert saved["features"].shape == (39, 16)
    assert not (tmp_path / "cache").exists()


def test_images_of_another_kind_get_a_low_confidence_and_no_estimate(predict, tmp_path):
    (tmp_path / "stripes").mkdir()
    for width in range(2, 8):
        stripes = np.uint8(255 * (np.arange(24) // width % 2))
        Image.fromarray(np.tile(stripes, (20, 1))).save(tmp_path / "stripes" / f"{width}.png")
    rows, log = predict("--input=stripes", "--scores=scores.json")
    assert "uda-jax adapt --workdir=run --input=stripes" in log
    assert "%" not in log
    assert max(float(row["confidence"]) for row in rows) < 0.4
    saved = json.loads((tmp_path / "scores.json").read_text())
    assert saved == {"format_version": 1, "drift": {"detected": True, "p_value": pytest.approx(0, abs=0.01)}}


@pytest.mark.full
def test_one_image_a_list_top_k_and_a_floor(predict, tmp_path):
    first, second = sorted(tmp_path.glob("photos/*/*"))[:2]
    (alone,), log = predict(f"--input={first}", "--top_k=3")
    assert "labelled" not in log
    confidences = [float(alone[name]) for name in ("confidence", "confidence_2", "confidence_3")]
    assert sum(confidences) == pytest.approx(1, abs=1e-5)
    assert confidences == sorted(confidences, reverse=True)

    (tmp_path / "list.txt").write_text(f"{second.relative_to(tmp_path)}\r\n{first}\r\n")
    rows, _ = predict("--input=list.txt")
    assert [row["path"] for row in rows] == [str(second), str(first)]
    floor = np.mean([float(row["confidence"]) for row in rows])
    assert predict("--input=list.txt", f"--min_confidence={floor}", "--output=out/predictions.csv")[0] == []
    for row, plain in zip(read_predictions(tmp_path / "out"), rows, strict=True):
        assert row == plain | ({"label": ""} if float(plain["confidence"]) < floor else {})


def test_files_pillow_images_and_arrays_give_the_same(moved, tmp_path):
    model, files = load(moved), sorted(tmp_path.glob("photos/*/*"))[::13]
    expected = model.predict(files)
    assert (model.classes, expected.paths) == (sorted(AWKWARD_CLASSES), list(map(str, files)))
    images = [Image.open(file) for file in files]
    for several in (iter(images), np.stack(images), [np.asarray(image.convert("RGBA")) for image in images]):
        np.testing.assert_array_equal(model.predict(several).probabilities, expected.probabilities)
    for one in (files[0], images[0], np.asarray(images[0])):
        assert model.predict(one).confidence == pytest.approx(expected.confidence[:1], abs=1e-5)
    for wrong, message in (([], "no image"), (np.zeros((8, 8, 3)), "uint8"), (["gone.png"], "gone.png")):
        with pytest.raises(InputError, match=message):
            model.predict(wrong)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--top_k=4", "between 1 and 3"),
        ("--min_confidence=80", "such as 0.8"),
        ("--checkpoint=best", "selected, last"),
        ("--input=nowhere", "--input: "),
        ("--output=photos", "ends in .csv"),
        ("--output=run/predictions.csv", "would replace"),
        ("--output=list.csv", "would replace"),
        ("--output=list.csv/labels.csv", "not a folder"),
        ("--recall=0.9", "Give a class and a share"),
        ("--recall==cmd:95", "above 0 and below 1"),
        ("--recall=cmd:0.9", "'=cmd'"),
        ("--config.data.resize=pad", "run's own settings"),
        ("--onnx", "is for: export"),
        ("photos", "one workdir"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(predict, tmp_path, flag, message):
    (tmp_path / "list.csv").write_text(f"path\n{next(tmp_path.glob('photos/*/*'))}\n")
    before = contents(tmp_path)
    assert message in predict("--input=list.csv", flag, exit_code=2)[1]
    assert contents(tmp_path) == before


@pytest.mark.full
def test_a_damaged_image_is_named_or_skipped(predict, tmp_path):
    (tmp_path / "photos" / "=cmd" / "broken.jpg").write_text("no")
    assert "broken.jpg: not an image" in predict("--input=photos", exit_code=2)[1]
    rows, log = predict("--input=photos", "--skip_unreadable")
    assert len(rows) == 39
    assert "broken.jpg" in log


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no finished run"),
        (b"cut", "damaged"),
        (safetensors.numpy.save({}), "not from uda-jax"),
        (safetensors.numpy.save({"a": np.zeros(1)}, {"uda_jax": '{"format_version": 99}'}), "newer"),
    ],
    ids=["missing", "damaged", "foreign", "newer"],
)
def test_a_model_that_cannot_be_opened_says_why(tmp_path, content, message):
    if content:
        (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.full
def test_every_command_works_in_a_bucket(make_config, folders, bucket, tmp_path, capsys):
    train_and_evaluate(make_config(model__freeze_backbone=True), tmp_path / "run")
    workdir, photos = upload(tmp_path / "run", f"{bucket}/run"), upload(folders[1], f"{bucket}/photos")
    assert main(["predict", workdir, f"--input={photos}"]) == 0
    assert_reproduces(tmp_path / "run", list(csv.reader(io.StringIO(capsys.readouterr().out)))[1:])
    assert main(["report", workdir]) == main(["export", workdir]) == 0
