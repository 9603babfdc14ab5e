"""Setting JAX up, and telling the user when the hardware is not what the run needs."""

import contextlib
import glob
import logging
import os
import subprocess
from collections.abc import Iterator

import jax

from uda_jax.buckets import bucket_path, failures_as_os_errors, is_in_bucket
from uda_jax.data.cache import cache_folder, shared_folder
from uda_jax.errors import InputError, TrainingError
from uda_jax.models.backbones import BACKBONES
from uda_jax.training.settings import Settings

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
    """Gives JAX's compilation cache a place, unless it has one, so that later runs need not compile again."""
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


@contextlib.contextmanager
def computing(settings: Settings) -> Iterator[None]:
    """Sets the precision, and turns an allocation failure into an error that names the settings to change."""
    try:
        # Without "highest", accelerators would round the operands of a float32 run's matrix products.
        with jax.default_matmul_precision("highest" if settings.train.precision == "float32" else "default"):
            yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        text = str(error).lower()
        if not (isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text):
            raise
        remedies = [
            f"lower train.batch_size (now {settings.recipe.batch_size})",
            f"lower data.image_size (now {settings.data.image_size})",
            f"choose a smaller model.backbone (now {settings.model.backbone})",
        ]
        if not settings.data.stream:
            remedies.append("set data.stream=True, which keeps the data off the device")
        if not settings.model.freeze_backbone:
            if BACKBONES[settings.model.backbone].build().blocks() and not settings.model.gradient_checkpointing:
                remedies.append("set model.gradient_checkpointing=True")
            remedies.append("set model.freeze_backbone=True")
        if settings.train.precision == "float32" and jax.default_backend() != "cpu":
            remedies.append("set train.precision=bfloat16")
        raise TrainingError(f"The device ran out of memory. To use less: {'; '.join(remedies)}.") from error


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
