"""tfds builders for the domain adaptation benchmarks. Importing this package registers them with tfds.

    import tensorflow_datasets as tfds
    import uda_jax.datasets

    usps = tfds.data_source("digits/usps", split="train")
    usps[0]["image"], usps[0]["label"]

Each builder has one config for each domain. TensorFlow is not needed.
"""

from uda_jax.datasets.digits import Digits
from uda_jax.datasets.domainnet import DomainNet
from uda_jax.datasets.photos import ImageClef, Office31, OfficeHome

__all__ = ["Digits", "DomainNet", "ImageClef", "Office31", "OfficeHome"]
