"""`uda-jax predict` labels new images. If the images already have labels, it also scores the predictions."""

import argparse
import dataclasses
import io
import json
import logging
import shlex
from collections.abc import Sequence

import numpy as np

from uda_jax.cli.start import start_alone
from uda_jax.cli.terminal import show
from uda_jax.data.classes import in_order, spelt_as
from uda_jax.data.columns import Reading
from uda_jax.data.domain import UNKNOWN
from uda_jax.data.feature_files import FeatureFile, read_features
from uda_jax.data.listing import Listing
from uda_jax.data.new_images import decoded, list_new_images
from uda_jax.errors import InputError, first_few
from uda_jax.evaluation.result_types import Scores
from uda_jax.evaluation.scores import gain, positions, scores
from uda_jax.evaluation.summary import gain_in_words, scores_in_words
from uda_jax.inference.model import Model, load, read_stored
from uda_jax.inference.model_file import FILE
from uda_jax.inference.predictions import Predictions, cells, header
from uda_jax.inference.recall import with_recall
from uda_jax.methods.registry import BASELINE
from uda_jax.progress import progress_bar
from uda_jax.settings.keys import Values
from uda_jax.storage.files import Location, located, output_file
from uda_jax.storage.outputs import OutputFolder
from uda_jax.storage.spreadsheets import as_csv, csv_lines
from uda_jax.storage.versions import VERSIONS

_FOR_READING = {"data.path_column", "data.label_column", "data.target_rows", "data.target_root"}
_FOR_READING |= {"data.class_aliases", "data.intensity_range", "data.bands"}
_RUN_FILES = ("predictions.csv", "analysis.npz", "result.json", "config.json")

_log = logging.getLogger(__name__)


def run(options: argparse.Namespace, overrides: dict[str, str]) -> None:
    """Only the table is printed. All messages go to the log, so that the table can be redirected to a file."""
    if fixed := [key for key in overrides if key not in _FOR_READING]:
        raise InputError(f"predict uses the run's own settings. Leave out --config.{fixed[0]}.")
    start_alone(options)
    model = Model(with_recall(read_stored(workdir := options.workdir[0], options.checkpoint), options.recall)[0])
    changes: Values = {key.removeprefix("data."): value for key, value in overrides.items()}
    model._data = dataclasses.replace(model._data, **changes)
    classes = model.classes
    if not 1 <= options.top_k <= len(classes):
        raise InputError(f"--top_k is {options.top_k}. Set it between 1 and {len(classes)}, the number of classes.")
    if not 0 <= options.min_confidence <= 1:
        raise InputError(f"--min_confidence is {options.min_confidence}. Set it to a probability, such as 0.8.")
    listing = _read_input(model, options.input)
    if model._has_unknown:
        labels = [label and (label if label in classes else UNKNOWN) for label in listing.labels]
        listing = listing._replace(labels=labels) if isinstance(listing, FeatureFile) else listing.labelled(labels)
    outputs = _outputs(options, listing)

    def write(name: str, content: bytes) -> None:
        OutputFolder(f"--{name}", outputs[name].parent).write({outputs[name].name: content})

    predictions = _predicted(model, listing, options, "Predicting")
    columns = header(options.top_k)
    rows = cells(predictions, options.top_k, options.min_confidence)
    if "output" in outputs:
        write("output", as_csv(columns, rows))
    else:
        for line in csv_lines(columns, rows):
            show(line)
    if "features" in outputs:
        np.savez(file := io.BytesIO(), paths=np.array(predictions.paths), features=predictions.features)
        write("features", file.getvalue())

    _log.info("Predicted %d images with the model from step %d.", len(predictions.paths), model.step)
    _say_how_far_to_trust(predictions, model, workdir, options.input)
    if options.min_confidence:
        _log.info(
            "%d images have a confidence below --min_confidence, so their label is blank.",
            np.sum(predictions.confidence.astype(float).round(6) < options.min_confidence),
        )
    if result := _scored(workdir, model, listing, predictions, options):
        _log.info("%s", scores_in_words(result))
        if change := result.get("gain"):
            _log.info("%s", gain_in_words(change))
    if "scores" in outputs:
        content = {"format_version": VERSIONS["scores"], **(result or {}), "drift": predictions.drift}
        write("scores", json.dumps(content, indent=2).encode() + b"\n")
    if outputs:
        _log.info("Wrote %s", ", ".join(map(str, outputs.values())))


def _say_how_far_to_trust(predictions: Predictions, model: Model, workdir: str, images: str) -> None:
    drift, expected = predictions.drift, 100 * predictions.confidence.mean()
    if not model._is_calibrated:
        _log.info("This model's confidence is uncalibrated, and usually too high. Train it again to calibrate it.")
    elif not drift:
        _log.info("This model has no summary of its target, so it cannot tell whether the images are like it.")
    elif drift["detected"]:
        _log.warning(
            "These images differ from the run's target (p = %.1g), so the model's accuracy on them is not known. If "
            "they are of the model's classes, adapt it to them: uda-jax adapt %s --output=NEW_RUN",
            *(drift["p_value"], shlex.join([f"--workdir={workdir}", f"--input={images}"])),
        )
    else:
        _log.info(
            "These images look like the run's target (p = %.2f), so about %.0f%% of the labels should be right.",
            *(drift["p_value"], expected),
        )


def _read_input(model: Model, name: str) -> Listing | FeatureFile:
    if model._data.has_images:
        return list_new_images("--input", name, model.classes, model._data)
    file = read_features(Reading("--input", model._data, model.classes, model._columns), name)
    return file._replace(labels=spelt_as(model.classes, file.labels, model._data.class_aliases))


def _outputs(options: argparse.Namespace, listing: Listing | FeatureFile) -> dict[str, Location]:
    endings = {"output": ".csv", "features": ".npz", "scores": ".json"}
    given = {name: getattr(options, name) for name in endings if getattr(options, name)}
    outputs = {name: output_file(f"--{name}", value, endings[name]) for name, value in given.items()}
    for name, path in outputs.items():
        if path.name in _RUN_FILES and (path.parent / FILE).exists():
            raise InputError(f"--{name} would replace {path}. Choose another name.")
        OutputFolder(f"--{name}", path.parent).check([path.name], [listing.name, options.input])
    return outputs


def _predicted(model: Model, listing: Listing | FeatureFile, options: argparse.Namespace, title: str) -> Predictions:
    if isinstance(listing, FeatureFile):
        return model._predict_features(listing.rows, listing.paths)
    pixels = decoded(listing, model._data, skip=options.skip_unreadable)
    with progress_bar(title, len(listing.files), "image", iterable=pixels, delay=2) as bar:
        return model._predict_pixels(iter(bar))


def _labels_of(listing: Listing | FeatureFile, paths: Sequence[str]) -> Sequence[str | None]:
    """Returns the label of each of `paths`, which may be fewer than the listing's if images were skipped."""
    if isinstance(listing, FeatureFile):
        return listing.labels
    label_of = {listing.path(index): label for index, label in enumerate(listing.labels)}
    return [label_of[path] for path in paths]


def _scored(
    workdir: str, model: Model, listing: Listing | FeatureFile, predictions: Predictions, options: argparse.Namespace
) -> Scores | None:
    """Scores the predictions against the input's labels. Returns None if no image has a label that the model knows.

    `--min_confidence` does not affect the scores, but `--recall` does. If the run has a baseline, it is scored on the
    same images to give the gain, for which neither model has a threshold.
    """
    classes: Sequence[str] = predictions.classes
    if unknown := in_order(set(filter(None, listing.labels)) - set(classes)):
        _log.warning("The model does not know these classes, so their images get no score: %s", first_few(unknown))
    labels = positions(_labels_of(listing, predictions.paths), classes)
    predicted, baseline = predictions.indices, located("The workdir", workdir) / BASELINE
    result = scores(predicted, labels, classes, model._has_unknown)
    if result and (baseline / FILE).exists():
        unadapted = load(baseline, options.checkpoint)
        unadapted._data = model._data
        before = _predicted(unadapted, listing, options, "Before adaptation")
        result["gain"] = gain(before.indices, predictions.probabilities.argmax(axis=1), labels)
    return result
