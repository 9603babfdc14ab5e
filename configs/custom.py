"""Our recommended recipe, on your own images.

uda-jax --config=custom --config.data.source=photos/studio --config.data.target=photos/field
"""

from ml_collections import ConfigDict
from uda_jax.configs import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.method = "auto"

    config.data.dataset = "custom"
    # The source is a folder of class folders, a list, a CSV file or tfds:NAME. To give several sources, separate them
    # with commas.
    config.data.source = ""
    # The target is any of those, or a flat folder of images. Its labels are optional, and are used only for scoring.
    config.data.target = ""
    # None is the usual random crop, but a run that has begun keeps its own.
    config.data.crop = None

    # This is the backbone that has measured best, or dinov2_small if it is to train. That one is also the fast choice.
    config.model.backbone = "auto"
    # None freezes a pretrained backbone, unless another setting needs the backbone to be trained.
    config.model.freeze_backbone = None

    config.train.steps = 3000
    return config
