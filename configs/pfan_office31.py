"""PFAN on Office-31, with the paper's AlexNet. Set model.weights to its weights, or model.backbone to a ResNet."""

from ml_collections import ConfigDict
from uda_jax.configs import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.method = "pfan"

    config.data.dataset = "office31"
    config.data.source = "amazon"
    config.data.target = "webcam"

    config.model.backbone = "alexnet"
    config.dann.dropout = True  # The same discriminator as PFAN's.

    # The whole recipe is set here, so that every method gets the same one.
    config.train.steps = 3000
    config.train.batch_size = 128
    config.train.rate_decay = 10.0
    config.train.nesterov = False
    config.train.weight_decay = 5e-4
    return config
