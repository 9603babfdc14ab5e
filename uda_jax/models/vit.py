"""ViT (Dosovitskiy et al., ICLR 2021), and DINOv2's form of it (Oquab et al., TMLR 2024)."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from uda_jax.imagenet import IMAGENET_MEAN, IMAGENET_STD
from uda_jax.models.layers import NO_ATTENTION, Attention, Backbone, Encoding, MapsToMaps

_SMALL = nn.initializers.truncated_normal(0.02)
# These substitutions, applied in order, turn the parameter names in Hugging Face's files into ours.
_RENAMES = {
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


def own_name(stored: str) -> str:
    """Returns our name for an array in a Hugging Face weights file."""
    return functools.reduce(lambda name, rename: re.sub(rename[0], rename[1], name), _RENAMES.items(), stored)


class _Block(nn.Module):
    heads: int
    scaled: bool
    norm: Callable[..., nn.Module]
    gate: MapsToMaps
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array, on_maps: MapsToMaps = lambda maps: maps) -> tuple[jax.Array, jax.Array]:
        """Returns the block's output, and the normalised tokens that its attention reads, from before `on_maps`."""
        batch, _, width = tokens.shape
        dense = functools.partial(nn.Dense, dtype=self.dtype, kernel_init=_SMALL)

        def scale(branch: jax.Array, name: str) -> jax.Array:
            return branch * self.param(name, nn.initializers.ones, (width,))[None, None] if self.scaled else branch

        read = self.norm(name="norm1")(tokens)
        inputs = _on_patches(on_maps, read)
        query, key, value = (
            dense(width, name=name)(inputs).reshape(batch, -1, self.heads, width // self.heads)
            for name in ("query", "key", "value")
        )
        attended = jax.nn.dot_product_attention(query, key, value).reshape(tokens.shape)
        tokens += scale(dense(width, name="output")(attended), "layer_scale1")
        hidden = nn.gelu(dense(4 * width, name="expand")(self.norm(name="norm2")(tokens)), approximate=False)
        return tokens + _on_patches(self.gate, scale(dense(width, name="reduce")(hidden), "layer_scale2")), read


class VisionTransformer(Backbone):
    """The features are the final class token. The maps are the patch tokens that the last block's attention reads."""

    width: int = 768
    depth: int = 12
    heads: int = 12
    patch: int = 16
    trained_grid: int = 14  # The number of patches along each side of an image during pretraining.
    dinov2: bool = False

    @nn.nowrap
    def blocks(self) -> list[tuple[str, ...]]:
        return [("patches", "cls_token", "position_embeddings"), *((f"block{n}",) for n in range(self.depth))]

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        if not self.dinov2:  # ViT was trained on pixels from -1 to 1.
            images = 2 * (images * jnp.array(IMAGENET_STD, ndmin=4) + jnp.array(IMAGENET_MEAN, ndmin=4)) - 1
        size, grid = (self.patch, self.patch), images.shape[1] // self.patch
        patches = nn.Conv(self.width, size, size, "VALID", dtype=self.dtype, name="patches")(images)
        first = self.param("cls_token", _SMALL, (1, 1, self.width))
        positions = self.param("position_embeddings", _SMALL, (1, 1 + self.trained_grid**2, self.width))
        resizing = _bicubic(self.trained_grid, grid)
        positions = _on_patches(lambda maps: jnp.einsum("yi,bijc,xj->byxc", resizing, maps, resizing), positions)
        # The positions are float32, so the residual stream stays in float32 whatever `dtype` is.
        tokens = positions + _joined(jnp.tile(first, (len(images), 1, 1)), patches)

        epsilon = 1e-6 if self.dinov2 else 1e-12
        norm = functools.partial(nn.LayerNorm, epsilon=epsilon, use_fast_variance=False)

        def block(kind: Any, number: int) -> Any:
            name = f"block{number}"
            return kind(self.heads, self.dinov2, norm, attention.in_block(name, self.width), self.dtype, name=name)

        for number in range(self.depth - 1):
            tokens, _ = block(nn.remat(_Block) if self.gradient_checkpointing else _Block, number)(tokens)
        tokens, read = block(_Block, self.depth - 1)(tokens, attention.before_pooling)
        return Encoding(norm(name="layernorm")(tokens[:, 0]), _as_maps(read))


def _as_maps(tokens: jax.Array) -> jax.Array:
    batch, count, width = tokens.shape
    side = math.isqrt(count - 1)
    return tokens[:, 1:].reshape(batch, side, side, width)


def _joined(first: jax.Array, maps: jax.Array) -> jax.Array:
    return jnp.concatenate([first, jax.lax.collapse(maps, 1, 3)], axis=1)


def _on_patches(function: MapsToMaps, tokens: jax.Array) -> jax.Array:
    maps = _as_maps(tokens)
    changed = function(maps)
    return tokens if changed is maps else _joined(tokens[:, :1], changed)


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns the matrix of PyTorch's bicubic resizing, as `[new, old]`.

    Unlike `jax.image`, PyTorch uses a kernel with a = -0.75 and repeats the values at the edges.
    """
    places = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(places).astype(int) + np.arange(-1, 3)
    gaps = np.abs(taps - places)
    weights = np.where(gaps <= 1, np.polyval([1.25, -2.25, 0, 1], gaps), -0.75 * np.polyval([1, -5, 8, -4], gaps))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)
