"""Hashes of a run's data and of the user's own code. A workdir records them, to notice that they have changed."""

import contextlib
import hashlib
from collections.abc import Iterable

import jax
import numpy as np

from uda_jax.data.cache import digest
from uda_jax.data.domain import Domains
from uda_jax.data.folders import shared_start
from uda_jax.errors import InputError
from uda_jax.methods.own import own_fingerprints
from uda_jax.models.backbones import ModelSettings, architecture_of
from uda_jax.models.layers import Variables
from uda_jax.storage.files import checksum, children, located

LABELLED = "labelled_target_images"  # The fingerprint of `data.target_labelled`.
NAMES = "scored_names"  # That of the names in `predictions.csv`. They may change until the run is finished.
FILES = "files_of_"  # It begins those of whole files. Only a sweep compares them, since a run compares what it reads.
FILE_KEYS = ("model.weights", "train.start_from", "data.class_descriptions")


def of_data(domains: Domains) -> dict[str, str]:
    """None of them depends on the folder in which the data lies."""
    fingerprints: dict[str, str] = {}
    for role, domain in {"source": domains.source, "target": domains.target, "test": domains.test}.items():
        images, classes = (domain.fingerprint, digest(domain.labels)) if domain else ("none", "none")
        fingerprints |= {f"{role}_images": images, f"{role}_classes": classes}
    given, paths = domains.labelled, domains.scored.paths
    fingerprints[LABELLED] = digest([list(given.hashes), list(given.labels)]) if given else "none"
    fingerprints["random_labels"] = digest(sorted(domains.random))
    shared = len(shared_start(path.split("/")[:-1] for path in (min(paths), max(paths))))
    return fingerprints | {NAMES: digest([path.split("/", shared)[-1] for path in paths])}


def of_files(key: str, value: str) -> dict[str, str]:
    """That of the file which one of `FILE_KEYS` names, or of the weights in its folder. A name on the hub has none."""
    files = []
    for name in filter(None, value.split("+") if key == "model.weights" else [value]):
        with contextlib.suppress(InputError):
            path = located(key, name)
            files += (
                sorted(child for child in children(path) if child.suffix == ".safetensors") if path.is_dir() else [path]
            )
    found = list(filter(None, map(checksum, files)))
    return {FILES + key: digest(found)} if found else {}


def of_own_code(methods: Iterable[str], model: ModelSettings) -> dict[str, str]:
    fingerprints, architecture = own_fingerprints(methods), architecture_of(model)
    if architecture.own_code:
        fingerprints["definitions_of_the backbone"] = architecture.own_code
        fingerprints["imports_of_the backbone"] = architecture.own_imports
    return fingerprints


def weights_fingerprint(variables: Variables) -> str:
    """A hash of the values, so that it is the same whatever file or hub name they came from."""
    found = hashlib.sha256()
    for array in jax.tree.leaves(variables):
        found.update(np.ascontiguousarray(array).data)
    return found.hexdigest()[:32]
