import numpy as np
import pytest

from tests.feature_space.support import blobs
from uda_jax.feature_space.drift import summarise

TARGET = blobs(range(5), 0, each=60)[0]


def p_value(rows, target=TARGET):
    summary = summarise(target)
    return summary.drift(summary.coordinates(rows))["p_value"]


@pytest.mark.parametrize("size", [1, 50])
def test_new_images_of_the_target_rarely_get_a_low_p_value(size):
    batches = (np.split(blobs(range(5), seed, each=200)[0], [300, 300 + size]) for seed in range(150))
    assert np.mean([p_value(batch, target) < 0.1 for target, batch, _ in batches]) < 0.15


@pytest.mark.parametrize(
    "changes", [{"shift": 2}, {"classes": [7, 8]}, {"classes": [0, 0, 0, 0, 1]}], ids=["shift", "classes", "shares"]
)
def test_a_change_is_detected(changes):
    assert p_value(blobs(**{"classes": range(5), "seed": 1, "each": 10} | changes)[0]) < 1e-3


def test_only_an_image_of_another_kind_is_unfamiliar():
    rows, labels = blobs(range(6), 1, each=100)
    familiarity = summarise(TARGET).familiarity(rows)[:, 0]
    assert familiarity[labels == 5].max() < 0.1
    assert familiarity[labels < 5].mean() > 0.97


def test_neither_the_order_nor_copies_change_the_summary():
    for found, expected in zip(summarise(np.tile(TARGET[::-1], (2, 1))), summarise(TARGET), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert summarise(np.tile(TARGET[:5], (20, 1))) is None
