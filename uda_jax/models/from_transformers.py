"""Describes a repository in the layout of the transformers library.

That library leaves out of `config.json` whatever has its default value, so those defaults are listed here.
"""

from collections.abc import Callable
from typing import Any

from PIL import Image

from uda_jax.imagenet import IMAGENET_MEAN, IMAGENET_STD
from uda_jax.models.descriptions import (
    Description,
    Fields,
    Preprocessing,
    UnsupportedError,
    activation,
    preprocessing,
    square_side,
)
from uda_jax.models.repositories import choose_file, read_json

Config = dict[str, Any]

TOKENIZER_FILE = "tokenizer.json"
_BASE: Config = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
_BASE |= {"image_size": 224, "patch_size": 16}
_SMALL: Config = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
_VIT: Config = _BASE | {"hidden_act": "gelu", "layer_norm_eps": 1e-12}
_DINOV2: Config = _VIT | {"layer_norm_eps": 1e-6, "mlp_ratio": 4, "patch_size": 14}
_DINOV3: Config = _VIT | _SMALL | {"layer_norm_eps": 1e-5, "rope_theta": 100.0, "key_bias": False}
_CLIP = _BASE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32}
_CLIP_TEXTS = _CLIP | {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048}
_CLIP_TEXTS |= {"vocab_size": 49_408, "max_position_embeddings": 77}
_SIGLIP = _BASE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_SIGLIP_TEXTS = _SIGLIP | {"vocab_size": 32_000, "max_position_embeddings": 64}
_RESNET_WIDTHS = {"basic": [64, 128, 256, 512], "bottleneck": [256, 512, 1024, 2048]}

# What each family's own repositories say of its images, for a folder that lacks `preprocessor_config.json`.
_OF_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD, "resample": 3}
_AROUND_ZERO = {"image_mean": 0.5, "image_std": 0.5}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_OF_CLIP = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_PROCESSORS: dict[str, Config] = {
    "vit": _AROUND_ZERO | {"resample": 2},
    "dinov2": _OF_IMAGENET | _CROPPED | {"size": 256},
    "dinov3": _OF_IMAGENET | {"resample": 2},
    "clip": _OF_CLIP | {"resample": 3, "do_center_crop": True},
    "siglip": _AROUND_ZERO | {"resample": 3},
    **dict.fromkeys(("convnext", "convnextv2", "resnet"), _OF_IMAGENET | {"crop_pct": 0.875}),
}


def describe(source: str, config: Config) -> Description:
    if (kind := config["model_type"]) not in _NETWORKS:
        raise UnsupportedError(f"the model type {kind}")
    of_images = config.get("vision_config") or config
    if of_images.get("num_channels", 3) != 3:
        raise UnsupportedError(f"images with {of_images['num_channels']} channels")
    family, read = _NETWORKS[kind]
    side = square_side(of_images.get("image_size", 224))
    steps, statistics = read_processor(source, _PROCESSORS[kind.partition("_")[0]], side)
    if family == "resnet" and statistics != {"mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD)}:
        raise UnsupportedError("a ResNet with another normalisation than ImageNet's")
    network = read(config) | ({} if family == "resnet" else statistics)
    description = Description(family=family, network=network, preprocessing=steps)
    if kind in ("clip", "siglip") and not _classifies(config) and choose_file(source, [TOKENIZER_FILE]):
        description["texts"] = _text_tower(config, read_json(source, "tokenizer_config.json"))
    return description


def read_processor(source: str, usual: Config, side: int) -> tuple[Preprocessing, Fields]:
    """Returns how the source's images are resized, and their `mean` and `std`. `usual` fills in what it leaves open."""
    found = read_json(source, "preprocessor_config.json", "processor_config.json")
    found = {key: value for key, value in found.get("image_processor", found).items() if value is not None}
    config = {"size": side} | usual | found

    def side_of(size: int | Config) -> int:
        return (
            size if isinstance(size, int) else size.get("shortest_edge") or square_side([size["height"], size["width"]])
        )

    resized_to, keeps_shape = side_of(config["size"]), isinstance(config["size"], int) or "height" not in config["size"]
    if "crop_pct" in config and keeps_shape:  # ConvNeXt's processor does not crop large inputs.
        side, keeps_shape = resized_to, resized_to < 384
        resized_to = int(side / config["crop_pct"]) if keeps_shape else side
    elif config.get("do_center_crop"):
        side = side_of(config.get("crop_size", resized_to))
    else:
        side, keeps_shape = resized_to, False
    steps = preprocessing(
        side, resized_to, "shorter_side" if keeps_shape else "squash", Image.Resampling(config["resample"]).name.lower()
    )

    # Our pixels run from 0 to 1, so any other scale becomes part of the statistics.
    scale = round(255 * config.get("rescale_factor", 1 / 255), 9) if config.get("do_rescale", True) else 255
    given = (config["image_mean"], config["image_std"]) if config.get("do_normalize", True) else (0, 1)
    mean, std = ([value / scale for value in (its if isinstance(its, list | tuple) else [its] * 3)] for its in given)
    return steps, {"mean": mean, "std": std}


def _classifies(config: Config) -> bool:
    """Such a model has dropped the text tower and the projection."""
    return any("Classification" in name for name in config.get("architectures") or ())


def _tower(config: Config, **form: object) -> Fields:
    own = {"heads": config["num_attention_heads"], "mlp_ratio": config["intermediate_size"] / config["hidden_size"]}
    own |= {"epsilon": config["layer_norm_eps"], "activation": activation(config["hidden_act"])}
    return {"width": config["hidden_size"], "depth": config["num_hidden_layers"], "form": own | form}


def _image_tower(config: Config, **form: object) -> Fields:
    patch, unbiased = (
        square_side(config["patch_size"]),
        [] if config.get("qkv_bias", True) else ["query", "key", "value"],
    )
    tower = _tower(config, **({"unbiased": unbiased} | form))
    return tower | {"patch": patch, "trained_grid": square_side(config["image_size"]) // patch}


def _vit(config: Config) -> Fields:
    return _image_tower(_VIT | config)


def _dinov2(config: Config) -> Fields:
    has_registers = config["model_type"] == "dinov2_with_registers"
    config = _DINOV2 | ({"patch_size": 16, "num_register_tokens": 4} if has_registers else {}) | config
    config["intermediate_size"] = int(config["hidden_size"] * config["mlp_ratio"])
    if gated := config.get("use_swiglu_ffn", False):  # With three layers in place of two, each is narrower.
        config |= {"intermediate_size": -(-int(config["intermediate_size"] * 2 / 3) // 8) * 8, "hidden_act": "silu"}
    registers = {"registers": config["num_register_tokens"], "antialias": True} if has_registers else {}
    return _image_tower(config, layer_scale=True, gated=gated) | registers


def _dinov3(config: Config) -> Fields:
    config = _DINOV3 | config
    keys = {"query": "query", "key": "key", "value": "value", "output": "proj"} | dict.fromkeys(
        ("gate", "expand", "reduce"), "mlp"
    )
    unbiased = [layer for layer, key in keys.items() if not config.get(f"{key}_bias", True)]
    tower = _image_tower(config, layer_scale=True, gated=config.get("use_gated_mlp", False), unbiased=unbiased)
    base = (config.get("rope_parameters") or config)["rope_theta"]
    return tower | {"registers": config.get("num_register_tokens", 0), "rotary_base": base}


def _clip(config: Config) -> Fields:
    is_whole = config["model_type"] == "clip" and not _classifies(config)
    projects = is_whole or "CLIPVisionModelWithProjection" in (config.get("architectures") or ())
    tower = _image_tower(_CLIP | _section(config, "vision"), unbiased=["patches"])
    return tower | {"norm_before": True, "projection": config.get("projection_dim", 512) * projects}


def _siglip(config: Config) -> Fields:
    config, classifies = _SIGLIP | _section(config, "vision"), _classifies(config)
    pooling = "attention" if config.get("vision_use_head", True) and not classifies else "mean"
    return _image_tower(config) | {"class_token": False, "placed_prefix": 0, "pooling": pooling}


def _text_tower(config: Config, tokenizer: Config) -> Fields:
    is_clip = config["model_type"] == "clip"
    own = (_CLIP_TEXTS if is_clip else _SIGLIP_TEXTS) | _section(config, "text")
    projection = config.get("projection_dim", 512) if is_clip else own.get("projection_size") or own["hidden_size"]
    padding = tokenizer.get("pad_token") or "</s>"
    return _tower(own, unbiased=["head"] * is_clip) | {
        "vocabulary": own["vocab_size"],
        "length": own["max_position_embeddings"],
        "padding": padding if isinstance(padding, str) else padding["content"],
        "projection": projection,
        "causal": is_clip,
    }


def _section(config: Config, tower: str) -> Config:
    """The config of one tower, in that of a model with two towers or of the tower alone."""
    if config["model_type"].endswith("_model"):
        return config
    return (config.get(f"{tower}_config") or {}) | (config.get(f"{tower}_config_dict") or {})


def _convnext(config: Config) -> Fields:
    is_second = config["model_type"] == "convnextv2"
    layer_scale = not is_second and config.get("layer_scale_init_value", 1e-6) > 0
    return {
        "widths": config.get("hidden_sizes") or [96, 192, 384, 768],
        "depths": config.get("depths") or [3, 3, 9, 3],
        "patch": square_side(config.get("patch_size", 4)),
        "response_norm": is_second,
        "last_epsilon": config.get("layer_norm_eps", 1e-12),
        "form": {"activation": activation(config.get("hidden_act", "gelu")), "layer_scale": layer_scale},
    }


def _resnet(config: Config) -> Fields:
    kind = config.get("layer_type", "bottleneck")
    usual = {"hidden_sizes": _RESNET_WIDTHS[kind], "embedding_size": 64, "hidden_act": "relu"}
    usual |= {"downsample_in_first_stage": False, "downsample_in_bottleneck": False}
    for key in (key for key, value in usual.items() if config.get(key, value) != value):
        raise UnsupportedError(f"a ResNet whose {key} is {config[key]}")
    return {"depths": config.get("depths", [3, 4, 6, 3]), "bottleneck_blocks": kind == "bottleneck"}


_NETWORKS: dict[str, tuple[Any, Callable[[Config], Fields]]] = {
    "vit": ("transformer", _vit),
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), ("transformer", _dinov2)),
    "dinov3_vit": ("transformer", _dinov3),
    **dict.fromkeys(("clip", "clip_vision_model"), ("transformer", _clip)),
    **dict.fromkeys(("siglip", "siglip_vision_model"), ("transformer", _siglip)),
    **dict.fromkeys(("convnext", "convnextv2"), ("convnext", _convnext)),
    "resnet": ("resnet", _resnet),
}
