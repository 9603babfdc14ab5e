"""PFAN on Office-31, with AlexNet as in the paper.

AlexNet has no default weights. Set model.weights to a file of its weights, or set model.backbone to a ResNet.
"""

from ml_collections import ConfigDict
from uda_jax.configs import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.method = "pfan"

    config.data.dataset = "office31"
    config.data.source = "amazon"
    config.data.target = "webcam"

    config.model.backbone = "alexnet"
    config.dann.dropout = True  # With method=dann, this gives DANN the same discriminator as PFAN.

    # These are set here so that every method gets the same values. The learning rates still come from the method.
    config.train.steps = 3000
    config.train.batch_size = 128
    config.train.rate_decay = 10.0
    config.train.nesterov = False
    config.train.weight_decay = 5e-4
    return config
