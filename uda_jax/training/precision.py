"""The precision of a run's matrix products, and the advice if its memory runs out."""

import contextlib
from collections.abc import Iterator

import jax

from uda_jax.errors import TrainingError
from uda_jax.models.backbones import build_backbone
from uda_jax.models.precision import accelerator_has_bfloat16
from uda_jax.settings.sections import Settings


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
            if build_backbone(settings.model).blocks() and not settings.model.gradient_checkpointing:
                remedies.append("set model.gradient_checkpointing=True")
            remedies.append("set model.freeze_backbone=True")
        if settings.train.precision == "float32" and accelerator_has_bfloat16():
            remedies.append("set train.precision=bfloat16")
        raise TrainingError(f"The device ran out of memory. To use less: {'; '.join(remedies)}.") from error
