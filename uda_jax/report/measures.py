"""Computes the papers' analyses for one run: t-SNE, the A-distance, activation maps and sensitivity to noise."""

import dataclasses
import functools
import logging

import jax
import numpy as np

from uda_jax import analysis
from uda_jax.data.augment import as_pixels, evaluation_view
from uda_jax.errors import InputError
from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.inference.forward import Forward
from uda_jax.inference.model_file import read_model
from uda_jax.report.chosen_images import Explained

NOISE_VARIANCES = (0.0, 0.1, 1.0, 4.0, 10.0)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Probed:
    """The model's outputs for the sample images in `Analysis.probes`."""

    views: np.ndarray  # The images as the network sees them, in uint8.
    predicted: np.ndarray
    maps: np.ndarray
    movement: np.ndarray  # [variance, probe]: the L1 distance from the probabilities without noise.


@dataclasses.dataclass(frozen=True)
class Subject:
    """A run that the report shows, with the title and the colour that it has in every figure."""

    run: FinishedRun
    title: str
    colour: str
    chosen: Explained | None = None  # Its outputs for the images of `report --input`.

    @functools.cached_property
    def embedding(self) -> analysis.Embedding | None:
        """The source's and the target's points in a joint t-SNE, or None if the features are too few or all equal.

        The source has no points if the run had no source data.
        """
        domains = self.run.analysis.source_features, self.run.analysis.target_features
        return analysis.embedding(*domains) if analysis.can_be_embedded(np.concatenate(domains)) else None

    @functools.cached_property
    def a_distance(self) -> float | None:
        domains = self.run.analysis.source_features, self.run.analysis.target_features
        return analysis.a_distance(*domains) if min(map(len, domains)) >= analysis.LEAST_ROWS else None

    @functools.cached_property
    def probed(self) -> Probed | None:
        """The outputs for the sample images, or None if they cannot be computed.

        That happens if the run was trained on features, or if it used a method or a backbone of the user's that is not
        registered in this process.
        """
        if not len(self.run.analysis.probes):
            return None
        stored, pixels = read_model(self.run.folder), self.run.analysis.probes
        try:
            forward = Forward(stored, runs_here=True)
        except InputError as error:
            _log.warning("The report leaves out the activation maps and the sensitivity to noise. %s", error)
            return None
        views = np.asarray(evaluation_view(jax.numpy.asarray(pixels), forward.data))
        noise = np.random.default_rng(0).standard_normal(views.shape, np.float32)
        explained = forward.on_batches(forward.explained)
        outputs = [explained(views + noise * variance**0.5) for variance in NOISE_VARIANCES]
        clean, maps = outputs[0]
        movement = np.stack([np.abs(probabilities - clean).sum(axis=1) for probabilities, _ in outputs])
        return Probed(np.asarray(as_pixels(jax.numpy.asarray(views))), clean.argmax(axis=1), maps, movement)
