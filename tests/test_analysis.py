import doctest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sklearn.manifold  # noqa: F401  # Its threads can be limited only once it is loaded.
import threadpoolctl
from matplotlib import pyplot
from scipy import spatial, stats

from tests.test_docs import examples
from uda_jax import analysis

RANDOM = np.random.default_rng(0)
MAPS, KERNEL = RANDOM.normal(size=(3, 4, 5, 6)).astype(np.float32), RANDOM.normal(size=(6, 7)).astype(np.float32)
FEATURES = RANDOM.normal(size=(700, 4))


@pytest.fixture(autouse=True)
def _without_windows_or_threads():
    """On a busy machine, t-SNE's threads spend most of their time waiting for each other."""
    pyplot.switch_backend("agg")
    with threadpoolctl.threadpool_limits(1):
        yield
    pyplot.close("all")


def pooled_logits(maps):
    return maps.reshape(len(maps), -1, 6).mean(axis=1) @ KERNEL


def test_the_examples_in_the_docstrings_and_the_docs_run(tmp_path, monkeypatch):
    assert doctest.testmod(analysis) == (0, 11)
    monkeypatch.chdir(tmp_path)
    for example in examples("analysis.md"):
        exec(example, {})
    assert {path.name for path in tmp_path.glob("*.png")} == {"maps.png", "embedding.png"}


@pytest.mark.parametrize("shape", [(3, 4, 5, 6), (3, 20, 6), (3, 2, 2, 5, 6)])
@pytest.mark.parametrize("classes", [None, 2, np.array([6, 0, 3])])
def test_with_pooling_and_a_linear_layer_the_map_is_the_classic_one(shape, classes, full_precision):
    chosen = np.broadcast_to(pooled_logits(MAPS).argmax(axis=1) if classes is None else classes, 3)
    expected = np.einsum("byxc,cb->byx", MAPS, KERNEL[:, chosen]).clip(min=0) / 20
    found = jax.jit(lambda maps: analysis.activation_maps(pooled_logits, maps, classes=classes))(MAPS.reshape(shape))
    np.testing.assert_allclose(found, expected.reshape(shape[:-1]), atol=1e-6)


def test_a_map_marks_only_the_position_that_the_head_reads():
    found = analysis.activation_maps(lambda maps: maps[:, 1, 2] ** 2, jnp.ones((1, 3, 3, 2), jnp.bfloat16))
    assert (found.dtype, found.tolist()) == (np.float32, [[[0, 0, 0], [0, 0, 2], [0, 0, 0]]])


def test_the_map_of_a_class_that_does_not_exist_is_nan():
    found = analysis.activation_maps(pooled_logits, MAPS, classes=[7, 0, -1])
    assert np.isnan(found).all(axis=(1, 2)).tolist() == [True, False, True]


@pytest.mark.parametrize("shift", [0, 1, 2, 20])
def test_the_a_distance_is_that_of_the_best_classifier_of_two_gaussians(shift):
    found = analysis.a_distance(FEATURES[:400], FEATURES[400:] + np.array([shift, 0, 0, 0]))
    assert found == pytest.approx(2 * (1 - 2 * stats.norm.cdf(-shift / 2)), abs=0.2)


def test_the_a_distance_is_small_between_a_sorted_domain_and_a_smaller_one_like_it():
    assert analysis.a_distance(FEATURES[:600][FEATURES[:600, 0].argsort()], FEATURES[600:]) < 0.4


def test_in_the_embedding_a_target_row_lies_by_the_source_rows_of_its_cluster():
    clusters = np.arange(45) % 3
    features = FEATURES[:45] + 20 * np.eye(4)[clusters]
    points = analysis.embedding(features[:30], features[30:])
    nearest = spatial.distance.cdist(points.target, points.source).argmin(axis=1)
    np.testing.assert_array_equal(clusters[nearest], clusters[30:])


def test_the_plots_show_the_arrays():
    points = analysis.Embedding(FEATURES[:3, :2], FEATURES[3:5, :2])
    source, target = analysis.plot_embedding(points, source_labels=[0, 1, 2], target_labels=[2, -1]).collections
    np.testing.assert_array_equal(target.get_offsets(), points.target)
    np.testing.assert_array_equal(target.get_facecolors()[:, :3], [source.get_facecolors()[2, :3], [0, 0, 0]])
    assert [bar.get_width() for bar in analysis.plot_a_distance({"a": 1.5, "b": 0.5}).patches] == [1.5, 0.5]
    axes = analysis.plot_activation_maps(np.zeros((3, 8, 10)), MAPS[..., 0], captions=["a", "$b^$", "c"])
    axes[0].figure.canvas.draw()  # It would fail if the second caption were taken for a formula.
    np.testing.assert_array_equal(axes[1].images[1].get_array(), MAPS[1, ..., 0])
    assert axes[1].images[0].get_extent() == axes[1].images[1].get_extent()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analysis.activation_maps(pooled_logits, MAPS[0, 0]), "from before pooling"),
        (lambda: analysis.activation_maps(lambda maps: maps, MAPS), r"must return \[3, classes\]"),
        (lambda: analysis.activation_maps(pooled_logits, MAPS, classes=[0, 1]), "one for each image"),
        (lambda: analysis.a_distance(FEATURES, FEATURES[:3]), "at least 4"),
        (lambda: analysis.a_distance(FEATURES, FEATURES[:, :2]), "same width"),
        (lambda: analysis.embedding(FEATURES, FEATURES * np.nan), "NaN"),
        (lambda: analysis.embedding(np.ones((5, 2)), np.ones((5, 2))), "not all equal"),
        (lambda: analysis.plot_activation_maps(np.zeros((3, 8, 8)), np.zeros((3, 16))), "to their grid"),
        (lambda: analysis.plot_embedding(analysis.Embedding(np.eye(2), np.eye(2)), target_labels=[0]), "2 integers"),
    ],
)
def test_a_mistake_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
