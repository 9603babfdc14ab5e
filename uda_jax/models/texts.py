"""Embeds texts with a backbone's text tower, in the space of its image features."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from uda_jax.errors import InputError
from uda_jax.models.backbones import BACKBONES, NO_WEIGHTS, ModelSettings, pooled_width, settings_of_parts
from uda_jax.models.siglip import TEXT_RENAMES
from uda_jax.models.weights import load_weights, locate

_TOKENIZER_FILE = "tokenizer.json"
_TEXTS_AT_ONCE = 8
_REMEDY = "To use class names, SigLIP needs both of its towers, and its tokenizer.json in the same folder."


def part_with_texts(settings: ModelSettings) -> ModelSettings | None:
    """The backbone, or its part, whose text tower can be used. Training the image tower would part the two."""
    parts = settings_of_parts(settings) if settings.freeze_backbone and not settings.lora_rank else []
    return next((part for part in parts if BACKBONES[part.backbone].text_tower and part.weights != NO_WEIGHTS), None)


def token_numbers(weights: str, texts: Sequence[str], length: int) -> np.ndarray:
    """Returns `[texts, length]`. Shorter texts are padded, and longer ones are cut."""
    import tokenizers  # Only runs that embed texts need it.

    path = locate(weights, _REMEDY, _TOKENIZER_FILE)
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(path)
        # From its release 1.0 on, the library needs this step. The transformers library still requires an older one.
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises plain exceptions.
        raise InputError(f"model.weights: cannot read {path} ({error}). Download it again.") from error
    padding = tokenizer.encode("").ids[-1]  # SigLIP pads with the token that ends every text.
    return np.array([[*tokenizer.encode(text).ids[: length - 1], *[padding] * length][:length] for text in texts])


def embed_texts(
    part: ModelSettings, texts: Sequence[str], on_texts_done: Callable[[int], object], **options: Any
) -> np.ndarray:
    """Returns `[texts, width]`. `part` is from `part_with_texts`, and `options` are fields of the text tower."""
    build: Any = BACKBONES[part.backbone].text_tower
    tower = build(**options)
    numbers = token_numbers(part.weights, texts, tower.length)
    shapes = jax.eval_shape(tower.init, jax.random.key(0), numbers[:1])
    variables = jax.device_put(load_weights(part.weights, shapes, part.backbone, TEXT_RENAMES, _REMEDY))
    embed, chunks = functools.partial(jax.jit(tower.apply), variables), []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        chunks.append(np.asarray(embed(numbers.take(range(start, start + _TEXTS_AT_ONCE), axis=0, mode="clip"))))
        on_texts_done(min(_TEXTS_AT_ONCE, len(texts) - start))
    return np.concatenate(chunks)[: len(texts)]


def in_feature_space(embeddings: np.ndarray, settings: ModelSettings, image_size: int) -> np.ndarray:
    """Pads the embeddings to the width of joined backbones, so that they give the same logits as for their own part."""
    parts = settings_of_parts(settings)
    if len(parts) == 1:
        return embeddings
    blocks = [
        embeddings if part == part_with_texts(settings) else np.zeros((len(embeddings), pooled_width(part, image_size)))
        for part in parts
    ]
    return math.sqrt(len(parts)) * np.concatenate(blocks, axis=1, dtype=np.float32)
