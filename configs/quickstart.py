"""SCDA from plain digits to tinted ones, compared with `source_only`.

It downloads nothing, and takes about a minute on a laptop.
"""

from ml_collections import ConfigDict
from uda_jax.configs import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.method = "scda"

    config.data.dataset = "tinted_digits"
    config.data.source = "plain"
    config.data.target = "tinted"
    config.data.image_size = 16
    config.data.crop = "none"
    config.data.flip = False

    config.model.backbone = "small_cnn"

    config.train.steps = 1500
    config.train.backbone_rate = 1.0  # The backbone is trained from scratch, like the layers above it.
    config.train.baseline = True
    return config
