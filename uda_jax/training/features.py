"""A frozen backbone's features, extracted once and cached in shards."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from uda_jax.data.augment import evaluation_view
from uda_jax.data.cache import built, synchronise
from uda_jax.data.domain import Domain
from uda_jax.data.rows import ROWS_FILE, StoredRows, rows_in, shards_of
from uda_jax.evaluation.inference import RowMapper
from uda_jax.models.backbones import BACKBONES
from uda_jax.progress import progress_bar
from uda_jax.training.config import Settings
from uda_jax.training.sharding import local_parallelism


def weights_fingerprint(variables: dict[str, Any]) -> str:
    """A hash of the values, so that it is the same whatever file or hub name they came from."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves(variables):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def feature_extractor(variables: dict[str, Any], settings: Settings) -> Callable[..., np.ndarray]:
    """Returns a function from stored pixels to the backbone's pooled output. It uses only this host's devices."""
    parallelism = local_parallelism()
    backbone = BACKBONES[settings.model.backbone].build(
        dtype=settings.train.precision, on_one_cpu=parallelism.is_one_cpu
    )

    def encode(variables: dict[str, Any], pixels: jax.Array) -> Any:
        encoding: Any = backbone.apply(variables, evaluation_view(pixels, settings.data), train=False)
        return encoding.pooled

    return functools.partial(RowMapper(encode, parallelism.by_rows), parallelism.replicate(variables))


class FrozenFeatures:
    """Maps a domain to its features `[images, width]`."""

    def __init__(self, variables: dict[str, Any], fingerprint: str, settings: Settings) -> None:
        self._extract, data = feature_extractor(variables, settings), settings.data
        self._view = data.stored_side, data.resize, data.image_size
        self._network = (
            settings.model.backbone + BACKBONES[settings.model.backbone].own_code,
            fingerprint,
            settings.train.precision,
        )

    def __call__(self, role: str, domain: Domain) -> StoredRows:
        shards = shards_of(domain.hashes, "features", self._view, self._network)
        synchronise(shard.entry for shard in shards)
        if missing := [shard for shard in shards if not shard.entry.exists()]:
            index_of = {text: index for index, text in enumerate(domain.hashes)}
            done = len(index_of) - sum(len(shard.hashes) for shard in missing)
            with progress_bar(f"Features of the {role}", len(index_of), "image", initial=done) as bar:
                for shard in missing:
                    pixels = domain.pixels.selection([index_of[text] for text in shard.hashes])
                    built(shard.entry, functools.partial(self._write, pixels, bar.update))
        return rows_in(shards, domain.hashes)

    def _write(self, pixels: StoredRows, on_rows_done: Callable[[int], object], folder: Path) -> None:
        np.save(folder / ROWS_FILE, self._extract(pixels, on_rows_done))
