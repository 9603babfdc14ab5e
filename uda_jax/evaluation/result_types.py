"""The content of `result.json`. docs/formats.md says what each entry means."""

from typing import NotRequired, TypedDict

from uda_jax.feature_space.estimate import Estimate


class Gain(TypedDict):
    accuracy: float
    interval: list[float]
    mended: int
    broken: int


class Scores(TypedDict):
    images: int
    accuracy: float
    interval: list[float]
    balanced_accuracy: float
    per_class: dict[str, dict[str, float | None]]
    h_score: NotRequired[float | None]
    known_accuracy: NotRequired[float | None]
    unknown_recall: NotRequired[float | None]
    gain: NotRequired[Gain | None]  # Only in the file of `predict --scores`.


class TargetFigures(TypedDict):
    images: int
    estimated_accuracy: Estimate | None
    scores: Scores | None


class BeforeAdaptation(TypedDict):
    model: str
    estimated_accuracy: Estimate
    changed_share: float


class Selection(TypedDict):
    validator: str
    step: int
    score: float | None


class Result(TypedDict):
    format_version: int
    method: str
    source: str
    target: str
    seed: int
    steps: int
    images: dict[str, int] | None
    accuracy: dict[str, float] | None
    estimated_accuracy: Estimate | None
    before_adaptation: BeforeAdaptation | None
    estimated_shares: dict[str, float] | None
    estimated_per_class: dict[str, dict[str, float | None]] | None
    selection: Selection
    chosen: dict[str, object] | None
    zero_shot_accuracy: float | None
    warnings: list[dict[str, str]]
    classes: list[str]
    scores: Scores | None
    targets: NotRequired[dict[str, TargetFigures]]
    baseline_accuracy: NotRequired[dict[str, float] | None]
    gain: NotRequired[Gain | None]
