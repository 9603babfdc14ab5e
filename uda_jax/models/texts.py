"""Embeds texts with a backbone's text tower, in the space of its image features."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from uda_jax.errors import InputError
from uda_jax.models.architectures import NO_WEIGHTS
from uda_jax.models.backbones import ModelSettings, architecture_of, pinned_weights, pooled_width, settings_of_parts
from uda_jax.models.from_transformers import TOKENIZER_FILE
from uda_jax.models.layouts import TEXT_TOWER
from uda_jax.models.repositories import fetch
from uda_jax.models.text_tower import TextTower
from uda_jax.models.weights import load_weights

_TEXTS_AT_ONCE = 4
_REMEDY = f"To use class names, a backbone needs both of its towers, and its {TOKENIZER_FILE} in the same folder."


def part_with_texts(settings: ModelSettings) -> ModelSettings | None:
    """The backbone, or its part, whose text tower can be used. Training the image tower would part the two."""
    parts = settings_of_parts(settings) if settings.freeze_backbone and not settings.lora_rank else []
    return next((part for part in parts if architecture_of(part).text_tower and part.weights != NO_WEIGHTS), None)


def token_numbers(source: str, texts: Sequence[str], tower: TextTower) -> tuple[np.ndarray, np.ndarray]:
    """Returns `[texts, length]`, padded or cut, and the position at which each text ends."""
    import tokenizers  # Only runs that embed texts need it.

    path = fetch(source, TOKENIZER_FILE)
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
        # From its release 1.0 on, the library needs this step. The transformers library still requires an older one.
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises plain exceptions.
        raise InputError(f"Cannot read {path} ({error}).") from error
    # All these towers were trained on lower case, but SigLIP 2's tokenizer does not say so. It also pads by itself.
    encodings = (tokenizer.encode(text.lower()) for text in texts)
    rows = [list(encoding.ids)[: sum(encoding.attention_mask)] for encoding in encodings]
    rows = [[*row[:-1][: tower.length - 1], row[-1]] for row in rows]
    padding = tokenizer.token_to_id(tower.padding) or 0
    return np.array([row + [padding] * (tower.length - len(row)) for row in rows]), np.array(list(map(len, rows))) - 1


def embed_texts(
    part: ModelSettings, texts: Sequence[str], on_texts_done: Callable[[int], object], **options: Any
) -> np.ndarray:
    """Returns `[texts, width]`. `part` is from `part_with_texts`, and `options` are fields of the text tower."""
    build: Any = architecture_of(part).text_tower
    tower, source = build(**options), pinned_weights(part)
    try:
        numbers, ends = token_numbers(source, texts, tower)
        shapes = jax.eval_shape(tower.init, jax.random.key(0), numbers[:1], ends[:1])
        variables = jax.device_put(load_weights(source, shapes, part.backbone, TEXT_TOWER))
    except InputError as error:
        raise InputError(f"model.weights: {error} {_REMEDY}") from error
    embed, chunks = functools.partial(jax.jit(tower.apply), variables), []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        chosen = np.arange(start, start + _TEXTS_AT_ONCE).clip(max=len(texts) - 1)
        chunks.append(np.asarray(embed(numbers[chosen], ends[chosen])))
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
