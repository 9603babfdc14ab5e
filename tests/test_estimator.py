import contextlib
import pickle

import jax
import numpy as np
import pandas as pd
import pyarrow
import pytest
import scipy.sparse
import sklearn
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import uda_jax
from tests.feature_space.support import blobs
from tests.support import contents
from uda_jax import DomainAdaptationClassifier, InputError, extract_features
from uda_jax.evaluation.finished_run import open_finished
from uda_jax.main import main
from uda_jax.tasks import features

full = pytest.mark.full
SMALL = {"model.bottleneck": 16, "consensus.rounds": 1}
TINY_CNN = {"data.image_size": 16, "model.freeze_backbone": True}


def small(**options):
    return DomainAdaptationClassifier(**{"steps": 200, "config": SMALL} | options)


def shifted(seed=0):
    """A target whose shift makes a model that does not adapt confuse two classes."""
    random, labels = np.random.default_rng(seed), np.arange(120) % 3
    source, target = 4 * np.eye(24)[labels] + random.normal(size=(2, 120, 24)) / 2
    return source, labels, target + np.array([3, -1, 0, *[2, -2] * 10, 2])


@contextlib.contextmanager
def counting_compilations():
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_it_adapts_quietly_and_leaves_nothing_behind(capfd, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setattr("tempfile.tempdir", str(here))
    source, labels, target = shifted()
    names = np.array(["10", "-1", "a cat"])[labels]
    model = small().fit(source, names, X_target=target)
    assert model.score(target, names) == 1
    assert small().fit(source, names).score(target, names) < 0.8
    assert list(model.classes_) == ["-1", "10", "a cat"]
    assert model.transform(target).shape == (120, 24)
    assert model.estimated_accuracy_ == pytest.approx(model.predict_proba(target).max(axis=1).mean(), abs=1e-4)
    assert capfd.readouterr() == ("", "")
    assert not list(here.iterdir())


def test_auto_compiles_nothing_at_all():
    source, labels, target = shifted()
    with counting_compilations() as compiled:
        small().fit(source[:, :23], labels, X_target=target[:, :23]).predict(target[:, :23])
    assert not compiled


def test_a_fit_on_features_writes_no_file_and_its_baseline_is_saved_with_it(tmp_path, monkeypatch):
    source, labels, target = shifted()
    model = small(method="mcc", config={"train.baseline": True, "model.bottleneck": 16})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert model.fit(source, labels, X_target=target).result_["before_adaptation"]["model"] == "source_only"
    assert not list(tmp_path.iterdir())
    model.save(tmp_path / "run")
    saved = open_finished(tmp_path / "run")
    assert (saved.result, saved.baseline.result["method"]) == (model.result_, "source_only")


def test_sample_domain_gives_the_same_model_and_never_reads_target_labels():
    source, labels, target = shifted()
    expected = small().fit(source, labels, X_target=target).predict_proba(target)
    domains = np.repeat([-2, 1], 120)
    for hidden in (np.full(120, -1), labels[::-1], [None] * 120):
        model = small().fit(np.concatenate([target, source]), np.concatenate([hidden, labels]), sample_domain=domains)
        np.testing.assert_array_equal(model.predict_proba(target), expected)
        assert list(model.classes_) == [0, 1, 2]


def test_a_saved_or_pickled_model_predicts_the_same(tmp_path):
    source, labels, target = shifted()
    model = small().fit(source, labels, X_target=target)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(target), model.predict_proba(target))
    model.save(tmp_path / "run")
    assert uda_jax.load(tmp_path / "run").predict(target).labels == list(map(str, labels))
    before = contents(tmp_path / "run")
    with pytest.raises(InputError, match="not empty"):
        model.save(tmp_path / "run")
    assert contents(tmp_path / "run") == before
    with pytest.raises(NotFittedError):
        clone(model).predict(target)


@full
def test_a_pipeline_is_searched_under_a_scorer_that_needs_no_labels():
    source, labels, target = shifted()
    everything = np.arange(120)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), small(), transform_input=["X_target"])
        search = GridSearchCV(
            pipeline,
            {"domainadaptationclassifier__method": ["source_only", "auto"]},
            scoring=lambda fitted, *_: fitted[-1].estimated_accuracy_,
            cv=[(everything, everything)],
            error_score="raise",
        ).fit(source, labels, X_target=target[:-3])
    assert search.best_params_ == {"domainadaptationclassifier__method": "auto"}
    assert list(search.predict(target)) == list(labels)


@full
def test_unknown_images_get_minus_one_among_numbers():
    (source, labels), (target, truth) = blobs(range(5), 0), blobs(range(8), 1)
    model = small(unknown_classes=True).fit(source, labels.astype(int), X_target=target)
    assert list(model.classes_) == [-1, 0, 1, 2, 3, 4]
    assert model.score(target, np.where(truth.astype(int) < 5, truth.astype(int), -1)) > 0.9


@pytest.mark.parametrize("names", [pytest.param([0, 1, 2, 3, 4, -1], marks=full), [*"abxyz", "unknown"]])
def test_scorers_find_each_class_in_its_column_with_unknown_classes(names):
    (source, labels), (target, truth) = blobs(range(5), 0), blobs(range(8), 1)
    labels, truth = (np.array(names)[values.astype(int).clip(max=5)] for values in (labels, truth))
    model = small(unknown_classes=True).fit(source, labels, X_target=target)
    assert list(model.classes_) == sorted(names)
    assert get_scorer("neg_log_loss")(model, target, truth) > -0.5


def test_rows_labelled_minus_one_are_the_target_and_no_class():
    source, labels, target = shifted()
    rows, masked = np.concatenate([source, target]), np.concatenate([labels, np.full(120, -1)])
    expected = small().fit(source, labels, X_target=target).predict_proba(target)
    for y in (
        masked,
        masked * 1.0,
        [*np.array(["a", "b", "c"])[labels].tolist(), *[-1] * 120],
        np.eye(4)[masked][:, :3],
    ):
        np.testing.assert_array_equal(small().fit(rows, y).predict_proba(target), expected)
    with pytest.warns(UserWarning, match="120 rows with y = -1 have no label, and are left out"):
        np.testing.assert_array_equal(small().fit(rows, masked, X_target=target).predict_proba(target), expected)


@full
def test_minus_one_is_a_class_beside_one_alone():
    source, labels, _ = shifted()
    assert list(small().fit(source, np.where(labels, 1, -1)).classes_) == [-1, 1]
    with pytest.warns(UserWarning, match="If -1 is a class, rename it"):
        assert list(small().fit(source, labels - 1).classes_) == [0, 1]


def test_one_hot_labels_are_fitted_and_scored():
    source, labels, target = shifted()
    named = pd.DataFrame(np.eye(3, dtype=bool)[labels], columns=["dog", "cat", "emu"])
    for y, classes in ((scipy.sparse.csr_array(np.eye(3)[labels]), [0, 1, 2]), (named, ["dog", "cat", "emu"])):
        model = small().fit(source, y, X_target=target)
        assert list(model.predict(target)) == [classes[label] for label in labels]
        assert model.score(target, y) == 1
    with pytest.raises(InputError, match="do not mark one class in each row"):
        small().fit(source, np.ones((120, 3)))


def test_a_data_frames_columns_are_matched_by_name_also_after_saving(tmp_path):
    source, labels, target = shifted()
    first, second = (pd.DataFrame(rows).add_prefix("f") for rows in (source, target))
    shuffled = second[sorted(second.columns, reverse=True)]
    expected = small().fit(source, labels, X_target=target).predict_proba(target)
    model = small().fit(first, labels, X_target=shuffled)
    np.testing.assert_array_equal(model.predict_proba(shuffled), expected)
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(shuffled.rename(columns={"f3": "g3"}))
    model.save(tmp_path / "run")
    shuffled.to_csv(tmp_path / "new.csv")
    for new in (shuffled, pyarrow.table(shuffled), tmp_path / "new.csv"):
        np.testing.assert_allclose(uda_jax.load(tmp_path / "run").predict(new).probabilities, expected, atol=1e-5)


def test_a_column_of_embeddings_is_its_rows():
    source, labels, target = shifted()
    first, second = (pd.DataFrame({"embedding": list(rows), "site": "a"}) for rows in (source, target))
    expected = small().fit(source, labels, X_target=target).predict_proba(target)
    model = small().fit(first[["embedding"]], labels, X_target=second["embedding"])
    for new in (second, pyarrow.table(second), second["embedding"].map(list)):
        np.testing.assert_array_equal(model.predict_proba(new), expected)


def test_set_output_names_the_features_and_keeps_the_index():
    source, labels, target = shifted()
    model = small().set_output(transform="pandas").fit(source, labels, X_target=target)
    features = model.transform(pd.DataFrame(target, index=range(7, 127)))
    assert (features.index[0], features.columns[-1]) == (7, "domainadaptationclassifier23")


@pytest.mark.parametrize("verbose", [False, True])
def test_a_runs_warnings_are_python_warnings(verbose):
    source, labels, target = shifted()
    with pytest.warns(UserWarning, match="also in the source") as caught:
        model = small(verbose=verbose).fit(source, labels, X_target=np.concatenate([source[:60], target[60:]]))
    assert [(str(warning.message), warning.filename) for warning in caught] == [
        (message, __file__) for message in model.warnings_
    ]


@pytest.fixture
def skada():
    """Importing it turns metadata routing on, which other tests must not inherit."""
    with sklearn.config_context(enable_metadata_routing=True):
        import skada
        import skada.metrics
        import skada.model_selection

        yield skada


def test_skadas_pipelines_predict_and_score(skada):
    source, labels, target = shifted()
    rows, masked, domains = skada.utils.source_target_merge(source, target, labels, None, sample_domain=None)
    pipeline = skada.make_da_pipeline(StandardScaler(), small()).fit(rows, masked, sample_domain=domains)
    of_target = {"sample_domain": domains[120:]}
    assert list(pipeline.predict(target, **of_target)) == list(pipeline.predict(target)) == list(labels)
    assert pipeline.predict_proba(target, **of_target).shape == (120, 3)
    assert pipeline.score(target, labels, **of_target) == 1
    assert pipeline.transform(target, **of_target).shape == (120, 24)


@full
@pytest.mark.parametrize(
    "scorer",
    [
        "PredictionEntropyScorer",
        "SoftNeighborhoodDensity",
        "ImportanceWeightedScorer",
        "DeepEmbeddedValidation",
        "CircularValidation",
    ],
)
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_skadas_splitters_and_scorers_work(skada, scorer, in_pipeline):
    if scorer == "DeepEmbeddedValidation" and not in_pipeline:
        pytest.skip("This scorer takes any estimator that is no pipeline for a skorch network.")
    source, labels, target = shifted()
    rows, masked, domains = skada.utils.source_target_merge(source, target, labels, None, sample_domain=None)
    scores = cross_val_score(
        skada.make_da_pipeline(skada.CORALAdapter(), small()) if in_pipeline else small(),
        *(rows, masked),
        params={"sample_domain": domains},
        cv=skada.model_selection.SourceTargetShuffleSplit(1, test_size=0.3, random_state=0),
        scoring=getattr(skada.metrics, scorer)(),
        error_score="raise",
    )
    assert np.isfinite(scores).all()


def test_paths_pillow_images_and_arrays_give_one_model(folders, tmp_path):
    files = [sorted(folder.glob("*/*")) for folder in folders]
    labels, truth = ([file.parent.name for file in each] for each in files)
    model = DomainAdaptationClassifier("source_only", "small_cnn", steps=100, config=SMALL | TINY_CNN)
    arrays = [np.stack([Image.open(file) for file in each]) for each in files]
    expected = clone(model).fit(arrays[0], labels, X_target=arrays[1]).predict_proba(arrays[1])
    pillow = [list(map(Image.fromarray, each)) for each in arrays]
    np.testing.assert_array_equal(model.fit(pillow[0], labels, pillow[1]).predict_proba(pillow[1]), expected)
    assert model.fit(files[0], labels, X_target=folders[1]).score(files[1], truth) == 1
    model.save(tmp_path / "run")
    assert main(["export", str(tmp_path / "run")]) == 0


def test_extracted_features_are_those_of_a_run_and_share_its_cache(make_config, folders, tmp_path, monkeypatch):
    config = make_config(method="source_only", model__freeze_backbone=True, model__bottleneck=0)
    uda_jax.train_and_evaluate(config, tmp_path / "run")
    expected, files = uda_jax.load(tmp_path / "run").predict(folders[1]), sorted(folders[1].glob("*/*"))
    as_images = extract_features([Image.open(files[3]), np.array(Image.open(files[0]))], "small_cnn", config=TINY_CNN)
    np.testing.assert_allclose(as_images, expected.features[[3, 0]], atol=1e-5)
    monkeypatch.setattr(features, "feature_extractor", None)
    np.testing.assert_allclose(extract_features(folders[1], "small_cnn", config=TINY_CNN), expected.features, atol=1e-5)
    rows = extract_features([*files[::-1], files[0]], "small_cnn", config=TINY_CNN)
    np.testing.assert_allclose(rows, expected.features[[*range(39)[::-1], 0]], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"method": "scad"}, {}, "Did you mean 'scda'"),
        ({"backbone": "resnet18"}, {}, "X holds features"),
        ({"config": {"train.step": 3}}, {}, "train.steps"),
        ({"config": {"data.target": "photos"}}, {}, "arguments of fit"),
        ({}, {"X_target": np.zeros((5, 3))}, "3 features"),
        ({}, {"X_target": np.full((5, 24), np.nan)}, "X_target contains NaN"),
        ({}, {"X_target": np.zeros((5, 8, 8, 3), np.uint8)}, "in the same form"),
        ({}, {"X_target": np.zeros((5, 24)), "sample_domain": np.arange(120) - 5}, "Use one of them"),
        ({}, {"sample_domain": np.full(120, -1)}, "0 class"),
    ],
)
def test_bad_input_is_refused(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        small(**options).fit(*shifted()[:2], **arguments)


def test_images_in_floating_point_are_refused_with_the_remedy():
    with pytest.raises(InputError, match="Give uint8"):
        extract_features(np.ones((2, 8, 8, 3)), "small_cnn", config=TINY_CNN)


@full
@parametrize_with_checks([small(steps=100)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)
