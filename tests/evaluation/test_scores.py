import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from tests.support import read_predictions
from uda_jax.evaluation.scores import accuracy, confusion, gain, positions, scores
from uda_jax.inference import predictions
from uda_jax.storage.spreadsheets import as_csv


def test_only_images_with_a_label_and_a_prediction_are_scored():
    def accuracy_with(*labels):
        return accuracy(np.array([0, 1, 1, 0, -1]), positions(labels, ["cat", "dog"]))

    assert accuracy_with("cat", "cat", None, "cat", "dog") == 2 / 3
    assert accuracy_with("cat", "cat", "emu", "cat", "dog") == 2 / 3
    assert accuracy_with(*[None] * 5) is None


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_scores_agree_with_scikit_learn_and_scipy():
    random = np.random.default_rng(0)
    # No image has the label d, and c is never predicted.
    labels = random.choice([-1, 0, 1, 2], 200, p=[0.1, 0.6, 0.2, 0.1])
    predicted = np.where((random.random(200) < 0.6) & np.isin(labels, [0, 1]), labels, random.choice([0, 1, 3], 200))
    result, pair = scores(predicted, labels, "abcd"), (labels[labels >= 0], predicted[labels >= 0])
    right = int(metrics.accuracy_score(*pair, normalize=False))
    assert (result["images"], result["accuracy"]) == (len(pair[0]), right / len(pair[0]))
    assert result["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(*pair))
    assert result["interval"] == pytest.approx(stats.binomtest(right, len(pair[0])).proportion_ci(method="wilson"))
    precision, recall, _, images = metrics.precision_recall_fscore_support(*pair, zero_division=np.nan)
    found = np.array(
        [[entry["precision"], entry["recall"], entry["images"]] for entry in result["per_class"].values()], float
    )
    np.testing.assert_allclose(found, np.stack([precision, recall, images], axis=1))
    np.testing.assert_array_equal(confusion(predicted, labels, 4), metrics.confusion_matrix(*pair))


def test_the_paired_interval_covers_the_true_gain_and_is_narrower_than_an_unpaired_one():
    random, labels, covered = np.random.default_rng(0), np.ones(300, int), []
    for _ in range(1000):
        hardness = random.random(300)
        change = gain((hardness < 0.7) & (hardness > 0.02), hardness < 0.75, labels)
        low, high = change["interval"]
        covered.append(low <= 0.07 <= high)
        assert high - low < 0.12  # An unpaired interval would be 0.14 wide.
    assert 0.93 < np.mean(covered) < 0.97
    assert change["accuracy"] == (change["mended"] - change["broken"]) / 300


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    classes = ["=cmd()", "+a", "-1+2", "@b", "-1", "naïve,\ntoo"]
    paths = [f'/a, "b"\udcff/{index}.png' for index in range(6)]
    cells = predictions.cells(predictions.Predictions(classes, paths, 0.4 * np.eye(6) + 0.1, np.eye(6)))
    (tmp_path / "predictions.csv").write_bytes(as_csv(predictions.header(), cells))
    rows = read_predictions(tmp_path)
    assert [row["label"] for row in rows] == ["'=cmd()", "'+a", "'-1+2", "'@b", "-1", "naïve,\ntoo"]
    assert [row["path"] for row in rows] == paths
    assert {row["confidence"] for row in rows} == {"0.500000"}
