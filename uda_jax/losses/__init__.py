"""Domain adaptation losses as pure functions of arrays. Importing them needs only JAX.

Every loss works under `jit`, `grad`, `vmap` and sharding, and computes in at least float32. A row is one vector along
the last axis: an example, a pixel or a token. Arrays may have any leading dimensions, written `...`, and the two
domains' may differ. Labels and masks have the leading shape of their array.

If a batch is padded, pass a mask that is true for the real rows: the result is then that of the unpadded batch,
whatever values the padding holds. Under `shard_map` or `pmap`, pass `axis_name`: the loss is then computed over the
global batch, and every device gets the same value. A row whose label is no class, such as -1 or 255, counts as padding.
"""

from uda_jax.losses.adversarial import domain_cross_entropy, multilinear_map
from uda_jax.losses.alignment import prototype_alignment
from uda_jax.losses.clustering import discriminative_clustering
from uda_jax.losses.confusion import minimum_class_confusion
from uda_jax.losses.correction import correction_discrepancy
from uda_jax.losses.disparity import classifier_discrepancy, margin_disparity_discrepancy, weight_overlap
from uda_jax.losses.divergence import js_divergence, prediction_distribution_discrepancy
from uda_jax.losses.entropies import certainty, class_imbalance, entropy
from uda_jax.losses.information import mutual_information
from uda_jax.losses.mmd import joint_maximum_mean_discrepancy, maximum_mean_discrepancy
from uda_jax.losses.moments import correlation_alignment, mean_discrepancy
from uda_jax.losses.pfan import PfanState, pfan_loss, pfan_round, pfan_state
from uda_jax.losses.scda import scda_loss
from uda_jax.losses.spectral import batch_nuclear_norm, batch_spectral_penalty
from uda_jax.losses.symmetric import symmetric_classification, symmetric_confusion

__all__ = [
    "PfanState",
    "batch_nuclear_norm",
    "batch_spectral_penalty",
    "certainty",
    "class_imbalance",
    "classifier_discrepancy",
    "correction_discrepancy",
    "correlation_alignment",
    "discriminative_clustering",
    "domain_cross_entropy",
    "entropy",
    "joint_maximum_mean_discrepancy",
    "js_divergence",
    "margin_disparity_discrepancy",
    "maximum_mean_discrepancy",
    "mean_discrepancy",
    "minimum_class_confusion",
    "multilinear_map",
    "mutual_information",
    "pfan_loss",
    "pfan_round",
    "pfan_state",
    "prediction_distribution_discrepancy",
    "prototype_alignment",
    "scda_loss",
    "symmetric_classification",
    "symmetric_confusion",
    "weight_overlap",
]
