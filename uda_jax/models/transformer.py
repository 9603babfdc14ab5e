"""The transformer block that every tower for images or texts is made of, and the layers that ConvNeXt shares."""

import dataclasses
import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

SMALL = nn.initializers.truncated_normal(0.02)
LORA = "_lora"  # The name of every low-rank layer ends in this.

TokensToTokens = Callable[[jax.Array], jax.Array]

ACTIVATIONS: dict[str, TokensToTokens] = {
    # Flax's exact form uses erfc, which is several times as slow on a CPU.
    "gelu": lambda values: values * (1 + jax.lax.erf(values / math.sqrt(2))) / 2,
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
    "quick_gelu": lambda values: values * nn.sigmoid(1.702 * values),
    "silu": nn.silu,
}


@dataclasses.dataclass(frozen=True)
class BlockForm:
    """The ways in which the blocks of pretrained networks differ."""

    heads: int = 12
    mlp_ratio: float = 4.0
    epsilon: float = 1e-6
    activation: str = "gelu"
    gated: bool = False  # Whether the activation multiplies a second projection, as in SwiGLU.
    layer_scale: bool = False  # Whether each branch ends in a learned scale for each channel.
    unbiased: tuple[str, ...] = ()  # The names of the dense layers that have no bias.


def _unchanged(tokens: jax.Array) -> jax.Array:
    return tokens


class Layers(nn.Module):
    """A module that is built from a transformer's layers. It holds the options that they share."""

    form: BlockForm
    dtype: DTypeLike = jnp.float32
    on_one_cpu: bool = False
    lora_rank: int = 0

    def dense(self, name: str, width: int) -> TokensToTokens:
        """A dense layer. With `lora_rank`, it computes `x W + b + x A B`, as in LoRA (Hu et al., ICLR 2022)."""
        product, has_bias = product_on_cpu if self.on_one_cpu else None, name not in self.form.unbiased
        layer = nn.Dense(width, has_bias, self.dtype, kernel_init=SMALL, dot_general=product, name=name)
        if not self.lora_rank:
            return layer
        low_rank = _LowRank(self.lora_rank, width, self.dtype, name=name + LORA)
        return lambda tokens: layer(tokens) + low_rank(tokens)

    def norm(self, name: str, tokens: jax.Array) -> jax.Array:
        return layer_norm(name, self.form.epsilon, tokens)

    def scale(self, name: str, branch: jax.Array) -> jax.Array:
        if not self.form.layer_scale:
            return branch
        return branch * jax.lax.broadcast_to_rank(
            self.param(name, nn.initializers.ones, branch.shape[-1:]), branch.ndim
        )

    def attend(self, query: jax.Array, key: jax.Array, value: jax.Array, *, causal: bool = False) -> jax.Array:
        """Multi-head attention. Each argument and the result are `[batch, tokens, width]`."""
        by_head = [
            array.astype(self.dtype).reshape(*array.shape[:2], self.form.heads, -1) for array in (query, key, value)
        ]
        attended = (
            _attention_on_cpu(*by_head) if self.on_one_cpu and not causal else _attention(*by_head, causal=causal)
        )
        return attended.reshape(query.shape)

    def mlp(self, tokens: jax.Array, in_between: TokensToTokens = _unchanged) -> jax.Array:
        width, activation = tokens.shape[-1], ACTIVATIONS[self.form.activation]
        tokens, wide = self.norm("norm2", tokens), round(self.form.mlp_ratio * width)
        hidden = self.dense("expand", wide)(tokens)
        hidden = activation(self.dense("gate", wide)(tokens)) * hidden if self.form.gated else activation(hidden)
        return self.dense("reduce", width)(in_between(hidden))


class Block(Layers):
    """Self-attention and an MLP, each with a layer norm before it and a shortcut around it."""

    only: int | None = None  # If set, only this token gets an output. A last block needs no other than the pooled one.
    causal: bool = False  # Whether a token attends only to itself and those before it.
    rotate: TokensToTokens = _unchanged  # Gives queries and keys their rotary positions.
    before_attention: TokensToTokens = _unchanged
    after_mlp: TokensToTokens = _unchanged

    @nn.compact
    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the block's output, and the normalised tokens from before `before_attention`."""
        width, kept = tokens.shape[-1], slice(None) if self.only is None else slice(self.only, self.only + 1)
        read = self.norm("norm1", tokens)
        inputs = self.before_attention(read)
        query, key = self.dense("query", width)(inputs[:, kept]), self.dense("key", width)(inputs)
        value = self.dense("value", width)(inputs)
        attended = self.attend(self.rotate(query), self.rotate(key), value, causal=self.causal)
        tokens = tokens[:, kept] + self.scale("layer_scale1", self.dense("output", width)(attended))
        return tokens + self.after_mlp(self.scale("layer_scale2", self.mlp(tokens))), read


class _LowRank(nn.Module):
    rank: int
    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, use_bias=False, dtype=self.dtype)
        # The second factor starts at 0, so training starts from the pretrained network.
        return dense(self.width, kernel_init=nn.initializers.zeros, name="up")(dense(self.rank, name="down")(tokens))


def layer_norm(name: str, epsilon: float, tokens: jax.Array) -> jax.Array:
    return nn.LayerNorm(epsilon, use_fast_variance=False, name=name)(tokens)


def product_on_cpu(
    left: jax.Array, right: jax.Array, dimensions: jax.lax.DotDimensionNumbers, precision: jax.lax.PrecisionLike = None
) -> jax.Array:
    """XLA uses a CPU's bfloat16 instructions only if the result is float32, and the product has no batch axis."""
    return jax.lax.dot_general(left, right, dimensions, precision, preferred_element_type=jnp.float32)


def _attention(query: jax.Array, key: jax.Array, value: jax.Array, *, causal: bool = False) -> jax.Array:
    """Each argument and the result are `[batch, tokens, heads, depth]`. The scores and their softmax are float32.

    `jax.nn.dot_product_attention` computes the same. But in bfloat16 it asks for the algorithm `BF16_BF16_F32`, which
    XLA refuses on GPUs before Ampere, such as the T4.
    """
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=jnp.float32)
    visible = jnp.tri(key.shape[1], dtype=bool)[None, None] if causal else None
    weights = jax.nn.softmax(scores / math.sqrt(query.shape[-1]), where=visible)
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value)


def _attention_on_cpu(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Like `_attention`, for one head of one image at a time, whose scores fit the CPU's cache."""
    batch, _, heads, depth = query.shape
    product = functools.partial(jnp.dot, preferred_element_type=jnp.float32)

    def of_one_head(arguments: tuple[jax.Array, ...]) -> jax.Array:
        queries, keys, values = arguments
        scores = product(queries, keys)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=1, keepdims=True)))
        return product(weights.astype(values.dtype), values) / weights.sum(axis=1, keepdims=True)

    queries, keys, values = (
        jax.lax.collapse(array.swapaxes(1, 2), 0, 2) for array in (query / math.sqrt(depth), key, value)
    )
    attended = jax.lax.map(of_one_head, (queries, keys.swapaxes(1, 2), values))
    return attended.reshape(batch, heads, -1, depth).swapaxes(1, 2)
