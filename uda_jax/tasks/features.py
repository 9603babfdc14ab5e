"""A frozen backbone's features of the images, and its embeddings of the class names. Both are cached."""

import functools
import logging
import timeit
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import jax
import numpy as np

from uda_jax.data.augment import evaluation_view
from uda_jax.data.cache import built, cache_entry, synchronise
from uda_jax.data.domain import Domain
from uda_jax.data.rows import ROWS_FILE, Rows, Shard, concatenated, rows_in, shards_of, stored_rows
from uda_jax.data.settings import DataSettings
from uda_jax.models.backbones import (
    FAST_BACKBONE,
    ModelSettings,
    architecture_of,
    build_backbone,
    description_of,
    settings_of_parts,
    variables_of_parts,
)
from uda_jax.models.joined import joined_features
from uda_jax.models.layers import Backbone, Encoding, Variables, unit_length
from uda_jax.models.texts import embed_texts, in_feature_space, part_with_texts
from uda_jax.progress import duration_in_words, progress_bar
from uda_jax.settings.sections import Settings
from uda_jax.tasks.fingerprints import weights_fingerprint
from uda_jax.training.row_mapping import RowMapper, for_inference, map_on_cores, rows_at_once
from uda_jax.training.sharding import local_parallelism

_LEAST_SAMPLES, _LONG_SECONDS = 20, 10

_log = logging.getLogger(__name__)

Extractor = Callable[..., np.ndarray]  # Takes stored pixels, and a function to call with the number of rows done.


class Job(NamedTuple):
    """A shard of features that the cache lacks."""

    entry: Path
    pixels: Rows


def feature_extractor(variables: Variables, model: ModelSettings, settings: Settings) -> Extractor:
    """Returns a function from stored pixels to the backbone's pooled output. It uses only this host's devices."""
    parallelism, precision = local_parallelism(), settings.train.precision
    backbone = build_backbone(model, dtype=precision, on_one_cpu=parallelism.is_one_cpu)
    if _runs_by_core(model):
        encode = functools.partial(_pooled, backbone, settings.data)
        return functools.partial(map_on_cores, encode, for_inference(variables, precision))
    mapper = RowMapper(functools.partial(_pooled, backbone, settings.data), parallelism.by_rows)
    return functools.partial(mapper, parallelism.replicate(variables))


def _runs_by_core(model: ModelSettings) -> bool:
    """ONNX Runtime uses the CPU, whatever devices there are."""
    architecture = architecture_of(model)
    return architecture.is_onnx or (architecture.runs_by_core and local_parallelism().is_one_cpu)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pooled(backbone: Backbone, data: DataSettings, variables: Variables, pixels: jax.Array) -> jax.Array:
    return cast(Encoding, backbone.apply(variables, evaluation_view(pixels, data), train=False)).pooled


class FrozenFeatures:
    """The features of one frozen backbone. Joined backbones have one of these for each part, and share its cache."""

    def __init__(self, variables: Variables, fingerprint: str, model: ModelSettings, settings: Settings) -> None:
        self.variables, self._model, self._settings, data = variables, model, settings, settings.data
        network = description_of(model), architecture_of(model).own_code, fingerprint, settings.train.precision
        self._dependencies = data.decoding, network
        self.parts = [self]
        if len(parts := settings_of_parts(model)) > 1:
            self.parts = [
                FrozenFeatures(its, weights_fingerprint(its), part, settings)
                for its, part in zip(variables_of_parts(model, variables), parts, strict=True)
            ]

    def announce(self, domains: Sequence[Domain | None]) -> None:
        """Says how long extracting what the cache lacks will take, if that is long. It times a few of the images."""
        seconds, most = 0.0, 0
        for part in self.parts:
            missing = [job.pixels for job in part.jobs(filter(None, domains))]
            sample = rows_at_once(_runs_by_core(part._model), local_parallelism().by_rows)
            if (count := sum(map(len, missing))) >= _LEAST_SAMPLES * sample:
                work = functools.partial(part._extractor, concatenated(missing).selection(np.arange(sample)))
                seconds += min(timeit.repeat(work, number=1, repeat=2)) * count / sample  # The first call compiles.
                most = max(most, count)
        if seconds >= _LONG_SECONDS:
            faster = f" The fast choice is --config.model.backbone={FAST_BACKBONE}." * (
                self._model.backbone != FAST_BACKBONE
            )
            _log.info(
                "Extracting the features of %d images will take about %s.%s", most, duration_in_words(seconds), faster
            )

    def of_images(self, role: str, domain: Domain) -> Rows:
        """Returns `[images, width]`, after extracting what the cache lacks."""
        shards = self._shards(domain)
        if self.parts == [self]:
            title = f"Features of the {role} ({self._model.backbone})"
            extract(self.jobs([domain]), lambda: self._extractor, title, total=len(set(domain.hashes)))
        else:
            for part in self.parts:
                part.of_images(role, domain)
            for shard, *of_parts in zip(shards, *(part._shards(domain) for part in self.parts), strict=True):
                built(shard.entry, functools.partial(_write_joined, of_parts))
        return rows_in(shards, domain.hashes)

    def of_texts(self, texts: Sequence[Sequence[str]]) -> np.ndarray | None:
        """The mean embedding of each class's `texts`, as `[classes, width]`, or None without a text tower."""
        if not (part := part_with_texts(self._model)):
            return None
        every, precision = [text for its in texts for text in its], self._settings.train.precision

        def write(folder: Path) -> None:
            with progress_bar("Embedding the class names", len(every), "text", delay=2) as bar:
                options = {"dtype": precision, "on_one_cpu": local_parallelism().is_one_cpu}
                np.save(folder / ROWS_FILE, embed_texts(part, every, bar.update, **options))

        network = next(each for each in self.parts if each._model == part)._dependencies[1]
        embeddings = stored_rows(built(cache_entry("texts", every, network), write))[:]
        sums = np.add.reduceat(embeddings, np.cumsum([0, *map(len, texts[:-1])]))
        means = np.linalg.norm(embeddings[0]) * np.asarray(unit_length(sums))
        return in_feature_space(means, self._model, self._settings.data.image_size)

    @functools.cached_property
    def _extractor(self) -> Extractor:
        return feature_extractor(self.variables, self._model, self._settings)

    def _shards(self, domain: Domain) -> list[Shard]:
        return shards_of(domain.hashes, "features", *self._dependencies)

    def jobs(self, domains: Iterable[Domain]) -> list[Job]:
        jobs = {}
        for domain in domains:
            shards, index_of = self._shards(domain), {text: index for index, text in enumerate(domain.hashes)}
            synchronise(shard.entry for shard in shards)
            for entry, hashes in (shard for shard in shards if not shard.entry.exists()):
                jobs[entry] = Job(entry, domain.pixels.selection([index_of[text] for text in hashes]))
        return list(jobs.values())


def extract(jobs: Sequence[Job], extractor: Callable[[], Extractor], title: str, *, total: int) -> None:
    def write(pixels: Rows, folder: Path) -> None:
        np.save(folder / ROWS_FILE, extractor()(pixels, bar.update))

    if jobs:
        with progress_bar(title, total, "image", initial=total - sum(len(job.pixels) for job in jobs)) as bar:
            for job in jobs:
                built(job.entry, functools.partial(write, job.pixels))


def _write_joined(shards: Sequence[Shard], folder: Path) -> None:
    np.save(folder / ROWS_FILE, joined_features([stored_rows(shard.entry)[:] for shard in shards]))
