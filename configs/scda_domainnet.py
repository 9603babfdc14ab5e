"""SCDA on DomainNet, with the recipe of the authors' code. It downloads the two domains that it needs."""

from ml_collections import ConfigDict
from uda_jax.configs import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.method = "scda"

    config.data.dataset = "domainnet"
    config.data.source = "clipart"  # Any two of clipart, infograph, painting, quickdraw, real and sketch.
    config.data.target = "sketch"
    config.data.crop = "center"

    config.model.backbone = "resnet101"
    config.model.weights = "paper"  # For ResNet-101, this means timm/resnet101.tv_in1k.

    config.train.steps = 30_000
    config.train.rate_decay = 30.0  # At 30,000 steps, this equals the authors' decay of 0.001 per step.
    config.scda.reversal_ramp = 15.0  # At 30,000 steps, this equals the authors' tanh(step / 2000).
    config.train.eval_every = 3000  # Evaluation is slow, because a test split has up to 52,000 images.
    return config
