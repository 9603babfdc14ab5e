"""Reads and writes `model.safetensors`.

The file holds everything that prediction needs, so it still works after the data, the cache and the checkpoints have
been deleted.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util
from flax.typing import VariableDict

from uda_jax import migrations
from uda_jax.data.domain import UNKNOWN
from uda_jax.errors import InputError, unknown
from uda_jax.feature_space.class_statistics import ClassStatistics
from uda_jax.feature_space.random_labels import TargetScores
from uda_jax.models.layers import Variables
from uda_jax.settings.keys import Values
from uda_jax.storage.files import Location, on_disk
from uda_jax.storage.versions import VERSIONS, checked_version, reading

FILE = "model.safetensors"
CHECKPOINTS = ("selected", "last")
HEAD, MEMORY, SCORES = "head", "memory", "scores"  # These are stored like three more Flax collections.
_Section = TypeVar("_Section")
_DESCRIBED = ("config", "classes", "num_targets", "columns")


@dataclasses.dataclass(frozen=True)
class StoredModel:
    config: Values
    classifier: str  # The method that owns the layers above the backbone. In the file, its key is "host".
    classes: Sequence[str]
    num_targets: int
    step: int
    variables: Variables
    frozen_backbone: Variables  # Empty if the backbone was trained, because it is then part of `variables`.
    head: migrations.AnyHead | None = None  # Without it, the probabilities are the plain softmax.
    # Only adapting the model again needs these two. A model whose backbone trained has neither.
    statistics: ClassStatistics | None = None
    class_texts: np.ndarray | None = None
    columns: Sequence[str] = ()  # The names of the features, if the model was trained on a table that names them.
    scores: TargetScores | None = None  # `--recall` needs them.
    thresholds: Mapping[str, float] = dataclasses.field(default_factory=dict)  # An export may have one, by class.

    @property
    def is_closed_form(self) -> bool:
        """Whether the head is the classifier, with no layers below it."""
        return not any(self.variables.values())

    @property
    def memory(self) -> Variables:
        """What the model keeps of its data, beside its weights and its head."""
        memory = self.statistics._asdict() if self.statistics else {}
        memory |= {} if self.class_texts is None else {"class_texts": self.class_texts}
        return {MEMORY: memory, SCORES: self.scores._asdict() if self.scores else {}}

    @property
    def predicted_classes(self) -> list[str]:
        """The names of the probabilities' columns."""
        return [*self.classes, UNKNOWN] if self.head and self.head.rejector else list(self.classes)

    def section(self, kind: type[_Section], name: str) -> _Section:
        """Returns the config's section `name` as the dataclass `kind`.

        A setting that did not exist when the run was trained gets its default value.
        """
        keys = {field.name: f"{name}.{field.name}" for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
        return kind(**{field: self.config[key] for field, key in keys.items() if key in self.config})


def flattened(tree: VariableDict) -> dict[str, np.ndarray]:
    return {path: np.asarray(array, order="C") for path, array in traverse_util.flatten_dict(tree, sep="/").items()}


def with_parts(model: StoredModel) -> StoredModel:
    """Moves the head and the memory out of the variables, among which a file has them."""
    variables = dict(model.variables)
    head, memory = migrations.head(variables.pop(HEAD)) if HEAD in variables else None, variables.pop(MEMORY, {})
    texts = memory.pop("class_texts", None)
    statistics = ClassStatistics(**memory) if memory else None
    scores = TargetScores(**variables.pop(SCORES)) if SCORES in variables else None
    return dataclasses.replace(
        model, variables=variables, head=head, statistics=statistics, class_texts=texts, scores=scores
    )


def model_bytes(selected: StoredModel, last: StoredModel) -> bytes:
    description = {name: getattr(selected, name) for name in _DESCRIBED} | {"host": selected.classifier}
    description |= {"format_version": VERSIONS["model"], "steps": {"selected": selected.step, "last": last.step}}
    arrays = {"frozen": selected.frozen_backbone}
    for model in (selected, last):
        arrays[str(model.step)] = model.variables | model.memory | {HEAD: model.head.as_arrays() if model.head else {}}
    return safetensors.numpy.save(flattened(arrays), {"uda_jax": json.dumps(description)})


def read_model(folder: Location, checkpoint: str = "selected") -> StoredModel:
    if checkpoint not in CHECKPOINTS:
        raise unknown("checkpoint", checkpoint, CHECKPOINTS)
    path = folder / FILE
    if not path.is_file():
        raise InputError(
            f"{folder} holds no finished run: it has no {FILE}. Give the workdir of a finished run, or finish this "
            "run by repeating the command that started it."
        )
    with reading(path), on_disk(path) as local, safetensors.safe_open(local, "numpy") as file:
        description = migrations.model_description(json.loads(file.metadata()["uda_jax"]))
        checked_version(description["format_version"], "model", path)
        step, names = description["steps"][checkpoint], file.keys()
        flat = {name: file.get_tensor(name) for name in names if name.startswith((f"{step}/", "frozen/"))}
        arrays = traverse_util.unflatten_dict(flat, sep="/")
        fields = {name: description[name] for name in _DESCRIBED} | {"classifier": description["host"], "step": step}
        return with_parts(StoredModel(**fields, variables=arrays[str(step)], frozen_backbone=arrays.get("frozen", {})))
