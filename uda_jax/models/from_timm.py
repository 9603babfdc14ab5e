"""Describes a repository in timm's layout.

Its `config.json` names a function of timm's that builds the network, and often leaves out arguments that the authors
pass to that function. So the sizes and the parts of the network are read from the shapes of its weights. Only what has
no weights, such as the number of heads, follows from the name.
"""

import math
import re
from typing import Any

from uda_jax.imagenet import IMAGENET_MEAN, IMAGENET_STD
from uda_jax.models.descriptions import Description, Fields, UnsupportedError, activation, preprocessing, square_side
from uda_jax.models.layouts import CONVNEXT, IMAGE_TOWER, Renames, renamed
from uda_jax.models.resnet import RESNETS
from uda_jax.models.weight_files import stored_shapes

Shapes = dict[str, tuple[int, ...]]

_TRANSFORMER = re.compile(
    r"(vit|deit3?)_(?P<size>[a-z0-9]+?)(_plus)?_patch\d+(_(\d+|reg\d|gap|plus|clip|quickgelu|siglip|dinov[23]|qkvb|miil))*"
)
_CONVNEXT = re.compile(r"convnext(v2)?_(atto|femto|pico|nano|tiny|small|base|large|xlarge|xxlarge|huge)")
# The sizes whose heads do not have 64 channels, by their width.
_HEADS = {1152: 16, 1280: 16, 1408: 16, 1664: 16, 4096: 32}
_SIZES = {"tiny", "xsmall", "small", "medium", "mediumd", "betwixt", "wee", "little", "base", "large", "huge", "giant"}
_SIZES |= {"giantopt", "gigantic", "so150m", "so150m2", "so400m", "7b"}
_WITH_TANH = re.compile(r"vit_(base_patch32|giantopt_patch16|so400m_patch16)_siglip.*|vit_large_patch16_siglip.*_512")
_POOLINGS = {"token": "token", "avg": "mean", "max": "max", "avgmax": "mean_and_max", "map": "attention"}
# The arguments in `model_args` that are read here, that the shapes show, or that act only in timm's own training.
_KNOWN_ARGUMENTS = {"num_heads", "global_pool", "act_layer", "norm_eps", "img_size", "patch_size", "embed_dim", "depth"}
_KNOWN_ARGUMENTS |= {"depths", "dims", "mlp_ratio", "init_values", "ls_init_value", "reg_tokens", "no_embed_class"}
_KNOWN_ARGUMENTS |= {"class_token", "qkv_bias", "proj_bias", "pre_norm", "fc_norm", "num_classes", "in_chans"}
_KNOWN_ARGUMENTS |= {"dynamic_img_size", "dynamic_img_pad", "drop_rate", "drop_path_rate", "weight_init", "use_grn"}


def describe(source: str, config: dict[str, Any]) -> Description:
    name, arguments = config["architecture"], config.get("model_args") or {}
    images = config.get("pretrained_cfg", config)
    channels, *size = images.get("input_size", (3, 224, 224))
    if channels != 3:
        raise UnsupportedError(f"images with {channels} channels")
    for argument in sorted(set(arguments) - _KNOWN_ARGUMENTS):
        raise UnsupportedError(f"timm's {name} with the argument {argument}")
    side, resize = square_side(size), {"squash": "squash", "border": "pad"}.get(images.get("crop_mode"), "torchvision")
    resized_to = math.floor(side / (images.get("crop_pct") or 0.875))
    steps = preprocessing(side, resized_to, resize, images.get("interpolation", "bicubic"))
    statistics = {"mean": list(images.get("mean", IMAGENET_MEAN)), "std": list(images.get("std", IMAGENET_STD))}

    if name in RESNETS and statistics == {"mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD)}:
        return Description(family="resnet", network=RESNETS[name], preprocessing=steps)
    if _CONVNEXT.fullmatch(name):
        network = _convnext(name, arguments, _shapes(source, CONVNEXT))
        return Description(family="convnext", network=network | statistics, preprocessing=steps)
    if (found := _TRANSFORMER.fullmatch(name)) and found["size"] in _SIZES:
        pooling = arguments.get("global_pool", config.get("global_pool"))
        network = _transformer(name, arguments | {"global_pool": pooling}, _shapes(source, IMAGE_TOWER))
        return Description(family="transformer", network=network | statistics, preprocessing=steps)
    raise UnsupportedError(f"timm's {name}")


def _shapes(source: str, renames: Renames) -> Shapes:
    """Each shape is there under timm's name and under ours. A model that the transformers library saved is wrapped."""
    stored = {name.removeprefix("timm_model."): shape for name, shape in stored_shapes(source).items()}
    return stored | {renamed(name, renames): shape for name, shape in stored.items()}


def _count(shapes: Shapes, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in shapes)


def _transformer(name: str, arguments: dict[str, Any], shapes: Shapes) -> Fields:
    (width, _, patch, _), hidden = shapes["patches.weight"], shapes["block0.reduce.weight"][1]
    is_dinov3, is_clip = "dinov3" in name, "clip" in name
    gated = "block0.gate.weight" in shapes or shapes["block0.expand.weight"][0] == 2 * hidden
    usual = "quick_gelu" if "quickgelu" in name else "gelu_tanh" if _WITH_TANH.fullmatch(name) else "gelu"
    heads = 16 if "giantopt" in name else width // 64 if "_plus" in name else _HEADS.get(width, width // 64)
    unbiased = [
        layer for layer in ("query", "key", "value") if not _count(shapes, rf"block0\.({layer}|query_key_value)\.bias")
    ]
    unbiased += [] if "block0.output.bias" in shapes else ["output", "gate", "expand", "reduce"]
    form = {
        "heads": arguments.get("num_heads", heads),
        "mlp_ratio": hidden / width,
        "epsilon": 1e-5 if is_dinov3 or is_clip else 1e-6,
        "activation": activation(arguments.get("act_layer", "silu" if gated else usual)),
        "gated": gated,
        "layer_scale": "block0.layer_scale1" in shapes,
        "unbiased": unbiased + ["patches"] * ("patches.bias" not in shapes),
    }
    network = {"width": width, "depth": _count(shapes, r"block\d+\.norm1\.weight"), "patch": patch, "form": form}
    network |= {"class_token": "cls_token" in shapes, "registers": shapes.get("register_tokens", (1, 0))[1]}
    network["norm_before"] = "norm_before.weight" in shapes
    if is_dinov3:
        network["rotary_base"] = 100.0
    else:
        grid = math.isqrt(places := shapes["position_embeddings"][1])
        network |= {"trained_grid": grid, "placed_prefix": places - grid**2, "antialias": True}

    by_default = "map" if "head.probe" in shapes else "token" if "cls_token" in shapes and not is_dinov3 else "avg"
    if (pooling := arguments["global_pool"] or by_default) not in _POOLINGS:
        raise UnsupportedError(f"timm's pooling {pooling}")
    return network | {"pooling": _POOLINGS[pooling], "norm_after_pooling": "fc_norm.weight" in shapes}


def _convnext(name: str, arguments: dict[str, Any], shapes: Shapes) -> Fields:
    stages = range(_count(shapes, r"block\d\.0\.depthwise\.weight"))
    epsilon = arguments.get("norm_eps", 1e-5 if name.endswith("xxlarge") else 1e-6)
    form = {"epsilon": epsilon, "activation": activation(arguments.get("act_layer", "gelu"))}
    return {
        "widths": [shapes[f"block{stage}.0.depthwise.weight"][0] for stage in stages],
        "depths": [_count(shapes, rf"block{stage}\.\d+\.depthwise\.weight") for stage in stages],
        "patch": shapes["patches.weight"][-1],
        "response_norm": "block0.0.response_norm.weight" in shapes,
        "last_epsilon": epsilon,
        "form": form | {"layer_scale": "block0.0.layer_scale" in shapes},
    }
