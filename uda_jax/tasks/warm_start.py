"""`train.start_from` names a finished run or an export, from whose model a run starts."""

from typing import NamedTuple

from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError, under_key
from uda_jax.evaluation.finished_run import read_records
from uda_jax.inference.exported_model import is_export, read_exported
from uda_jax.inference.model_file import StoredModel, read_model
from uda_jax.methods.network import backbone_variables
from uda_jax.models.backbones import AUTO_BACKBONE, ModelSettings, description_of
from uda_jax.models.descriptions import Preprocessing
from uda_jax.models.layers import Variables
from uda_jax.settings.keys import Values
from uda_jax.settings.sections import Settings
from uda_jax.storage.files import located
from uda_jax.tasks.fingerprints import weights_fingerprint
from uda_jax.training.state import TRAINED


class EarlierModel(NamedTuple):
    model: StoredModel
    backbone_fingerprint: str  # That of the backbone's weights which the earlier run started from.

    @property
    def trained_backbone(self) -> Variables:
        """It is empty if the backbone was frozen."""
        return backbone_variables(self.model.variables)

    def renamed_for(self, settings: Settings) -> Variables:
        """Its weights, with those of its classifier under the name of this run's classifier."""
        renamed, own = {self.model.classifier: settings.methods[0][0]}, self.model.variables
        return {
            name: {renamed.get(part, part): arrays for part, arrays in own.get(name, {}).items()} for name in TRAINED
        }


def read_start(name: str) -> EarlierModel:
    if is_export(folder := located("The workdir", name)):
        model = read_exported(folder)
        return EarlierModel(model, weights_fingerprint(model.frozen_backbone))
    record, result = read_records(folder)
    if not (record and result):
        raise InputError(f"{folder} holds no finished run. Give the workdir of one, or the folder of an export.")
    return EarlierModel(read_model(folder), record["fingerprints"]["backbone_weights"])


def with_earlier_network(given: Values) -> Values:
    """What a new run's config leaves open of the backbone and its input is taken from the model that it starts from."""
    if not (name := given.get("train.start_from")):
        return given
    with under_key("train.start_from"):
        model = read_start(name).model
    if given.get("model.backbone") == AUTO_BACKBONE:
        given = given | {"model.backbone": model.config["model.backbone"]}
    data, stored = model.section(DataSettings, "data"), model.section(ModelSettings, "model")
    kept = {f"data.{key}": getattr(data, key) for key in Preprocessing.__annotations__}
    kept |= {"data.crop_fraction": 1.0} if data.crop == "none" else {}
    return kept | {"model.architecture": stored.architecture, "model.revisions": stored.revisions} | given


def load_earlier_model(settings: Settings) -> EarlierModel | None:
    if not (name := settings.train.start_from):
        return None
    with under_key("train.start_from"):
        stored = (earlier := read_start(name)).model.section(ModelSettings, "model")
        if stored.backbone != settings.model.backbone and description_of(stored) != description_of(settings.model):
            raise InputError(f"{name} trained a {stored.backbone}. Set model.backbone to that.")
        if not stored.freeze_backbone and stored.lora_rank != settings.model.lora_rank:
            raise InputError(f"{name} has model.lora_rank={stored.lora_rank}. Set it to that.")
    return earlier
