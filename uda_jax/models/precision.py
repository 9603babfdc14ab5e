"""Chooses the type that a backbone computes in, if the config leaves `train.precision` open."""

import functools
from pathlib import Path

import jax

_BFLOAT16_FLAGS = {"amx_bf16", "avx512_bf16"}
_BEFORE_AMPERE = ("5.", "6.", "7.")  # The compute capabilities of NVIDIA's GPUs such as the P100, V100 and T4.


def default_precision(*, frozen_and_dense: bool) -> str:
    """On a CPU, bfloat16 speeds up only the forward pass of dense layers, and only with instructions for it."""
    on_cpu = jax.default_backend() == "cpu"
    is_faster = frozen_and_dense and cpu_has_bfloat16() if on_cpu else accelerator_has_bfloat16()
    return "bfloat16" if is_faster else "float32"


def accelerator_has_bfloat16() -> bool:
    """An older GPU can only imitate that type in float32, which loses precision and gains no speed."""
    capabilities = (str(getattr(device, "compute_capability", "")) for device in jax.devices())
    return jax.default_backend() != "cpu" and not any(
        capability.startswith(_BEFORE_AMPERE) for capability in capabilities
    )


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Only Linux is asked."""
    description = Path("/proc/cpuinfo")
    return description.exists() and not _BFLOAT16_FLAGS.isdisjoint(description.read_text().split())
