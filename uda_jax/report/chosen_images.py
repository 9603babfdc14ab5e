"""`report --input` explains the predictions for images that the user chooses."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from uda_jax.data.augment import as_pixels, evaluation_view
from uda_jax.data.listing import Listing, require_known_values
from uda_jax.data.new_images import attempt, for_new_images, list_new_images
from uda_jax.data.pixels import pillow_silenced
from uda_jax.data.settings import FEATURES, DataSettings
from uda_jax.errors import InputError, first_few
from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.inference.forward import Forward
from uda_jax.inference.model_file import read_model
from uda_jax.models.layers import Variables

MOST_IMAGES = 48


class Explained(NamedTuple):
    """One model's outputs, with a row for each image."""

    paths: Sequence[str]
    views: np.ndarray  # The images as the network sees them, in uint8.
    maps: np.ndarray
    probabilities: np.ndarray  # They are calibrated, as those of `predict` are.


def explain(runs: Sequence[FinishedRun], name: str) -> list[Explained]:
    """Runs each model on the images at `name`."""
    for run in runs:
        if run.config["data.dataset"] == FEATURES:
            raise InputError(
                f"--input: the model in {run.folder} takes features, so it has no maps. Leave out --input."
            )
    found, listing = [], None
    for run in runs:
        stored = read_model(run.folder)
        settings = for_new_images(stored.section(DataSettings, "data"))
        listing = listing or _listed(name, stored.classes, settings)
        pixels = _decoded(listing, settings)
        paths = list(map(listing.path, range(len(pixels))))
        found.append(Explained(paths, *_outputs(Forward(stored, runs_here=True), pixels)))
    return found


def _listed(name: str, classes: Sequence[str], settings: DataSettings) -> Listing:
    listing = list_new_images("--input", name, classes, settings)
    if len(listing.files) > MOST_IMAGES:
        raise InputError(
            f"--input: {name} has {len(listing.files)} images, but a report shows at most {MOST_IMAGES}. Give a "
            "smaller folder, a list of the images that you want to see, or one image."
        )
    return listing


def _decoded(listing: Listing, settings: DataSettings) -> np.ndarray:
    require_known_values(listing, settings)
    with pillow_silenced():
        results = [attempt(listing, settings, index) for index in range(len(listing.files))]
    if problems := [*listing.missing, *(result for result in results if isinstance(result, str))]:
        raise InputError(f"--input: cannot read {first_few(problems, '; ')}. Replace those images, or leave them out.")
    return np.stack(results)


def _outputs(forward: Forward, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    def outputs(weights: Variables, pixels: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        views = evaluation_view(pixels, forward.data)
        return as_pixels(views), forward.explained(weights, views)[1], forward(weights, pixels)["probabilities"]

    return forward.on_batches(outputs)(pixels)
