"""The text tower of SigLIP (Zhai et al., ICCV 2023) and of CLIP (Radford et al., ICML 2021)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from uda_jax.models.layers import unit_length
from uda_jax.models.transformer import SMALL, Block, BlockForm, layer_norm


class TextTower(nn.Module):
    """Maps token numbers `[texts, length]` to embeddings `[texts, projection]`.

    An embedding's length is the model's learned scale. Its product with an image's features of length 1 is a logit.
    """

    form: BlockForm = BlockForm()
    width: int = 768
    depth: int = 12
    vocabulary: int = 32_000
    length: int = 64
    padding: str = "</s>"  # The token that fills a text up to `length`.
    projection: int = 768
    # CLIP is causal, and reads a text at its end. SigLIP has no mask, and reads the last token of the padding.
    causal: bool = False
    dtype: DTypeLike = jnp.float32
    on_one_cpu: bool = False

    @nn.compact
    def __call__(self, numbers: jax.Array, ends: jax.Array) -> jax.Array:
        """`ends` holds the position of the token that ends each text."""
        tokens = nn.Embed(self.vocabulary, self.width, name="tokens")(numbers)
        tokens += self.param("position_embeddings", SMALL, (self.length, self.width))[None]
        for number in range(self.depth):
            only = self.length - 1 if number == self.depth - 1 and not self.causal else None
            block = Block(self.form, self.dtype, self.on_one_cpu, only=only, causal=self.causal, name=f"block{number}")
            tokens, _ = block(tokens)
        last = tokens[jnp.arange(len(tokens)), ends] if self.causal else tokens[:, 0]
        head = nn.Dense(self.projection, use_bias="head" not in self.form.unbiased, name="head")
        scale = jnp.exp(self.param("logit_scale", nn.initializers.zeros, (1,)))
        return scale[None] * unit_length(head(layer_norm("layernorm", self.form.epsilon, last)))
