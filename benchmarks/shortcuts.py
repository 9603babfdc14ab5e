"""Ways to extract features that backbones.py tries, and that uda-jax does not use because they did not pay."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageOps

from uda_jax.models import transformer
from uda_jax.models.layers import unit_length
from uda_jax.tasks import features

_MERGING_BLOCKS = ("block2", "block5", "block8")
_VIEWS: list[Callable[[Image.Image], Image.Image]] = [
    lambda image: image.rotate(90),
    ImageOps.mirror,
    lambda image: image.convert("L").convert("RGB"),
    ImageOps.invert,
    lambda image: ImageOps.crop(image, image.width // 5).resize(image.size),
]


@contextlib.contextmanager
def merged_tokens() -> Iterator[None]:
    """After three of the blocks, over a fifth of the patches join the most similar other (Bolya et al., 2023)."""

    def after_a_block(call: Callable[..., Any], arguments: Any, options: Any, context: Any) -> Any:
        outputs = call(*arguments, **options)
        if context.method_name == "__call__" and context.module.name in _MERGING_BLOCKS:
            return jax.vmap(_merged)(outputs[0]), outputs[1]
        return outputs

    def pooled(backbone: Any, data: Any, variables: Any, pixels: jax.Array, plain: Any = features._pooled) -> Any:
        with nn.intercept_methods(after_a_block):
            return plain.__wrapped__(backbone, data, variables, pixels)

    with mock.patch.object(features, "_pooled", jax.jit(pooled, static_argnums=(0, 1))):
        yield


def _merged(tokens: jax.Array) -> jax.Array:
    side = math.isqrt(len(tokens))
    prefix, patches = jnp.split(tokens, [len(tokens) - side**2])
    movers, stayers = patches[::2], patches[1::2]
    similarity = unit_length(movers) @ unit_length(stayers).T
    moved, kept = jnp.split(jnp.argsort(-similarity.max(axis=1)), [side**2 - (side - 2) ** 2])
    joins = jax.nn.one_hot(similarity.argmax(axis=1)[moved], len(stayers))
    return jnp.concatenate(
        [prefix, movers[kept], (stayers + joins.T @ movers[moved]) / (1 + joins.sum(axis=0))[:, None]]
    )


@contextlib.contextmanager
def int8_products() -> Iterator[None]:
    """Each token and each column of a kernel has a scale of its own. The kernels are rounded once, as constants."""

    def rounded(values: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
        scale = jnp.abs(values := values.astype(jnp.float32)).max(axis=axis, keepdims=True).clip(min=1e-12) / 127
        return jnp.round(values / scale).astype(jnp.int8), scale

    def product(left: jax.Array, right: jax.Array, dimensions: Any, precision: Any = None) -> jax.Array:
        with jax.ensure_compile_time_eval():
            kernel, of_columns = rounded(right, 0)
        tokens, of_tokens = rounded(left, -1)
        return (
            jax.lax.dot_general(tokens, kernel, dimensions, preferred_element_type=jnp.int32) * of_tokens * of_columns
        )

    programs: dict[int, Any] = {}

    def pooled(backbone: Any, data: Any, variables: Any, pixels: jax.Array, plain: Any = features._pooled) -> Any:
        program = jax.jit(lambda pixels: plain.__wrapped__(backbone, data, variables, pixels))
        return programs.setdefault(id(variables), program)(pixels)

    with mock.patch.object(transformer, "product_on_cpu", product), mock.patch.object(features, "_pooled", pooled):
        yield


def augmented(pixels: np.ndarray) -> np.ndarray:
    """Each image is turned, mirrored, made grey, inverted or zoomed."""
    return np.array([_VIEWS[number % len(_VIEWS)](Image.fromarray(image)) for number, image in enumerate(pixels)])


def unenlarged_side(paths: list[str]) -> int:
    """The side that a domain's typical image needs: 112, 168 or 224 pixels."""
    return int(np.clip(56 * math.ceil(np.median([max(Image.open(path).size) for path in paths[:50]]) / 56), 112, 224))
