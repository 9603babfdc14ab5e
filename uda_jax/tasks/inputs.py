"""The first step of a run. It loads the images and the weights, and makes a `Task` of them."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from uda_jax.data.cache import digest
from uda_jax.data.descriptions import class_texts
from uda_jax.data.domain import Domain, Domains
from uda_jax.data.feature_columns import are_comparable
from uda_jax.data.prior import class_prior
from uda_jax.data.rows import Rows
from uda_jax.data.task import Labelled, Task
from uda_jax.errors import InputError, first_few
from uda_jax.evaluation.scores import positions
from uda_jax.models.architectures import NO_WEIGHTS
from uda_jax.models.origins import with_revisions
from uda_jax.models.texts import part_with_texts
from uda_jax.progress import progress_bar
from uda_jax.settings.sections import Settings
from uda_jax.tasks.backbone_weights import BackboneWeights, load_backbone
from uda_jax.tasks.checks import check_settings
from uda_jax.tasks.domains import downloads_when_located, locate_domains, overlap_warnings, warn_of_skipped_images
from uda_jax.tasks.features import FrozenFeatures, feature_extractor
from uda_jax.tasks.fingerprints import of_data, of_files, of_own_code, weights_fingerprint
from uda_jax.tasks.warm_start import EarlierModel, load_earlier_model
from uda_jax.tasks.without_source import Memory, lacks_source, memory_of
from uda_jax.training.sampled_features import Reader, read_as_they_are
from uda_jax.training.time_on_cpu import announce_time_on_cpu

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What the primary host has loaded. `domains` holds the target's labels, so training gets only the task."""

    settings: Settings
    domains: Domains
    backbone: BackboneWeights
    earlier: EarlierModel | None
    class_prior: tuple[float, ...]
    class_texts: Sequence[Sequence[str]]

    @classmethod
    def of(cls, settings: Settings, domains: Domains, backbone: BackboneWeights, earlier: EarlierModel | None) -> Self:
        columns = earlier.model.columns if earlier else ()
        if are_comparable(columns, domains.columns) and list(columns) != list(domains.columns):
            raise InputError(
                f"train.start_from: that run had the features {first_few(columns)}. Give those, in that order."
            )
        prior = class_prior(settings.data.class_prior, domains.classes, domains.source.labels)
        texts = class_texts(settings.data.class_descriptions, domains.classes)
        settings = dataclasses.replace(settings, model=with_revisions(settings.model))
        return cls(settings, domains, backbone, earlier, prior, texts)

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        settings, earlier = self.settings, self.earlier
        return {
            "backbone_weights": self.backbone.fingerprint,
            "starting_weights": weights_fingerprint(earlier.renamed_for(settings)) if earlier else "none",
            **of_own_code((name for name, _ in settings.methods), settings.model),
            **of_files("model.weights", settings.model.weights or ""),
            **of_files("train.start_from", settings.train.start_from),
            **of_files("data.class_descriptions", settings.data.class_descriptions),
            **of_data(self.domains),
            **({"class_descriptions": digest(self.class_texts)} if part_with_texts(settings.model) else {}),
        }

    @functools.cached_property
    def features(self) -> FrozenFeatures | None:
        """It is None if the run trains on the images themselves, or was given features."""
        extracts = self.settings.model.freeze_backbone and self.settings.data.has_images
        return FrozenFeatures(*self.backbone, self.settings.model, self.settings) if extracts else None

    @functools.cached_property
    def memory(self) -> Memory | None:
        """What the earlier model knows, if that has to replace the source."""
        if not (self.earlier and lacks_source(self.settings)):
            return None
        return memory_of(self.earlier.model, self.rows("target", self.domains.target), self.domains.target.pixels)

    def rows(self, role: str, domain: Domain) -> Rows:
        """Extracts a frozen backbone's features, if the cache lacks them."""
        return self.features.of_images(role, domain) if self.features and len(domain.paths) else domain.pixels


def load_inputs(settings: Settings, *, will_train: bool) -> Inputs:
    """The quick checks come first, so that the user hears of a mistake before a download or hours of decoding."""
    earlier = load_earlier_model(settings)
    check_settings(settings, earlier)
    backbone = load_backbone(settings, earlier) if downloads_when_located(settings.data) else None
    known = (earlier.model.classes, earlier.model.columns) if earlier else ((), ())
    prepare_domains = locate_domains(settings.data, settings.run.seed, *known)
    if will_train:
        announce_time_on_cpu(settings)
    backbone = backbone or load_backbone(settings, earlier)
    return Inputs.of(settings, prepare_domains(), backbone, earlier)


def load_task(inputs: Inputs) -> Task:
    settings, domains, earlier = inputs.settings, inputs.domains, inputs.earlier
    if inputs.features:
        inputs.features.announce([domains.source, domains.target, domains.test, domains.labelled])
    texts = earlier.model.class_texts if earlier and lacks_source(settings) else None
    if inputs.features and (texts is None or settings.data.class_descriptions):
        texts = inputs.features.of_texts(inputs.class_texts)
    variables = earlier.renamed_for(settings) if earlier else {}
    if earlier and list(domains.classes) != list(earlier.model.classes):
        _log.warning("train.start_from: the classes differ, so only the backbone's weights are taken.")
        variables = {}
    for name, collection in ({} if settings.model.freeze_backbone else inputs.backbone.variables).items():
        variables[name] = variables.get(name, {}) | {"backbone": collection}

    source = Labelled(inputs.rows("source", domains.source), positions(domains.source.labels, domains.classes))
    task = Task.of(source, inputs.rows("target", domains.target), len(domains.classes))
    if domains.test:
        task = task._replace(scored=inputs.rows("test set", domains.test))
    if given := domains.labelled:
        labels = positions(given.labels, domains.predicted_classes)
        labelled = Labelled(inputs.rows("labelled images", given), labels)
        is_random = np.array([text in domains.random for text in given.hashes])
        task = task._replace(labelled=labelled.selection(~is_random), random=labelled.selection(is_random))
    return task._replace(class_prior=np.array(inputs.class_prior), class_texts=texts, variables=variables)


def describe_run(settings: Settings, domains: Domains) -> None:
    """Tells the user what is about to be trained, on what data and on what devices."""
    warn_of_skipped_images(domains)
    for warning in overlap_warnings(domains):
        _log.warning("%s", warning["message"])
    classes, model = domains.classes, settings.model
    names = first_few(classes, limit=4)
    if domains.sources:
        _log.info("Source: %d images in %d classes (%s).", len(domains.source.paths), len(classes), names)
    else:
        _log.info(
            "There is no source. The model in %s has %d classes (%s).", settings.train.start_from, len(classes), names
        )
    labelled = sum(map(set(domains.predicted_classes).__contains__, domains.scored.labels))
    test_set = f", and a test set of {len(domains.test.paths)}" if domains.test else ""
    _log.info(
        "Target: %d images%s, %d of them with a label to score against.", len(domains.target.paths), test_set, labelled
    )
    if domains.labelled:
        random = f" {len(domains.random)} of them are a random sample." if domains.random else ""
        _log.info("%d target images have your labels, and are not scored.%s", len(domains.labelled.paths), random)
    trained = "low-rank layers in" if model.lora_rank else "part of" if model.frozen_blocks else "all of"
    extent = "frozen" if model.freeze_backbone else trained
    network = f"{extent} {model.backbone} (weights: {settings.train.start_from or model.weights})"
    _log.info(
        "Training %s on %s in %s, on %d × %s%s.",
        *(settings.run.method, network if settings.data.has_images else "the features", settings.train.precision),
        *(jax.device_count(), jax.devices()[0].device_kind),
        f" in {jax.process_count()} hosts" if jax.process_count() > 1 else "",
    )


def pretrained_reader(inputs: Inputs) -> Reader | None:
    """Reads the features of the backbone as it was before the run. It is None if the backbone began as random."""
    model, earlier = inputs.settings.model, inputs.earlier
    if model.freeze_backbone:
        return read_as_they_are
    if model.weights == NO_WEIGHTS and not earlier:
        return None
    # The starting weights have low-rank layers only if an earlier run trained them.
    start = model if earlier and earlier.trained_backbone else dataclasses.replace(model, lora_rank=0)
    extract = feature_extractor(inputs.backbone.variables, start, inputs.settings)

    def read(rows: Rows) -> np.ndarray:
        with progress_bar("Features before training", len(rows), "image", delay=2) as bar:
            return extract(rows, bar.update)

    return read
