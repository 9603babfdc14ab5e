"""Our most accurate recipe, on your own images.

uda-jax --config=custom --config.data.source=photos/studio --config.data.target=photos/field
"""

from ml_collections import ConfigDict
from uda_jax.configs import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.method = "consensus"

    config.data.dataset = "custom"
    config.data.source = ""  # A folder of class folders, a list, a CSV file or tfds:NAME. Commas part several.
    config.data.target = ""  # Any of those, or a flat folder. Labels are optional, and only score.

    config.model.backbone = "dinov2_small"
    config.model.freeze_backbone = None  # Frozen if it is pretrained, unless another setting needs it to train.

    config.train.steps = 3000
    return config
