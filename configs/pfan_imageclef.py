"""PFAN on ImageCLEF-DA, with AlexNet as in the paper.

AlexNet has no default weights. Set model.weights to a file of its weights, or set model.backbone to a ResNet.
"""

from ml_collections import ConfigDict
from uda_jax.configs import pfan_office31


def get_config() -> ConfigDict:
    config = pfan_office31.get_config()  # The paper uses the same network and recipe for both datasets.
    config.data.dataset = "imageclef"
    config.data.source = "i"  # Any two of c (Caltech-256), i (ImageNet) and p (Pascal VOC).
    config.data.target = "p"
    return config
