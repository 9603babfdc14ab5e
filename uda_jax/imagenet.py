"""The statistics by which every backbone's input is normalised, for pixels from 0 to 1."""

import jax
import numpy as np

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def renormalised(images: jax.Array, mean: tuple[float, ...], std: tuple[float, ...]) -> jax.Array:
    """Replaces ImageNet's normalisation of a batch by another one."""
    if (mean, std) == (IMAGENET_MEAN, IMAGENET_STD):
        return images
    factor, shift = (
        np.array(np.divide(each, std), np.float32, ndmin=4) for each in (IMAGENET_STD, np.subtract(IMAGENET_MEAN, mean))
    )
    return images * factor + shift
