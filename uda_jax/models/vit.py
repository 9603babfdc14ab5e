"""ViT (Dosovitskiy et al., ICLR 2021), and DINOv2's form of it (Oquab et al., TMLR 2024)."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.imagenet import IMAGENET_MEAN, IMAGENET_STD
from uda_jax.models.layers import NO_ATTENTION, Attention, Backbone, Encoding, MapsToMaps
from uda_jax.models.transformer import SMALL, Block, product_on_cpu

# These substitutions, applied in order, turn the parameter names in Hugging Face's files into ours.
RENAMES = {
    r"^(vit\.|dinov2\.)?(embeddings\.)?": "",
    r"patch_embeddings\.projection": "patches",
    r"encoder\.layer\.": "block",
    r"attention\.attention\.": "",
    r"attention\.output\.dense": "output",
    r"mlp\.fc1|intermediate\.dense": "expand",
    r"mlp\.fc2|output\.dense": "reduce",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"\.lambda1": "",
}


class PatchTransformer(Backbone):
    """What the transformers for images have in common."""

    width: int = 768
    depth: int = 12
    heads: int = 12
    patch: int = 16
    trained_grid: int = 14  # The number of patches along each side of an image during pretraining.
    lora_rank: int = 0

    @nn.nowrap
    def blocks(self) -> list[tuple[str, ...]]:
        return [("patches", "cls_token", "position_embeddings"), *((f"block{n}",) for n in range(self.depth))]

    def embed_patches(self, images: jax.Array) -> jax.Array:
        size, product = (self.patch, self.patch), _patch_product if self.on_one_cpu else None
        layer = nn.Conv(self.width, size, size, "VALID", dtype=self.dtype, conv_general_dilated=product, name="patches")
        return layer(images)

    def resized_positions(self, maps: jax.Array, grid: int) -> jax.Array:
        resizing = _bicubic(self.trained_grid, grid)
        return jnp.einsum("yi,bijc,xj->byxc", resizing, maps, resizing)

    def layer_options(self) -> dict[str, Any]:
        return {"heads": self.heads, "dtype": self.dtype, "on_one_cpu": self.on_one_cpu, "lora_rank": self.lora_rank}

    def block(self, number: int, **options: Any) -> Block:
        kind = nn.remat(Block) if self.gradient_checkpointing and number < self.depth - 1 else Block
        return kind(**self.layer_options(), **options, name=f"block{number}")


class VisionTransformer(PatchTransformer):
    """The features are the final class token. The maps are the patch tokens that the last block's attention reads."""

    dinov2: bool = False

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        patches = self.embed_patches(images if self.dinov2 else from_minus_one_to_one(images))
        first = self.param("cls_token", SMALL, (1, 1, self.width))
        positions = self.param("position_embeddings", SMALL, (1, 1 + self.trained_grid**2, self.width))
        positions = _on_patches(lambda maps: self.resized_positions(maps, patches.shape[1]), positions)
        # The positions are float32, so the residual stream stays in float32 whatever `dtype` is.
        tokens = positions + _joined(jnp.tile(first, (len(images), 1, 1)), patches)

        epsilon = 1e-6 if self.dinov2 else 1e-12
        block = functools.partial(self.block, scaled=self.dinov2, epsilon=epsilon)
        for number in range(self.depth - 1):  # In the last block, a gate would act on tokens that nothing reads.
            gate = attention.in_block(f"block{number}", self.width)
            tokens, _ = block(number, after_mlp=functools.partial(_on_patches, gate))(tokens)
        before_pooling = functools.partial(_on_patches, attention.before_pooling)
        tokens, read = block(self.depth - 1, only=0, before_attention=before_pooling)(tokens)
        pooled = nn.LayerNorm(epsilon, use_fast_variance=False, name="layernorm")(tokens[:, 0])
        return Encoding(pooled, as_maps(read[:, 1:]))


def from_minus_one_to_one(images: jax.Array) -> jax.Array:
    """Replaces ImageNet's normalisation by the one that ViT and SigLIP were trained with."""
    return 2 * (images * jnp.array(IMAGENET_STD, ndmin=4) + jnp.array(IMAGENET_MEAN, ndmin=4)) - 1


def as_maps(patch_tokens: jax.Array) -> jax.Array:
    batch, count, width = patch_tokens.shape
    return patch_tokens.reshape(batch, math.isqrt(count), math.isqrt(count), width)


def _joined(first: jax.Array, maps: jax.Array) -> jax.Array:
    return jnp.concatenate([first, jax.lax.collapse(maps, 1, 3)], axis=1)


def _on_patches(function: MapsToMaps, tokens: jax.Array) -> jax.Array:
    maps = as_maps(tokens[:, 1:])
    changed = function(maps)
    return tokens if changed is maps else _joined(tokens[:, :1], changed)


def _patch_product(images: jax.Array, kernel: jax.Array, *unused: object, **also_unused: object) -> jax.Array:
    """The convolution whose stride is its kernel's size, as a matrix product, which is faster on a CPU."""
    patch, grid = len(kernel), images.shape[1] // len(kernel)
    patches = images[:, : grid * patch, : grid * patch].reshape(-1, grid, patch, grid, patch * 3).swapaxes(2, 3)
    return product_on_cpu(jax.lax.collapse(patches, 3), jax.lax.collapse(kernel, 0, 3), (((3,), (0,)), ((), ())))


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns the matrix of PyTorch's bicubic resizing, as `[new, old]`.

    Unlike `jax.image`, PyTorch uses a kernel with a = -0.75 and repeats the values at the edges.
    """
    places = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(places).astype(int) + np.arange(-1, 3)
    gaps = np.abs(taps - places)
    weights = np.where(gaps <= 1, np.polyval([1.25, -2.25, 0, 1], gaps), -0.75 * np.polyval([1, -5, 8, -4], gaps))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)
