"""SCDA on Office-Home, with the recipe of the authors' code, which is the default one."""

from ml_collections import ConfigDict
from uda_jax.configs import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.method = "scda"

    config.data.dataset = "officehome"
    config.data.source = "art"  # Any two of art, clipart, product and real_world.
    config.data.target = "clipart"

    config.model.backbone = "resnet50"
    config.model.weights = "paper"  # For ResNet-50, this means timm/resnet50.tv_in1k.
    return config
