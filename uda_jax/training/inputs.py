"""What a run starts from: its images and its backbone's weights, fetched and prepared."""

import dataclasses
import functools
from typing import Any

import numpy as np

from uda_jax.data.cache import digest
from uda_jax.data.datasets import downloads_when_located, locate_domains
from uda_jax.data.domain import Domain, Domains
from uda_jax.data.prior import class_prior
from uda_jax.data.rows import StoredRows
from uda_jax.errors import InputError
from uda_jax.evaluation.scores import positions
from uda_jax.methods.own import own_fingerprints
from uda_jax.models.backbones import BACKBONES, NO_WEIGHTS, check_backbone, initial_variables
from uda_jax.training.duration import announce_time_on_cpu
from uda_jax.training.examples import Examples
from uda_jax.training.features import FrozenFeatures, weights_fingerprint
from uda_jax.training.settings import Settings
from uda_jax.training.warm_start import WarmStart, load_warm_start


@dataclasses.dataclass(frozen=True)
class Inputs:
    domains: Domains
    backbone: dict[str, Any]
    fingerprints: dict[str, str]
    warm_start: WarmStart | None
    class_prior: tuple[float, ...]

    def examples(self, settings: Settings) -> Examples:
        """Extracts a frozen backbone's features, if the cache lacks them."""
        domains = self.domains
        extracts = settings.model.freeze_backbone and settings.data.has_images
        fingerprint = self.fingerprints["backbone_weights"]
        features = FrozenFeatures(self.backbone, fingerprint, settings) if extracts else None

        def rows(role: str, domain: Domain) -> StoredRows:
            return features(role, domain) if features else domain.pixels

        labels = positions(domains.source.labels, domains.classes)
        source, target = rows("source", domains.source), rows("target", domains.target)
        test = rows("test set", domains.test) if domains.test else None
        examples = Examples(source, labels, target, test, len(domains.classes), class_prior=np.array(self.class_prior))
        return examples.holding_out(settings.train.holdout, settings.run.seed)


def load_inputs(settings: Settings, *, will_train: bool) -> Inputs:
    """The quickest come first, so that no mistake waits for a download, or for hours of decoding."""
    warm_start = load_warm_start(settings) if settings.train.start_from else None
    trained = warm_start.backbone if warm_start else None
    # A backbone that the other run trained leaves nothing for `model.weights` to say.
    model = dataclasses.replace(settings.model, weights=NO_WEIGHTS) if trained else settings.model
    check_backbone(model, settings.data.image_size)
    own_code = BACKBONES[model.backbone].own_code
    if own_code and settings.run.parallel == "pmap" and not model.freeze_backbone:
        raise InputError("Under pmap, a backbone of your own would see one device's images alone. Set parallel=jit.")
    load_backbone = functools.cache(
        lambda: trained or initial_variables(model, settings.data.image_size, settings.run.seed)
    )
    if downloads_when_located(settings.data):
        load_backbone()
    prepare_domains = locate_domains(settings.data, settings.run.seed)
    if will_train:
        announce_time_on_cpu(settings)
    backbone = load_backbone()
    drawn_from_seed = model.weights == NO_WEIGHTS and not trained  # Their last bits depend on the hardware.
    fingerprints = {
        "backbone_weights": f"seed {settings.run.seed}"
        if drawn_from_seed and backbone
        else weights_fingerprint(backbone),
        "starting_weights": weights_fingerprint(warm_start.variables) if warm_start else "none",
        **own_fingerprints(name for name, _ in settings.methods),
        **({"definitions_of_the backbone": own_code} if own_code else {}),
    }
    if warm_start:
        warm_start.require_fitting_backbone(settings, fingerprints["backbone_weights"])
    domains = prepare_domains()
    prior = class_prior(settings.data.class_prior, domains.classes, domains.source.labels)

    for role, domain in {"source": domains.source, "target": domains.target, "test": domains.test}.items():
        images, classes = (domain.fingerprint, digest(domain.labels)) if domain else ("none", "none")
        fingerprints |= {f"{role}_images": images, f"{role}_classes": classes}
    return Inputs(domains, backbone, fingerprints, warm_start, prior)
