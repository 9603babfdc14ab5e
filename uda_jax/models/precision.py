"""Chooses the type that a backbone computes in, if the config leaves `train.precision` open."""

import functools
from pathlib import Path

_BFLOAT16_FLAGS = {"amx_bf16", "avx512_bf16"}


def default_precision(*, on_cpu: bool, frozen_transformer: bool) -> str:
    """On a CPU, only a transformer's forward pass is faster in bfloat16, and only with instructions for that type."""
    return "bfloat16" if not on_cpu or (frozen_transformer and cpu_has_bfloat16()) else "float32"


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Only Linux is asked."""
    description = Path("/proc/cpuinfo")
    return description.exists() and not _BFLOAT16_FLAGS.isdisjoint(description.read_text().split())
