"""Turns the names that other libraries give to a network's arrays into ours.

Each table holds regular expressions and their substitutions, which are applied in order. An array whose name becomes
empty is not read. One table serves the layouts of transformers, of timm and of the authors' own checkpoints.
"""

import functools
import re
from collections.abc import Callable, Collection, Mapping

import numpy as np

Renames = Mapping[str, str | Callable[[re.Match[str]], str]]

_BLOCKS = {
    r".*\.(position_ids|periods|inv_freq|k_bias)$": "",
    r"^embeddings\.": "",
    r"^(pos_embed|position_embedding\.weight)$": "position_embeddings",
    r"^(norm|fc_norm|post_layernorm|final_layer_norm)\.": "layernorm.",
    r"^(encoder\.|model\.)?(layers?|blocks)\.": "block",
    r"\.(attention\.output\.dense|(self_attn|attention)\.o(ut)?_proj|attn\.proj)\.": ".output.",
    r"\.(attention\.attention|attention|self_attn|attn)\.": ".",
    r"\.q_proj\.|\.q_(?=bias)": ".query.",
    r"\.k_proj\.": ".key.",
    r"\.v_proj\.|\.v_(?=bias)": ".value.",
    r"\.qkv\.|\.in_proj_": ".query_key_value.",
    r"\.mlp\.(gate_proj|fc1_g|w1)\.": ".gate.",
    r"\.(mlp\.(fc1|fc1_x|up_proj|weights_in|w12|w2)|intermediate\.dense)\.": ".expand.",
    r"\.(mlp\.(fc2|down_proj|weights_out|w3)|output\.dense)\.": ".reduce.",
    r"\.(layernorm_before|layer_norm1)\.": ".norm1.",
    r"\.(layernorm_after|layer_norm2)\.": ".norm2.",
    r"\.(?:ls(\d)\.gamma|gamma_(\d)|layer_scale(\d)\.lambda1)$": r".layer_scale\1\2\3",
}
IMAGE_TOWER: Renames = {
    r"^(text_model|text_projection|logit_).*|^vision_model\.": "",
    **_BLOCKS,
    r"^(patch_embeddings?(\.projection)?|patch_embed\.proj)\.": "patches.",
    r"^class_embedding$": "cls_token",
    r"^(reg_token|storage_tokens)$": "register_tokens",
    r"^(pre_layrnorm|norm_pre)\.": "norm_before.",
    r"^visual_projection\.": "projection.",
    r"^attn_pool\.latent$": "head.probe",
    r"^attn_pool\.proj\.": "head.output.",
    r"^(attn_pool\.norm|head\.layernorm)\.": "head.norm2.",
    r"^attn_pool\.": "head.",
}
TEXT_TOWER: Renames = {
    r"^(vision_model|visual_projection|logit_bias).*|^text_model\.": "",
    **_BLOCKS,
    r"^token_embedding\.": "tokens.",
    r"^text_projection\.": "head.",
}
CONVNEXT: Renames = {
    r"^(stem\.0|embeddings\.patch_embeddings)\.": "patches.",
    r"^(stem\.1|embeddings\.layernorm)\.": "patches_norm.",
    r"^(?:encoder\.)?stages\.(\d)\.downsampl\w+\.0\.": r"shrink\1_norm.",
    r"^(?:encoder\.)?stages\.(\d)\.downsampl\w+\.1\.": r"shrink\1.",
    r"^(?:encoder\.)?stages\.(\d)\.(?:blocks|layers)\.": r"block\1.",
    r"^head\.norm\.": "layernorm.",
    r"\.(conv_dw|dwconv)\.": ".depthwise.",
    r"\.(norm|layernorm)\.": ".norm2.",
    r"\.(mlp\.fc1|pwconv1)\.": ".expand.",
    r"\.(mlp\.fc2|pwconv2)\.": ".reduce.",
    r"\.(mlp\.)?grn\.": ".response_norm.",
    r"\.(gamma|layer_scale_parameter)$": ".layer_scale",
}
# Our ResNet has the names of timm and torchvision.
RESNET: Renames = {
    r"^embedder\.embedder\.convolution": "conv1",
    r"^embedder\.embedder\.normalization": "bn1",
    r"^encoder\.stages\.(\d)\.layers": lambda found: f"layer{int(found[1]) + 1}",
    r"\.layer\.(\d)\.convolution": lambda found: f".conv{int(found[1]) + 1}",
    r"\.layer\.(\d)\.normalization": lambda found: f".bn{int(found[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    # The layout of `nn.Sequential(*list(resnet.children())[:-1])`.
    r"^0\.": "conv1.",
    r"^1\.": "bn1.",
    r"^([4-7])\.": lambda found: f"layer{int(found[1]) - 3}.",
}

# Some layouts store several dense layers as one.
_FUSED = {"query_key_value": ("query", "key", "value"), "expand": ("gate", "expand")}


def renamed(name: str, renames: Renames) -> str:
    return functools.reduce(lambda name, rename: re.sub(rename[0], rename[1], name), renames.items(), name)


def regrouped(arrays: Mapping[str, np.ndarray], wanted: Collection[str]) -> dict[str, np.ndarray]:
    """Splits or joins dense layers where the `wanted` names ask for that."""
    found = dict(arrays)
    for name, array in arrays.items():
        for fused, parts in _FUSED.items():
            names = [name.replace(f".{fused}.", f".{part}.") for part in parts]
            if names[0] in wanted and names[0] not in arrays and len(array) % len(parts) == 0:
                del found[name]
                found.update(zip(names, np.split(array, len(parts)), strict=True))
    for kind in ("weight", "bias"):  # timm's attention pooling has one layer for the query, and one for the rest.
        if {f"head.q.{kind}", f"head.kv.{kind}"} <= set(found):
            found[f"head.query_key_value.{kind}"] = np.concatenate([found.pop(f"head.{n}.{kind}") for n in ("q", "kv")])
    return found
