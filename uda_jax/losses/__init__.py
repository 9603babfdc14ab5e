"""Domain adaptation losses as pure functions of arrays. Importing them loads nothing heavier than JAX.

Every loss works under `jit`, `grad`, `vmap` and sharding, and computes in at least float32. Row masks make a padded
batch give the unpadded result, whatever the padding holds. With `axis_name`, under `shard_map` or `pmap`, a loss is
that of the global batch, and every device gets the same value.
"""

from uda_jax.losses._alignment import prototype_alignment
from uda_jax.losses._divergence import js_divergence, prediction_distribution_discrepancy
from uda_jax.losses._information import mutual_information

__all__ = ["js_divergence", "mutual_information", "prediction_distribution_discrepancy", "prototype_alignment"]
