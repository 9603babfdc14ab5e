"""`analysis.npz` holds what the report needs from a run's images, so the report can be written without them."""

import dataclasses
import io

import numpy as np
from PIL import Image

from uda_jax.data.domain import Domains
from uda_jax.evaluation.scores import positions
from uda_jax.evaluation.validation import Sample
from uda_jax.storage.files import Location, on_disk
from uda_jax.storage.versions import VERSIONS, checked_version, reading

FILE = "analysis.npz"

_POINTS = 500  # How many feature vectors are kept from each domain.
_UNCERTAIN, _THUMBNAIL_SIDE = 24, 128
_LEAST_PROBES, _MOST_PROBES, _PROBE_BYTES = 16, 128, 1_000_000


@dataclasses.dataclass(frozen=True)
class Analysis:
    """The outputs of the selected checkpoint, and a few images.

    A class is stored as its index in the run's list of classes, and -1 means that an image has no label. The scored
    images are the target's test set if there is one, and otherwise the target.
    """

    # One row for each scored image. The images are sorted by the hash of their content.
    predicted: np.ndarray
    confidence: np.ndarray
    labels: np.ndarray
    # A sample of the images that the run trained on. Without source data, the two source arrays have no rows.
    source_features: np.ndarray
    source_labels: np.ndarray
    target_features: np.ndarray
    target_predicted: np.ndarray
    target_labels: np.ndarray
    # The pixels of the first scored images, for the activation maps and the noise figure. Sorting by hash makes them
    # a random sample. The array is empty if the run was given features instead of images.
    probes: np.ndarray
    # The row numbers, paths and thumbnails of the scored images with the lowest confidence.
    uncertain: np.ndarray
    uncertain_paths: np.ndarray
    uncertain_pixels: np.ndarray  # Empty if the run was given features instead of images.

    @classmethod
    def of(cls, domains: Domains, probabilities: np.ndarray, sample: Sample) -> "Analysis":
        """Builds the analysis from the `probabilities` of the scored images and the validation `sample`."""
        scored, confidence = domains.scored, probabilities.max(axis=1)
        uncertain = np.argsort(confidence, kind="stable")[:_UNCERTAIN]
        num_probes = np.clip(_PROBE_BYTES * len(scored.pixels) // scored.pixels.nbytes, _LEAST_PROBES, _MOST_PROBES)
        side, has_images = min(_THUMBNAIL_SIDE, scored.pixels.shape[1]), len(scored.pixels.row_shape) == 3
        thumbnails = [Image.fromarray(pixels).resize((side, side)) for pixels in scored.pixels[uncertain] if has_images]
        return cls(
            predicted=probabilities.argmax(axis=1).astype(np.int32),
            confidence=confidence,
            labels=positions(scored.labels, domains.predicted_classes),
            source_features=sample.source.features[:_POINTS],
            source_labels=sample.source_labels[:_POINTS],
            target_features=sample.target.features[:_POINTS],
            target_predicted=sample.target.logits[:_POINTS].argmax(axis=1),
            target_labels=positions(domains.target.labels, domains.predicted_classes)[sample.target_ids[:_POINTS]],
            probes=scored.pixels[: num_probes * has_images],
            uncertain=uncertain,
            uncertain_paths=np.array([scored.paths[row] for row in uncertain]),
            uncertain_pixels=np.array(thumbnails),
        )

    def as_bytes(self) -> bytes:
        np.savez(content := io.BytesIO(), format_version=VERSIONS["analysis"], **vars(self))
        return content.getvalue()

    @classmethod
    def read(cls, folder: Location) -> "Analysis":
        with reading(path := folder / FILE), on_disk(path) as local, np.load(local) as file:
            checked_version(file["format_version"], "analysis", path)
            return cls(**{field.name: file[field.name] for field in dataclasses.fields(cls)})
