import numpy as np

from tests.support import read_predictions
from uda_jax.data._domain import Domain
from uda_jax.evaluation._scores import accuracy, write_predictions


def domain(labels):
    paths = tuple(f'/a, "b"\udcff/{index}.png' for index in range(len(labels)))
    return Domain("target", None, paths, labels, ())


def test_only_images_with_a_label_and_a_prediction_are_scored():
    predicted = np.array([0, 1, 1, 0, -1])
    assert accuracy(predicted, domain(("cat", "cat", None, "cat", "dog")), ["cat", "dog"]) == 2 / 3
    assert accuracy(predicted, domain(("cat", "cat", "emu", "cat", "dog")), ["cat", "dog"]) == 2 / 3
    assert accuracy(predicted, domain((None,) * 5), ["cat", "dog"]) is None


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    classes = ["=cmd()", "+a", "-1+2", "@b", "-1", "naïve, too"]
    target = domain((None,) * 6)
    write_predictions(tmp_path / "predictions.csv", np.log(5) * np.eye(6), target, classes)
    rows = read_predictions(tmp_path)
    assert [row["label"] for row in rows] == ["'=cmd()", "'+a", "'-1+2", "'@b", "-1", "naïve, too"]
    assert tuple(row["path"] for row in rows) == target.paths
    assert {row["confidence"] for row in rows} == {"0.500000"}
