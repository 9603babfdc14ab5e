"""The scikit-learn interface. A `fit` takes the steps of a run, on arrays and without a workdir."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from ml_collections import ConfigDict
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from uda_jax.configs import custom
from uda_jax.data.array_files import from_one_hot
from uda_jax.data.domain import UNKNOWN, Domain, Domains
from uda_jax.data.eviction import claims_released_afterwards
from uda_jax.data.feature_columns import column_names, features_in_frame
from uda_jax.data.feature_files import FeatureFile, as_domain
from uda_jax.data.given import Images, are_images, list_given
from uda_jax.data.labelled import locate_labelled
from uda_jax.data.listing import unreadable
from uda_jax.data.pixels import prepare
from uda_jax.data.settings import FEATURES, DataSettings
from uda_jax.errors import InputError
from uda_jax.evaluation.summary import lines_of
from uda_jax.inference.model import Model
from uda_jax.inference.predictions import Predictions
from uda_jax.methods.registry import BASELINE, METHODS, compose
from uda_jax.progress import bars_shown
from uda_jax.results.calibration import calibrate, outputs_of
from uda_jax.results.products import Products, products_of
from uda_jax.results.result import compared_with_baseline
from uda_jax.run import complete_with_report
from uda_jax.runtime.backend import check_backend
from uda_jax.runtime.baseline import baseline_values
from uda_jax.runtime.log import as_lines
from uda_jax.runtime.workdir import Workdir
from uda_jax.settings.defaults import resolve
from uda_jax.settings.keys import Config, Values, by_dotted_key, custom_optimiser, flatten, to_settings
from uda_jax.settings.sections import Settings
from uda_jax.storage.buckets import failures_as_os_errors
from uda_jax.storage.files import children, output_folder, write_file
from uda_jax.tasks.backbone_weights import load_backbone
from uda_jax.tasks.checks import check_settings
from uda_jax.tasks.inputs import Inputs, describe_run, load_task
from uda_jax.tasks.transform import transform
from uda_jax.tasks.warm_start import load_earlier_model, with_earlier_network
from uda_jax.training.hooks import Hooks
from uda_jax.training.loop import fit
from uda_jax.training.precision import computing
from uda_jax.training.time_on_cpu import announce_time_on_cpu

_DEFAULTS = {"train.report": False, "train.checkpoint_every": 0}  # `save` writes a report only on request.
_FROM_ARGUMENTS = ("data.source", "data.target", "data.target_test")
_NO_LABEL = -1  # As in skada and in scikit-learn's semi-supervised estimators.
_FOR_SKADA = {"sample_domain": True, "allow_source": True}

_Inputs: TypeAlias = ArrayLike | Images


class _Run(NamedTuple):
    products: Products
    fingerprints: dict[str, str]
    records: list[dict[str, float]]


class DomainAdaptationClassifier(ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator):
    """A classifier that learns from a labelled source and an unlabelled target, with the config `custom`.

    Its inputs are either features `[rows, width]` or images. Features may also be a column of vectors in a data frame.
    Images are a uint8 array with three or four axes, or a sequence of such arrays, Pillow images or paths. Where no
    labels are needed, the path of a folder also works.

    Args:
        method: As for the config key `method`, such as "auto", "scda" or "mdd+scda".
        backbone: As for `model.backbone`. It is only for images, for which None means "auto".
        steps: As for `train.steps`.
        unknown_classes: Whether to predict "unknown" for images of no source class. With numbers as labels, that
            prediction is -1.
        config: Any other config keys, such as `{"scda.mi_weight": 0.2}`. They take precedence.
        random_state: The seed, or a NumPy `RandomState` to draw it from.
        verbose: Whether to show progress bars, and to print the result. Warnings are always raised as Python
            warnings.

    Attributes:
        classes_: The labels, sorted, which is the order of the columns of `predict_proba`.
        estimated_accuracy_: An estimate of the accuracy on the target, from 0 to 1. It needs no target labels.
        warnings_: The messages of the run's warnings.
        result_: What a run writes to `result.json`.
    """

    # skada and scikit-learn's metadata routing pass these on without being asked.
    __metadata_request__fit = {"X_target": True, "sample_domain": True}  # noqa: RUF012
    __metadata_request__predict = __metadata_request__predict_proba = _FOR_SKADA
    __metadata_request__transform = _FOR_SKADA
    __metadata_request__score = _FOR_SKADA | {"sample_weight": True}

    def __init__(
        self,
        method: str = "auto",
        backbone: str | None = None,
        *,
        steps: int = 3000,
        unknown_classes: bool = False,
        config: Config | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.method = method
        self.backbone = backbone
        self.steps = steps
        self.unknown_classes = unknown_classes
        self.config = config
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self, X: _Inputs, y: ArrayLike, X_target: _Inputs | None = None, sample_domain: ArrayLike | None = None
    ) -> "DomainAdaptationClassifier":
        """Trains on the source `X` with its labels `y`, and adapts to the target. Without a target, nothing adapts.

        Args:
            X: The source's inputs. With `sample_domain`, the target's are among them.
            y: A label or a one-hot row for each row of `X`. Those of target rows are never read. The number -1 marks a
                row without a label, unless the only other label is 1. Such rows are the target, if no other is given.
            X_target: The target's inputs.
            sample_domain: As in skada, a number for each row of `X`, which is negative for the target's rows.
        """
        if y is None:
            raise InputError("DomainAdaptationClassifier requires y to be passed, but the target y is None.")
        self._takes_images, self._columns = are_images(X), list[str]()
        if isinstance(X, str | os.PathLike):
            raise InputError("X is one path, but y needs one image for each label. Give a list of the images' paths.")
        for name in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(name, None)
        source, y = self._checked(X, "X", reset=True), _as_labels(y)
        check_consistent_length(source, y)
        target = None if X_target is None else self._checked(X_target, "X_target")
        source, y, target = _split(source, y, target, sample_domain)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise InputError(f"The source has {len(classes)} class. Give examples of at least two classes.")

        config = self._full_config(has_target=target is not None)
        predicted_classes = _with_unknown(classes) if config["data.unknown_classes"] else classes
        names = [str(label) for label in classes.tolist()]
        data = functools.partial(_domains, source, [names[label] for label in labels], target, names, self._columns)
        check_backend()
        with failures_as_os_errors(), claims_released_afterwards(), bars_shown(self.verbose):
            optimiser = custom_optimiser(config)
            values = resolve(with_earlier_network(flatten(config)), {})
            self._runs = {"": (run := _fitted(to_settings(values, optimiser), data))}
            self.result_ = run.products.result
            if values["train.baseline"] and values["method"] != BASELINE:
                self._runs[BASELINE] = _fitted(to_settings(resolve(baseline_values(values), {}), optimiser), data)
                before = self._runs[BASELINE].products
                self.result_ |= compared_with_baseline(
                    self.result_, run.products.analysis, before.result, before.analysis
                )
        self._loaded: list[Model] = []  # It is filled on first use, since predicting may not set an attribute.
        self._n_features_out = run.products.analysis.target_features.shape[1]
        self._order = np.argsort(predicted_classes)  # The model has the column for unknown images last.
        self.classes_ = predicted_classes[self._order]
        self.estimated_accuracy_ = (self.result_["estimated_accuracy"] or {"value": np.nan})["value"]
        self.warnings_ = [warning["message"] for warning in self.result_["warnings"]]
        if self.verbose:
            print(*lines_of(self.result_), sep="\n")
        for message in self.warnings_:
            warnings.warn(message, stacklevel=2)
        return self

    def predict(self, X: _Inputs, sample_domain: ArrayLike | None = None, allow_source: bool = True) -> np.ndarray:
        """Returns a label for each input. The last two arguments are for skada, and change nothing."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(
        self, X: _Inputs, sample_domain: ArrayLike | None = None, allow_source: bool = True
    ) -> np.ndarray:
        """Returns `[inputs, classes]`. The probabilities are calibrated for inputs like the target's."""
        probabilities = self._predictions(X).probabilities[:, self._order].astype(float)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def transform(self, X: _Inputs, sample_domain: ArrayLike | None = None, allow_source: bool = True) -> np.ndarray:
        """Returns the adapted features `[inputs, width]`, which are the input of the classification layer."""
        return self._predictions(X).features

    def score(
        self,
        X: _Inputs,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        sample_domain: ArrayLike | None = None,
        allow_source: bool = True,
    ) -> float:
        """Returns the accuracy. The last two arguments are for skada, and change nothing."""
        return super().score(X, _as_labels(y), sample_weight)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a finished run to a new folder, which `uda_jax.load` and all commands can open."""
        check_is_fitted(self)
        with failures_as_os_errors():
            if (path := output_folder("folder", folder)).exists() and children(path):
                raise InputError(f"{path} is not empty. Save to a new folder.")
            for name, run in reversed(self._runs.items()):
                workdir = Workdir(path / name if name else path)
                workdir.write_config(run.products.model.config, run.fingerprints)
                write_file(workdir.folder / "metrics.jsonl", as_lines(run.records).encode())
                workdir.write_products(run.products)
            if self._runs[""].products.model.config["train.report"]:
                complete_with_report(str(path))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype, tags.input_tags.three_d_array = ["float32"], True
        return tags

    def __getstate__(self) -> dict[str, object]:
        """A compiled model cannot be pickled, so it is made again from its weights."""
        state = super().__getstate__()
        return state | {"_loaded": []} if "_loaded" in state else state

    def _predictions(self, X: _Inputs) -> Predictions:
        check_is_fitted(self, "result_")
        inputs = self._checked(X, "X")
        if not self._loaded:
            self._loaded.append(Model(self._runs[""].products.model))
        return self._loaded[0].predict(inputs)

    def _checked(self, inputs: Any, name: str, *, reset: bool = False) -> Any:
        if are_images(inputs) != self._takes_images:
            kind = "images" if self._takes_images else "features, as a 2D array of numbers"
            raise InputError(f"The source holds {kind}, but {name} does not. Give all inputs in the same form.")
        if self._takes_images:
            return inputs if isinstance(inputs, str | os.PathLike) else list(inputs)
        is_reordered = not reset and sorted(column_names(inputs)) == sorted(self._columns)
        inputs = features_in_frame(inputs, self._columns if is_reordered else ())
        if reset:
            self._columns = column_names(inputs)
        check_array(inputs, input_name=name, estimator=self)
        return validate_data(self, inputs, reset=reset, dtype=np.float32, order="C")

    def _full_config(self, *, has_target: bool) -> Values:
        if not isinstance(self.config, Mapping | ConfigDict | None):
            raise InputError(f"config is {self.config!r}. Give a dictionary, such as {{'train.batch_size': 64}}.")
        own = by_dotted_key(self.config or {})
        for key in filter(own.get, _FROM_ARGUMENTS):
            raise InputError(f"config sets {key}, but the data comes from the arguments of fit. Leave it out.")
        if self.backbone is not None and not self._takes_images:
            raise InputError(f"backbone is {self.backbone!r}, but X holds features. Give images, or leave it as None.")
        seed = self.random_state
        config = by_dotted_key(custom.get_config()) | _DEFAULTS
        config |= {"method": self.method, "train.steps": self.steps, "data.unknown_classes": self.unknown_classes}
        config["seed"] = seed if isinstance(seed, int | np.integer) else check_random_state(seed).randint(2**31)
        config |= {"model.backbone": self.backbone} if self.backbone else {}
        config |= own | {"data.dataset": "custom" if self._takes_images else FEATURES, "data.source": "X"}
        if has_target:
            return config | {"data.target": "X_target"}
        parts = compose(flatten(config)["method"], frozen_backbone=False)
        # Class names need no target. Every other method does.
        return config | {"data.target": "X"} | ({} if "texts" in METHODS[parts[0]].needs else {"method": BASELINE})


def _fitted(settings: Settings, data: Callable[[DataSettings], Domains]) -> _Run:
    with computing(settings):
        check_settings(settings, earlier := load_earlier_model(settings))
        announce_time_on_cpu(settings)
        backbone = load_backbone(settings, earlier)
        inputs = Inputs.of(settings, data(settings.data), backbone, earlier)
        describe_run(settings, inputs.domains)
        task, training_task = transform(inputs, load_task(inputs))
        fitted = fit(settings, training_task, hooks := Hooks())
        calibration = calibrate(inputs, task, outputs_of(settings, task, fitted))
        return _Run(products_of(inputs, task, calibration, hooks.records), inputs.fingerprints, hooks.records)


def _as_labels(y: Any) -> np.ndarray:
    """One-hot rows give the number of their column, or its name in a data frame. A row of zeros has no label."""
    # In a list, NumPy would turn a -1 among texts into a text.
    is_mixed = isinstance(y, list | tuple) and len({isinstance(label, str) for label in y}) > 1
    array = y.toarray() if hasattr(y, "toarray") else np.asarray(y, object if is_mixed else None)
    if array.ndim != 2 or array.shape[1] < 2:
        return column_or_1d(array, warn=True)
    try:
        numbers = from_one_hot(array)
    except ValueError as error:
        raise InputError(f"Cannot use y: {error}. Give one label for each row. Multilabel is not supported.") from None
    if not hasattr(y, "columns"):
        return numbers
    names = np.array([*y.columns, _NO_LABEL], object)[numbers]
    return names if (numbers == _NO_LABEL).any() else np.array(names.tolist())


def _split(inputs: Any, y: np.ndarray, target: Any, sample_domain: ArrayLike | None) -> tuple[Any, np.ndarray, Any]:
    """Returns the source, its labels, and the target or None."""

    def rows(marked: np.ndarray) -> Any:
        return inputs[marked] if isinstance(inputs, np.ndarray) else [inputs[row] for row in np.flatnonzero(marked)]

    is_source = np.ones(len(y), bool)
    if sample_domain is not None:
        check_consistent_length(inputs, sample_domain)
        is_source = column_or_1d(sample_domain, warn=True) >= 0
    if not is_source.all():
        if target is not None:
            raise InputError("Both X_target and the negative entries of sample_domain give a target. Use one of them.")
        target = rows(~is_source)
    found = set(y[is_source].tolist())
    if _NO_LABEL in found and found != {_NO_LABEL, 1}:
        is_unlabelled = is_source & (y.astype(object) == _NO_LABEL)
        if target is not None or found == {_NO_LABEL, 0, 1}:
            fate = "serve as the target" if target is None else "are left out"
            message = (
                f"The {is_unlabelled.sum()} rows with y = -1 have no label, and {fate}. If -1 is a class, rename it."
            )
            warnings.warn(message, stacklevel=3)
        target, is_source = rows(is_unlabelled) if target is None else target, is_source & ~is_unlabelled
    if is_source.all():
        return inputs, y, target
    # A placeholder such as None in the other rows must not decide the labels' type.
    return rows(is_source), np.array(y[is_source].tolist()), target


def _with_unknown(classes: np.ndarray) -> np.ndarray:
    label = _NO_LABEL if classes.dtype.kind in "biuf" else UNKNOWN
    if label in classes.tolist():
        raise InputError(f"With unknown_classes, {label!r} marks an image of no class, but y holds it. Rename it.")
    return np.array([*classes.tolist(), label], dtype=object if classes.dtype.kind == "O" else None)


def _domains(
    source: Any, labels: list[str], target: Any, classes: Sequence[str], columns: Sequence[str], settings: DataSettings
) -> Domains:
    """Without a target, the source serves as one."""
    with_labelled = locate_labelled(settings)

    def domain(name: str, inputs: Any, labels: Sequence[str | None]) -> Domain:
        if not settings.has_images:
            paths = [str(row) for row in range(len(inputs))]
            return as_domain(FeatureFile(name, inputs, paths, list(labels) or [None] * len(inputs)))
        listing = list_given(name, inputs, settings)
        (prepared,) = prepare([listing.labelled(labels or listing.labels)], settings)
        if prepared.unreadable and not settings.skip_unreadable:
            raise unreadable(prepared.unreadable)
        return prepared

    labelled = domain("X", source, labels)
    unlabelled = dataclasses.replace(labelled, labels=[None] * len(labelled.paths))
    unlabelled = unlabelled if target is None else domain("X_target", target, ())
    return with_labelled(Domains([labelled], unlabelled, None, classes, settings.unknown_classes, columns=columns))
