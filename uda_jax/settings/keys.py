"""The config's dotted keys: checking their values, and converting those to `Settings` and back."""

import dataclasses
import functools
import numbers
import os
import typing
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import optax
from flax import traverse_util
from ml_collections import ConfigDict

from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError, unknown
from uda_jax.fields import check
from uda_jax.methods.recipe import CUSTOM, Recipe
from uda_jax.methods.registry import METHODS, compose, section_of
from uda_jax.models.backbones import AUTO_BACKBONE, ModelSettings, parts_of
from uda_jax.settings.sections import RunSettings, Settings, TrainSettings

Values = dict[str, Any]
_SECTIONS = {RunSettings: "", DataSettings: "data.", ModelSettings: "model.", Recipe: "train.", TrainSettings: "train."}
PATHS = frozenset(
    {"data.root", "data.source", "data.target", "data.target_test", "data.target_labelled", "data.source_root"}
    | {"data.target_root", "data.class_descriptions", "model.weights", "train.start_from"}
)
Config: TypeAlias = ConfigDict | Mapping[str, object]
OwnOptimiser: TypeAlias = optax.GradientTransformation | None  # The config's own, if it has one.


class _Key(typing.NamedTuple):
    field: dataclasses.Field
    kind: type


def kind_of(name: str) -> type:
    """The type of a config key's value."""
    keys = _keys(METHODS)
    if name not in keys:
        raise unknown("config key", name, [key for key in keys if key.endswith(f".{name}")] or keys)
    return keys[name].kind


def flatten(config: Config) -> Values:
    """Returns the values that `config` sets, after checking the type and the range of each."""
    keys, values = _keys(METHODS), {}
    for name, value in by_dotted_key(config).items():
        kind = kind_of(name)
        if name == "train.optimiser" and isinstance(value, optax.GradientTransformation):
            value = CUSTOM
        if value is not None:
            values[name] = _converted(name, value, kind)
            check(name, values[name], keys[name].field)
    if values.get("model.backbone", AUTO_BACKBONE) != AUTO_BACKBONE:
        values["model.backbone"] = "+".join(parts_of(str(values["model.backbone"])))
    return values


def custom_optimiser(config: Config) -> OwnOptimiser:
    """The optax transformation in `train.optimiser`, if there is one. `flatten` cannot hold it, as JSON could not."""
    optimiser = by_dotted_key(config).get("train.optimiser")
    return optimiser if isinstance(optimiser, optax.GradientTransformation) else None


def to_settings(values: Values, optimiser: OwnOptimiser = None) -> Settings:
    """`optimiser` is the config's `custom_optimiser`."""
    if values["train.optimiser"] == CUSTOM:
        if optimiser is None:
            raise InputError(
                "train.optimiser is custom, which stands for an optax transformation. Set train.optimiser to that "
                "transformation in a config file, or start a new run with sgd or adamw."
            )
        values = values | {"train.optimiser": optimiser}

    def build(section: type, prefix: str) -> Any:
        return section(**{field.name: values[prefix + field.name] for field in dataclasses.fields(section)})

    run, data, model, recipe, train = (build(section, prefix) for section, prefix in _SECTIONS.items())
    parts = compose(run.method, frozen_backbone=model.freeze_backbone)
    methods = tuple((name, build(METHODS[name].Settings, f"{section_of(name)}.")) for name in parts)
    return Settings(run=run, data=data, model=model, train=train, recipe=recipe, methods=methods)


def values_of(settings: Settings) -> Values:
    """The inverse of `to_settings`. JSON can hold the result."""
    own = settings.run, settings.data, settings.model, settings.recipe, settings.train
    methods = [(f"{section_of(name)}.", section) for name, section in settings.methods]
    sections = [*zip(_SECTIONS.values(), own, strict=True), *methods]
    values = {prefix + key: value for prefix, section in sections for key, value in vars(section).items()}
    return values if isinstance(settings.recipe.optimiser, str) else values | {"train.optimiser": CUSTOM}


def default_values(methods: Iterable[str] = METHODS) -> Values:
    """Each key of a run of `methods`, with the default of its field."""
    return {name: key.field.default for name, key in _keys(methods).items()}


def by_dotted_key(config: Config) -> Values:
    return traverse_util.flatten_dict(config.to_dict() if isinstance(config, ConfigDict) else dict(config), sep=".")


def _keys(methods: Iterable[str]) -> dict[str, _Key]:
    sections = [*_SECTIONS.items(), *((METHODS[name].Settings, f"{section_of(name)}.") for name in methods)]
    return {prefix + key.field.name: key for section, prefix in sections for key in _keys_of(section)}


@functools.cache
def _keys_of(section: type) -> list[_Key]:
    # Of a union of types, the first is the one that a flag gives.
    kinds = {name: (*typing.get_args(hint), hint)[0] for name, hint in typing.get_type_hints(section).items()}
    return [_Key(field, kinds[field.name]) for field in dataclasses.fields(section)]


def _converted(name: str, value: object, kind: type) -> object:
    accepted: dict[type, type | tuple[type, ...]] = {
        bool: bool,
        int: numbers.Integral,
        float: numbers.Real,
        str: (str, os.PathLike),
    }
    if not isinstance(value, accepted[kind]) or isinstance(value, bool) != (kind is bool):
        raise InputError(f"{name} is {value!r}. Set it to a value of type {kind.__name__}.")
    return kind(value)
