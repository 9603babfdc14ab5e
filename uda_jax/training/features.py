"""A frozen backbone's features of the images, and its embeddings of the class names. Both are cached."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from uda_jax.data.augment import evaluation_view
from uda_jax.data.cache import built, cache_entry, entry_name, entry_named, synchronise
from uda_jax.data.domain import Domain
from uda_jax.data.rows import ROWS_FILE, Shard, StoredRows, rows_in, shards_of, stored_rows
from uda_jax.evaluation.inference import RowMapper, for_inference, map_on_cores
from uda_jax.models.backbones import (
    NO_WEIGHTS,
    ModelSettings,
    architecture_of,
    build_backbone,
    settings_of_parts,
    variables_under,
)
from uda_jax.models.joined import joined_features
from uda_jax.models.layers import unit_length
from uda_jax.models.texts import embed_texts, in_feature_space, part_with_texts
from uda_jax.programs import reused
from uda_jax.progress import progress_bar
from uda_jax.training import distributed
from uda_jax.training.config import Settings
from uda_jax.training.sharding import local_parallelism

Extractor = Callable[..., np.ndarray]  # Takes stored pixels, and a function to call with the number of rows done.


class _Job(NamedTuple):
    """A shard of features that the cache lacks."""

    entry: Path
    pixels: StoredRows


def weights_fingerprint(variables: dict[str, Any]) -> str:
    """A hash of the values, so that it is the same whatever file or hub name they came from."""
    digest = hashlib.sha256()
    for array in jax.tree.leaves(variables):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]


def backbone_fingerprint(variables: dict[str, Any], settings: Settings) -> str:
    """Random weights are identified by their seed, because their last bits depend on the hardware."""
    is_random = settings.model.weights == NO_WEIGHTS and variables
    return f"seed {settings.run.seed}" if is_random else weights_fingerprint(variables)


def feature_extractor(variables: dict[str, Any], model: ModelSettings, settings: Settings) -> Extractor:
    """Returns a function from stored pixels to the backbone's pooled output. It uses only this host's devices."""
    parallelism, precision = local_parallelism(), settings.train.precision
    backbone = build_backbone(model, dtype=precision, on_one_cpu=parallelism.is_one_cpu)

    def encode(variables: dict[str, Any], pixels: jax.Array) -> Any:
        encoding: Any = backbone.apply(variables, evaluation_view(pixels, settings.data), train=False)
        return encoding.pooled

    key = feature_extractor, model, architecture_of(model.backbone).own_code, settings.data, precision, parallelism
    if parallelism.is_one_cpu and architecture_of(model.backbone).is_transformer:
        program = reused(key, lambda: jax.jit(encode))
        return functools.partial(map_on_cores, program, for_inference(variables, precision))
    mapper = reused(key, lambda: RowMapper(encode, parallelism.by_rows))
    return functools.partial(mapper, parallelism.replicate(variables))


class FrozenFeatures:
    """The features of one frozen backbone. Joined backbones have one of these for each part, and share its cache."""

    def __init__(self, variables: dict[str, Any], fingerprint: str, model: ModelSettings, settings: Settings) -> None:
        self._variables, self._model, self._settings, data = variables, model, settings, settings.data
        network = model.backbone + architecture_of(model.backbone).own_code, fingerprint, settings.train.precision
        self._dependencies = (*data.decoding, data.image_size), network
        self.parts = [self]
        if len(parts := settings_of_parts(model)) > 1:
            own = [variables_under(part.backbone, variables) for part in parts]
            self.parts = [
                FrozenFeatures(its, weights_fingerprint(its), part, settings)
                for its, part in zip(own, parts, strict=True)
            ]

    def of_images(self, role: str, domain: Domain) -> StoredRows:
        """Returns `[images, width]`, after extracting what the cache lacks."""
        shards = self._shards(domain)
        if self.parts == [self]:
            title = f"Features of the {role} ({self._model.backbone})"
            _extract(self._jobs([domain]), lambda: self._extractor, title, total=len(set(domain.hashes)))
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
        return feature_extractor(self._variables, self._model, self._settings)

    def _shards(self, domain: Domain) -> list[Shard]:
        return shards_of(domain.hashes, "features", *self._dependencies)

    def _jobs(self, domains: Iterable[Domain]) -> list[_Job]:
        jobs = {}
        for domain in domains:
            shards, index_of = self._shards(domain), {text: index for index, text in enumerate(domain.hashes)}
            synchronise(shard.entry for shard in shards)
            for entry, hashes in (shard for shard in shards if not shard.entry.exists()):
                jobs[entry] = _Job(entry, domain.pixels.selection([index_of[text] for text in hashes]))
        return list(jobs.values())


def extract_on_all_hosts(settings: Settings, on_primary: Callable[[], tuple[FrozenFeatures, list[Domain]]]) -> None:
    """Divides the missing shards among the hosts, which put their features in the shared cache."""

    def describe_work(number: int) -> dict[str, Any]:
        features, domains = on_primary()
        part = features.parts[number]
        jobs = {entry_name(job.entry): job.pixels.described() for job in part._jobs(domains)}
        return {"jobs": jobs, "variables": part._variables if jobs else {}}

    def do_own_share(model: ModelSettings, work: Mapping[str, Any]) -> None:
        largest_first = sorted(work["jobs"].items(), key=lambda job: (-len(job[1]["places"]), job[0]))
        own = largest_first[jax.process_index() :: distributed.num_hosts()]
        jobs = [_Job(entry_named(name), StoredRows.from_description(pixels)) for name, pixels in own]
        synchronise(job.pixels.entries[number] for job in jobs for number in np.unique(job.pixels.places[:, 0]))
        extractor = functools.cache(lambda: feature_extractor(work["variables"], model, settings))
        _extract(jobs, extractor, "This host's share of the features", total=sum(len(job.pixels) for job in jobs))

    for number, model in enumerate(settings_of_parts(settings.model)):
        work = distributed.arrays_from_primary(functools.partial(describe_work, number))
        distributed.on_all_hosts(functools.partial(do_own_share, model, work))


def _extract(jobs: Sequence[_Job], extractor: Callable[[], Extractor], title: str, *, total: int) -> None:
    def write(pixels: StoredRows, folder: Path) -> None:
        np.save(folder / ROWS_FILE, extractor()(pixels, bar.update))

    if jobs:
        with progress_bar(title, total, "image", initial=total - sum(len(job.pixels) for job in jobs)) as bar:
            for job in jobs:
                built(job.entry, functools.partial(write, job.pixels))


def _write_joined(shards: Sequence[Shard], folder: Path) -> None:
    np.save(folder / ROWS_FILE, joined_features([stored_rows(shard.entry)[:] for shard in shards]))
