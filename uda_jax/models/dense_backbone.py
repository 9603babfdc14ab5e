"""What the vision transformer and ConvNeXt have in common. Most of the work of both is in dense layers."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from uda_jax.imagenet import IMAGENET_MEAN, IMAGENET_STD, renormalised
from uda_jax.models.layers import Backbone
from uda_jax.models.transformer import BlockForm, product_on_cpu


class DenseBackbone(Backbone):
    form: BlockForm = BlockForm()
    # The statistics that it was pretrained with. Like every backbone, it is given images with ImageNet's.
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    lora_rank: int = 0

    @nn.nowrap
    def as_pretrained(self, images: jax.Array) -> jax.Array:
        return renormalised(images, self.mean, self.std)

    @nn.nowrap
    def layer_options(self) -> dict[str, Any]:
        return {"form": self.form, "dtype": self.dtype, "on_one_cpu": self.on_one_cpu, "lora_rank": self.lora_rank}

    def embed_patches(self, name: str, maps: jax.Array, width: int, patch: int) -> jax.Array:
        """A convolution whose stride is its kernel's size. Its result is float32."""
        options: dict[str, Any] = {"use_bias": name not in self.form.unbiased, "dtype": self.dtype, "name": name}
        options["conv_general_dilated"] = _patch_product if self.on_one_cpu else None
        return nn.Conv(width, (patch, patch), patch, "VALID", **options)(maps).astype(jnp.float32)


def _patch_product(maps: jax.Array, kernel: jax.Array, *unused: object, **also_unused: object) -> jax.Array:
    """That convolution as a matrix product, which is faster on a CPU."""
    patch, grid = len(kernel), maps.shape[1] // len(kernel)
    rows = maps[:, : grid * patch, : grid * patch].reshape(len(maps), grid, patch, grid, -1).swapaxes(2, 3)
    return product_on_cpu(jax.lax.collapse(rows, 3), jax.lax.collapse(kernel, 0, 3), (((3,), (0,)), ((), ())))
