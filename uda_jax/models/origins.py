"""Where a backbone's weights came from: the commits that a run records, and the names that an export may show."""

import dataclasses
import json

from uda_jax.models.backbones import ModelSettings, is_repository, settings_of_parts
from uda_jax.models.repositories import commit_of


def with_revisions(settings: ModelSettings) -> ModelSettings:
    """Records the commits of the weights, which must have been loaded."""
    commits = {
        part.weights: part.commits.get(part.weights) or commit_of(part.weights)
        for part in settings_of_parts(settings)
        if is_repository(part.weights)
    }
    return dataclasses.replace(settings, revisions=",".join(f"{name}={its}" for name, its in commits.items() if its))


def is_from_hub(settings: ModelSettings) -> bool:
    """A relative path can look like a name on the hub, so only weights that were downloaded count."""
    return settings.weights in settings.commits or bool(commit_of(settings.weights))


def without_paths(settings: ModelSettings) -> ModelSettings:
    """The backbone and its architecture for a model that is handed to others. No folder of the user's is named."""
    names = {
        part.backbone: f"own/backbone{number}"
        if is_repository(part.backbone) and not _is_public(part)
        else part.backbone
        for number, part in enumerate(settings_of_parts(settings), start=1)
    }
    described = {names[name]: its for name, its in settings.descriptions.items()}
    return dataclasses.replace(
        settings, backbone="+".join(names.values()), architecture=json.dumps(described) if described else ""
    )


def _is_public(part: ModelSettings) -> bool:
    return is_from_hub(dataclasses.replace(part, weights=part.backbone))
