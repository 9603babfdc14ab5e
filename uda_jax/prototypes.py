"""PFAN's prototypes and selection, as pure functions of arrays. Importing them needs only JAX.

A prototype is the mean feature of one class. A local prototype is that mean within one batch. Features may have
any leading dimensions, such as `[images, height, width, channels]`, with labels and masks of that leading shape.

Like the losses, these functions work under `jit`, `grad`, `vmap` and sharding, and compute in at least float32. With a
row mask, a padded batch gives the same result as the unpadded one, whatever values the padding holds. With `axis_name`,
under `shard_map` or `pmap`, they use the global batch, and every device gets the same prototypes. Absent classes and
empty selections give no NaN.

Equation numbers refer to Chen et al., "Progressive Feature Alignment for Unsupervised Domain Adaptation", CVPR 2019.
"""

from uda_jax.losses.prototypes import Prototypes, Selection, easy_to_hard, initialise, select, threshold, update

__all__ = ["Prototypes", "Selection", "easy_to_hard", "initialise", "select", "threshold", "update"]
