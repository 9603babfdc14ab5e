"""Prints the process's peak memory after PDD's forward and backward pass at batch 1024 per domain with 345 classes.

JAX_PLATFORMS=cpu python benchmarks/pdd_memory.py
"""

import resource
import sys

import jax

from uda_jax import losses


def total(source_logits: jax.Array, source_labels: jax.Array, target_logits: jax.Array) -> jax.Array:
    intra, inter = losses.prediction_distribution_discrepancy(source_logits, source_labels, target_logits)
    return intra + inter


def main() -> None:
    source, target = 10 * jax.random.normal(jax.random.key(0), (2, 1024, 345))
    labels = jax.random.randint(jax.random.key(1), (1024,), 0, 345)
    jax.block_until_ready(jax.jit(jax.value_and_grad(total, (0, 2)))(source, labels, target))
    unit = 1 if sys.platform == "darwin" else 1024
    print(f"Peak memory, JAX included: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
