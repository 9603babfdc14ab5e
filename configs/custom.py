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
    # None crops the images, unless the backbone is frozen and was pretrained on whole images.
    config.data.crop = None

    config.model.backbone = "dinov2_small"
    # None freezes a pretrained backbone, unless another setting needs the backbone to be trained.
    config.model.freeze_backbone = None

    config.train.steps = 3000
    return config
