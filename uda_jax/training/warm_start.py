"""Starting from the selected weights of a finished run: `train.start_from`."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from uda_jax.errors import InputError, first_few
from uda_jax.evaluation.exported_model import is_export, read_exported
from uda_jax.evaluation.model_file import StoredModel, read_model
from uda_jax.files import located
from uda_jax.methods.network import backbone_variables
from uda_jax.models.backbones import ModelSettings, variable_shapes
from uda_jax.training.config import Settings
from uda_jax.training.features import weights_fingerprint
from uda_jax.training.workdir import Workdir

_COLLECTIONS = ("params", "batch_stats")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class WarmStart:
    variables: dict[str, Any]  # The earlier run's. Those of its classifier are under the name of this run's classifier.
    model: StoredModel
    backbone_fingerprint: str  # The fingerprint of the weights that the earlier run started from.

    @property
    def classes(self) -> Sequence[str]:
        return self.model.classes

    @property
    def backbone(self) -> dict[str, Any] | None:
        """The backbone's variables, unless it was frozen in the earlier run."""
        return backbone_variables(self.variables) or None

    def require_fitting_backbone(self, settings: Settings, fingerprint: str) -> None:
        """`fingerprint` is that of the backbone's weights in this run."""
        if self.backbone is None and fingerprint != self.backbone_fingerprint:
            raise InputError(
                "train.start_from: that run's layers were trained on a frozen backbone with other weights. "
                "Set model.weights as it did, and with random weights, the seed too."
            )
        expected = variable_shapes(settings.model, settings.data.image_size)
        if self.backbone and jax.tree.map(np.shape, self.backbone) != jax.tree.map(lambda it: it.shape, expected):
            raise InputError("train.start_from: that run's backbone takes another data.image_size. Set it as it did.")

    def applied_to(self, variables: dict[str, Any], classes: Sequence[str]) -> dict[str, Any]:
        """Replaces each layer that the earlier run has with the same shape. The backbone has been replaced already."""
        if list(classes) != list(self.classes):
            _log.warning("train.start_from: the classes differ, so only the backbone's weights are taken.")
            return variables
        own = traverse_util.flatten_dict({name: variables[name] for name in _COLLECTIONS}, keep_empty_nodes=True)
        theirs = traverse_util.flatten_dict(self.variables)

        def forms(flat: dict[tuple[str, ...], Any], layer: tuple[str, ...]) -> dict[tuple[str, ...], Any]:
            return {path: array.shape for path, array in flat.items() if path[1:3] == layer}

        layers = {path[1:3] for path in own if len(path) > 2 and path[1] != "backbone"}
        # If a shared layer has another shape, the features change, and no layer above them can be kept.
        differing = {layer for layer in layers if forms(own, layer) != forms(theirs, layer)}
        fresh = layers if any(forms(theirs, layer) for layer in differing) else differing
        if fresh:
            _log.info("train.start_from: starting %s afresh.", first_few(sorted(map("/".join, fresh))))
        own |= {path: theirs[path] for path in own if path[1:3] in layers - fresh}
        return variables | traverse_util.unflatten_dict(own)


def read_start(name: str) -> tuple[StoredModel, str]:
    """The model of a finished run or of an export, and the fingerprint of the backbone's weights that it began with."""
    if is_export(folder := located("The workdir", name)) and not (folder / "config.json").exists():
        model = read_exported(folder)
        return model, weights_fingerprint(model.frozen_backbone)
    if (origin := Workdir(name)).result is None:
        raise InputError(f"{folder} holds no finished run. Give the workdir of one, or the folder of an export.")
    return read_model(folder), origin.fingerprints["backbone_weights"]


def load_warm_start(settings: Settings) -> WarmStart:
    try:
        model, fingerprint = read_start(name := settings.train.start_from)
        stored = model.section(ModelSettings, "model")
        if stored.backbone != settings.model.backbone:
            raise InputError(f"{name} trained a {stored.backbone}. Set model.backbone to that.")
        if not stored.freeze_backbone and stored.lora_rank != settings.model.lora_rank:
            raise InputError(f"{name} has model.lora_rank={stored.lora_rank}. Set it to that.")
    except InputError as error:
        raise InputError(f"train.start_from: {error}") from error
    renamed, theirs = {model.classifier: settings.methods[0][0]}, model.variables
    variables = {
        name: {renamed.get(part, part): it for part, it in theirs.get(name, {}).items()} for name in _COLLECTIONS
    }
    return WarmStart(variables, model, fingerprint)
