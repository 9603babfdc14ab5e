"""The stored results of a finished run, which the report, the model card and sweeps read."""

import dataclasses
import functools
import json
from typing import Any

from uda_jax.errors import InputError
from uda_jax.evaluation.analysis import Analysis
from uda_jax.files import Location


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    folder: Location
    result: dict[str, Any]
    config: dict[str, Any]  # A flat dictionary, with keys such as "train.steps".
    fingerprints: dict[str, str]
    baseline: "FinishedRun | None"

    @property
    def has_source(self) -> bool:
        """Whether the run trained on source data. Some methods adapt an earlier model on the target alone."""
        return bool(self.result["source"])

    @functools.cached_property
    def analysis(self) -> Analysis:
        return Analysis.read(self.folder)

    @functools.cached_property
    def records(self) -> list[dict[str, float]]:
        """The records of `metrics.jsonl` up to the result's last step.

        The file may hold later records, if the run is being extended.
        """
        path = self.folder / "metrics.jsonl"
        try:
            records = map(json.loads, path.read_text().split("\n")[:-1])
            return [record for record in records if record["step"] <= self.result["steps"]]
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is missing or damaged. Restore it from a copy.") from error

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
