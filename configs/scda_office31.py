"""SCDA on Office-31, with the recipe of the authors' code, which is the default one."""

from ml_collections import ConfigDict
from uda_jax.configs import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.method = "scda"

    config.data.dataset = "office31"
    config.data.source = "amazon"
    config.data.target = "webcam"

    config.model.backbone = "resnet50"
    config.model.weights = "paper"  # For ResNet-50, this means timm/resnet50.tv_in1k.
    return config
