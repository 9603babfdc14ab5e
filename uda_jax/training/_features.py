"""A frozen backbone's features, extracted once and cached."""

import hashlib
from typing import Any

import jax
import numpy as np

from uda_jax._files import atomically
from uda_jax._progress import progress_bar
from uda_jax.data._augment import evaluation_view
from uda_jax.data._cache import cache_entry
from uda_jax.data._domain import Domain, load_array
from uda_jax.evaluation._inference import RowMapper
from uda_jax.models._backbones import BACKBONES
from uda_jax.training._settings import Settings
from uda_jax.training._sharding import Layout


def weights_fingerprint(variables: dict[str, Any]) -> str:
    """A hash of the values, so that it is the same whatever file or hub name they came from."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves(variables):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def frozen_features(
    domains: dict[str, Domain], variables: dict[str, Any], fingerprint: str, settings: Settings, layout: Layout
) -> list[np.ndarray]:
    """For each domain, the backbone's pooled output `[images, width]` on the images' evaluation view."""
    backbone = BACKBONES[settings.model.backbone].build(dtype=settings.train.precision)

    def encode(variables: dict[str, Any], pixels: jax.Array) -> Any:
        encoding: Any = backbone.apply(variables, evaluation_view(pixels, settings.data), train=False)
        return encoding.pooled

    extract, features = RowMapper(encode, layout.by_rows), []
    for name, domain in domains.items():
        images = domain.fingerprint, settings.data.stored_side, settings.data.image_size
        network = settings.model.backbone, fingerprint, settings.train.precision
        entry = cache_entry("features", images, network).with_suffix(".npy")
        if not entry.exists():
            with atomically(entry) as scratch, progress_bar(f"Features of {name}", len(domain.pixels), "image") as bar:
                np.save(scratch, extract(layout.replicate(variables), domain.pixels, bar.update))
        features.append(load_array(entry))
    return features
