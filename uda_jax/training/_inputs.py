"""What a run starts from: its images and its backbone's weights, fetched and prepared."""

import dataclasses
from typing import Any

from uda_jax.data._cache import digest
from uda_jax.data._datasets import locate_domains
from uda_jax.data._domain import Domains
from uda_jax.data._rows import StoredRows
from uda_jax.models._backbones import NO_WEIGHTS, check_backbone, initial_variables
from uda_jax.training._duration import announce_time_on_cpu
from uda_jax.training._features import FrozenFeatures, weights_fingerprint
from uda_jax.training._settings import Settings
from uda_jax.training._sharding import Layout


@dataclasses.dataclass(frozen=True)
class Inputs:
    domains: Domains
    backbone: dict[str, Any]
    fingerprints: dict[str, str]

    def rows(self, settings: Settings, layout: Layout) -> tuple[StoredRows, StoredRows, StoredRows | None]:
        """The source, the target and its test set, as pixels or as a frozen backbone's features."""
        source, target, test = self.domains.source, self.domains.target, self.domains.test
        if not settings.model.freeze_backbone:
            return source.pixels, target.pixels, test.pixels if test else None
        features = FrozenFeatures(self.backbone, self.fingerprints["backbone_weights"], settings, layout)
        return features("source", source), features("target", target), features("test set", test) if test else None


def load_inputs(settings: Settings, *, will_train: bool) -> Inputs:
    """The quickest come first, so that no mistake waits for a download, or for hours of decoding."""
    check_backbone(settings.model, settings.data.image_size)
    prepare_domains = locate_domains(settings.data, settings.run.seed)
    if will_train:
        announce_time_on_cpu(settings)
    backbone = initial_variables(settings.model, settings.data.image_size, settings.run.seed)
    domains = prepare_domains()

    fingerprints: dict[str, str] = {}
    for role, domain in {"source": domains.source, "target": domains.target, "test": domains.test}.items():
        images, classes = (domain.fingerprint, digest(domain.labels)) if domain else ("none", "none")
        fingerprints |= {f"{role}_images": images, f"{role}_classes": classes}
    drawn_from_seed = settings.model.weights == NO_WEIGHTS  # Their last bits depend on the hardware.
    fingerprints["backbone_weights"] = f"seed {settings.run.seed}" if drawn_from_seed else weights_fingerprint(backbone)
    return Inputs(domains, backbone, fingerprints)
