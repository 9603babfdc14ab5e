"""Compares Consensus with `source_only`, with the settings of the `custom` config, on the six Office-31 tasks."""

from ml_collections import ConfigDict
from uda_jax.configs import custom
from uda_jax.configs.sweeps import scda_table3


def get_config() -> ConfigDict:
    config = custom.get_config()
    config.data.dataset = "office31"
    return config


def get_sweep() -> dict[str, object]:
    return {"tasks": scda_table3.get_sweep()["tasks"], "methods": ["consensus", "source_only"]}
