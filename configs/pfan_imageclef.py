"""PFAN on ImageCLEF-DA, with the paper's AlexNet. Set model.weights to its weights, or model.backbone to a ResNet."""

from ml_collections import ConfigDict
from uda_jax.configs import pfan_office31


def get_config() -> ConfigDict:
    config = pfan_office31.get_config()  # The paper has one network and one recipe for both.
    config.data.dataset = "imageclef"
    config.data.source = "i"  # Any two of c (Caltech-256), i (ImageNet) and p (Pascal VOC).
    config.data.target = "p"
    return config
