"""Setting JAX up for this machine, and telling the user when the hardware is not what the run needs."""

import contextlib
import glob
import logging
import os
import subprocess

import jax

from uda_jax.data.cache import cache_folder, shared_folder
from uda_jax.errors import InputError
from uda_jax.storage.buckets import bucket_path, failures_as_os_errors, is_in_bucket

_log = logging.getLogger(__name__)


def check_backend() -> None:
    """Starts JAX's backend, and warns if that is the CPU on a machine with a GPU."""
    if _backend() == "cpu" and _has_nvidia_gpu():
        remedy = (
            "Unset JAX_PLATFORMS to use it."
            if os.environ.get("JAX_PLATFORMS") == "cpu"
            else "Install the cuda extra (pip install '.[cuda]'), and check the driver and CUDA_VISIBLE_DEVICES."
        )
        _log.warning("This machine has a GPU that JAX is not using, so the run will be slow, on the CPU. %s", remedy)


def keep_compiled_programs() -> None:
    """Gives JAX's compilation cache a folder, unless it has one, so that later runs need not compile again."""
    on_cpu = _backend() == "cpu"
    if (folder := jax.config.values["jax_compilation_cache_dir"]) is None:
        # Code for a CPU may use instructions that another machine's lacks.
        folder = str((cache_folder() if on_cpu else shared_folder()) / "compiled")
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if is_in_bucket(folder):
        # JAX would give the same folder to XLA's own caches for a GPU, which can only use a disk.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        # If JAX finds the bucket empty, it tries to create it, which the objectAdmin role does not allow.
        with contextlib.suppress(OSError), failures_as_os_errors():
            if not (marker := bucket_path("The compilation cache", folder) / ".keep").exists():
                marker.write_bytes(b"")


def _backend() -> str:
    try:
        return jax.default_backend()
    except (RuntimeError, AssertionError) as error:  # JAX asserts if it has no plug-in for the platform that is named.
        cause = str(error).partition("\n")[0] or f"it has no backend for {os.environ.get('JAX_PLATFORMS')}"
        raise InputError(
            f"JAX cannot start: {cause}. Install the cuda or tpu extra for this machine, or set JAX_PLATFORMS=cpu."
        ) from error


def _has_nvidia_gpu() -> bool:
    if glob.glob("/dev/nvidia[0-9]*"):
        return True
    try:  # Under WSL a GPU has no such file.
        return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
