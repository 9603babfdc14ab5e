"""The stored results of a finished run, which the report, the model card and sweeps read."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable
from typing import Any, cast

from flax import traverse_util

from uda_jax import migrations
from uda_jax.errors import InputError
from uda_jax.evaluation.analysis import Analysis
from uda_jax.evaluation.result_types import Result
from uda_jax.methods.registry import BASELINE
from uda_jax.storage.files import Location, located
from uda_jax.storage.versions import checked_version, reading


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    folder: Location
    result: Result
    config: dict[str, Any]  # With dotted keys, such as "train.steps".
    fingerprints: dict[str, str]
    baseline: "FinishedRun | None"

    @property
    def has_source(self) -> bool:
        """Whether the run trained on source data. Some methods adapt an earlier model on the target alone."""
        return bool(self.result["source"])

    @property
    def per_class(self) -> dict[str, dict[str, float | None]]:
        """Each class's scores. There are none if the target has no labels."""
        return self.result["scores"]["per_class"] if self.result["scores"] else {}

    @functools.cached_property
    def analysis(self) -> Analysis:
        return Analysis.read(self.folder)

    @functools.cached_property
    def records(self) -> list[dict[str, float]]:
        """The records of `metrics.jsonl` up to the result's last step.

        The file may hold later records, if the run is being extended.
        """
        path = self.folder / "metrics.jsonl"
        with reading(path):
            return [record for record in read_log(path) if record["step"] <= self.result["steps"]]

    def series(self, name: str) -> tuple[list[float], list[float]]:
        """Returns the steps at which the metric `name` was logged, and its values at those steps."""
        records = [record for record in self.records if name in record]
        return [record["step"] for record in records], [record[name] for record in records]

    def at_selection(self, name: str) -> float | None:
        """Returns the metric `name` at the selected checkpoint, or None if it was not logged there."""
        return dict(zip(*self.series(name), strict=True)).get(self.result["selection"]["step"])

    def scores_the_images_of(self, other: "FinishedRun") -> bool:
        """Returns whether both runs were scored on the same images, with the same labels and classes."""
        names = ("target_images", "target_classes", "test_images", "test_classes")
        same_images = all(self.fingerprints[name] == other.fingerprints[name] for name in names)
        return same_images and self.result["classes"] == other.result["classes"]


def read_log(path: Location) -> list[dict[str, float]]:
    # Any text after the last newline is a line that a kill cut short.
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def read_records(folder: Location) -> tuple[dict[str, Any] | None, Result | None]:
    """Reads a workdir's `config.json`, with dotted keys, and its `result.json`. Either may be absent."""

    def read(name: str, convert: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any] | None:
        if not (path := folder / name).exists():
            return None
        with reading(path, "Restore it from a copy, or choose a new --workdir."):
            content = json.loads(path.read_bytes())
            checked_version(content["format_version"], "workdir", path)
            return convert(content)

    def with_dotted_keys(record: dict[str, Any]) -> dict[str, Any]:
        config = traverse_util.flatten_dict(record["config"], sep=".")
        return record | {"config": config, "fingerprints": migrations.fingerprints(record["fingerprints"])}

    return read("config.json", with_dotted_keys), cast(Result | None, read("result.json", migrations.result))


def open_finished(workdir: str | os.PathLike[str]) -> FinishedRun:
    record, result = read_records(folder := located("The workdir", workdir))
    if not (record and result):
        raise InputError(
            f"{folder} holds no finished run. Give the workdir of one, or finish the run with the command that "
            "began it."
        )
    compared = "gain" in result and (folder / BASELINE).exists()  # A copy of the workdir may lack it.
    baseline = open_finished(folder / BASELINE) if compared else None
    return FinishedRun(folder, result, record["config"], record["fingerprints"], baseline)
