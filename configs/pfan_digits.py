"""PFAN between MNIST, USPS and SVHN, scored on the target's test split. It takes a few minutes on a laptop."""

from ml_collections import ConfigDict
from uda_jax.configs import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.method = "pfan"

    config.data.dataset = "digits"
    config.data.source = "mnist"
    config.data.target = "usps"
    config.data.image_size = 28
    config.data.crop = "none"
    config.data.flip = False
    config.data.shift = 2

    config.model.backbone = "lenet_digits"
    config.model.bottleneck = 0
    config.model.discriminator = 256

    # As in MSTN's code, the domains are compared at the ten logits, and the domain term has a small weight.
    config.pfan.layer = config.dann.layer = config.mstn.layer = "logits"
    config.pfan.domain_weight = config.dann.domain_weight = 0.3
    config.pfan.alignment_weight = 0.02
    config.pfan.pretraining = 0.1
    config.pfan.rounds = 5
    config.dann.dropout = True  # With method=dann, this gives DANN the same discriminator as PFAN.

    # The whole recipe is set here, so that every method gets the same one.
    config.train.steps = 3000
    config.train.batch_size = 32
    config.train.learning_rate = 0.03
    config.train.backbone_rate = 1.0  # The backbone is trained from scratch, like the layers above it.
    config.train.rate_decay = 10.0
    config.train.nesterov = False
    config.train.weight_decay = 0.001
    return config
