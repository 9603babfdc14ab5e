"""SigLIP (Zhai et al., ICCV 2023). Its two towers map images and texts into one space."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from uda_jax.models.layers import NO_ATTENTION, Attention, Encoding, MapsToMaps, unit_length
from uda_jax.models.transformer import SMALL, Block, Layers
from uda_jax.models.vit import PatchTransformer, as_maps, from_minus_one_to_one

# These substitutions, applied in order, turn the parameter names in Hugging Face's file into ours. The file holds both
# towers. An array whose name becomes empty is not read.
_OF_BOTH = {
    r"embeddings\.position_embedding\.weight": "position_embeddings",
    r"encoder\.layers\.": "block",
    r"layer_norm(\d)": r"norm\1",
    r"self_attn\.q_proj": "query",
    r"self_attn\.k_proj": "key",
    r"self_attn\.v_proj": "value",
    r"(self_attn|attention)\.out_proj": "output",
    r"mlp\.fc1": "expand",
    r"mlp\.fc2": "reduce",
    r"^(post_layernorm|final_layer_norm)": "layernorm",
}
IMAGE_RENAMES = {
    r"^(text_model|logit_).*|^vision_model\.": "",
    r"embeddings\.patch_embedding": "patches",
    r"attention\.in_proj_": "query_key_value.",
    r"head\.layernorm": "head.norm2",
    **_OF_BOTH,
}
TEXT_RENAMES = {r"^(vision_model|logit_bias).*|^text_model\.": "", r"embeddings\.token_embedding": "tokens", **_OF_BOTH}


class SiglipImages(PatchTransformer):
    """The features come from attention pooling. The maps are the tokens that the pooling reads."""

    @nn.compact
    def __call__(self, images: jax.Array, *, train: bool, attention: Attention = NO_ATTENTION) -> Encoding:
        patches = self.embed_patches(from_minus_one_to_one(images))
        positions = self.param("position_embeddings", SMALL, (self.trained_grid**2, self.width))
        tokens = jax.lax.collapse(self.resized_positions(as_maps(positions[None]), patches.shape[1]) + patches, 1, 3)
        for number in range(self.depth):
            gate = functools.partial(_on_maps, attention.in_block(f"block{number}", self.width))
            tokens, _ = self.block(number, tanh_gelu=True, after_mlp=gate)(tokens)
        tokens = nn.LayerNorm(1e-6, use_fast_variance=False, name="layernorm")(tokens)
        pooling = _AttentionPooling(**self.layer_options(), tanh_gelu=True, name="head")
        return Encoding(pooling(_on_maps(attention.before_pooling, tokens)), as_maps(tokens))


class SiglipTexts(nn.Module):
    """Maps token numbers `[texts, length]` to embeddings `[texts, width]`.

    An embedding's length is the model's learned scale. Its product with an image's features of length 1 is a logit.
    """

    width: int = 768
    depth: int = 12
    heads: int = 12
    vocabulary: int = 32_000
    length: int = 64  # The model was trained on texts that are padded to this length, and has no mask for the padding.
    dtype: DTypeLike = jnp.float32
    on_one_cpu: bool = False

    @nn.compact
    def __call__(self, numbers: jax.Array) -> jax.Array:
        tokens = nn.Embed(self.vocabulary, self.width, name="tokens")(numbers)
        tokens += self.param("position_embeddings", SMALL, (self.length, self.width))[None]
        block = functools.partial(Block, self.heads, tanh_gelu=True, dtype=self.dtype, on_one_cpu=self.on_one_cpu)
        for number in range(self.depth):
            only = self.length - 1 if number == self.depth - 1 else None
            tokens, _ = block(only=only, name=f"block{number}")(tokens)
        last = nn.LayerNorm(1e-6, use_fast_variance=False, name="layernorm")(tokens[:, 0])
        scale = jnp.exp(self.param("logit_scale", nn.initializers.zeros, (1,)))
        return scale[None] * unit_length(nn.Dense(self.width, name="head")(last))


class _AttentionPooling(Layers):
    """One learned query attends to all tokens, and an MLP with a shortcut follows."""

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        batch, _, width = tokens.shape
        project = self.dense("query_key_value", 3 * width)
        query = jnp.tile(project(self.param("probe", SMALL, (1, 1, width)))[..., :width], (batch, 1, 1))
        _, key, value = jnp.split(project(tokens), 3, axis=-1)
        pooled = self.dense("output", width)(self.attend(query, key, value)).astype(jnp.float32)
        return (pooled + self.mlp(pooled))[:, 0]


def _on_maps(function: MapsToMaps, tokens: jax.Array) -> jax.Array:
    return function(as_maps(tokens)).reshape(tokens.shape)
