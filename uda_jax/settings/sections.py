"""The frozen dataclasses that hold a run's settings. Their fields are the config's keys."""

import dataclasses
from typing import Any

from uda_jax.data.settings import DataSettings
from uda_jax.evaluation.validation import AUTO, LAST, VALIDATORS
from uda_jax.fields import bounded, one_of
from uda_jax.methods.recipe import Recipe
from uda_jax.methods.registry import BASELINE, has_closed_form
from uda_jax.models.backbones import ModelSettings


@dataclasses.dataclass(frozen=True)
class RunSettings:
    seed: int = bounded(0, at_least=0, below=2**32)
    method: str = "scda"
    parallel: str = one_of("jit", ("jit", "pmap", "fsdp"))


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    """The settings under `train.` that are not part of the method's recipe."""

    precision: str = one_of("float32", ("float32", "bfloat16"))  # By default, it depends on the hardware.
    log_every: int = bounded(100, at_least=0)  # For each of these three, 0 means only at the end.
    eval_every: int = bounded(500, at_least=0)
    checkpoint_every: int = bounded(1000, at_least=0)
    checkpoint_minutes: float = bounded(5.0, at_least=0)  # Also saves if the last save is this old. 0 turns that off.
    validator: str = one_of(AUTO, (AUTO, *VALIDATORS, LAST))
    other_validators: str = ""
    validation_images: int = bounded(3000, at_least=2, at_most=50_000)
    holdout: float = bounded(0.0, at_least=0, at_most=0.5)  # By default, it depends on the validators.
    baseline: bool = False
    report: bool = True
    extra_steps: int = bounded(0, at_least=0, below=2**30)
    start_from: str = ""
    profile: bool = False


@dataclasses.dataclass(frozen=True)
class Settings:
    """All settings of a run, resolved and checked."""

    run: RunSettings
    data: DataSettings
    model: ModelSettings
    train: TrainSettings
    recipe: Recipe
    methods: tuple[tuple[str, Any], ...]  # The name and the settings of each method. The classifier comes first.

    @property
    def total_steps(self) -> int:
        return self.recipe.steps + self.train.extra_steps

    @property
    def adapts(self) -> bool:
        return self.run.method != BASELINE

    @property
    def is_closed_form(self) -> bool:
        return has_closed_form(self.run.method, frozen_backbone=self.model.freeze_backbone)
