"""Small random models of every family, as transformers and timm save them, with those libraries' own features.

    peer/bin/python tests/models/small_models.py

That command needs PyTorch, and writes `small_models.json`. The file holds each model's config files and the names and
shapes of its weights. The values of the weights follow from their names, so the tests can write them again.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image
from sklearn.datasets import load_sample_images

RECORD = Path(__file__).with_suffix(".json")
TEXTS = ["a temple", "a red flower " * 4]
_WORDS = ["<pad>", "a", "temple", "red", "flower", "<start>", "<end>"]


def write_photos(folder):
    """Their sizes make the libraries round a crop's corner in different ways."""
    temple, flower = load_sample_images().images
    paths = [folder / "temple.png", folder / "flower.png"]
    for path, pixels in zip(paths, (temple[:200, 100:395], flower[100:397, 200:407]), strict=True):
        Image.fromarray(np.array(pixels)).save(path)
    return paths


def weights_of(shapes):
    def drawn(name, shape):
        values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
        if len(shape) > 1 and name.endswith("weight") and "grn" not in name:
            return values * (3 / np.prod(shape[1:])) ** 0.5
        return 1 + values / 2 if name.endswith(("weight", "running_var")) else values / 2

    return {name: np.array(drawn(name, shape), np.float32) for name, shape in shapes.items()}


def write_model(name, folder):
    """Writes the model as its library saved it, and returns its record."""
    record = json.loads(RECORD.read_text())[name]
    folder.mkdir(parents=True)
    for file, content in record["files"].items():
        (folder / file).write_text(json.dumps(content))
    safetensors.numpy.save_file(weights_of(record["shapes"]), folder / "model.safetensors")
    return record


def _models_of_transformers():
    import transformers as library

    tower = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    images, texts = tower | {"image_size": 32, "patch_size": 8}, tower | {"vocab_size": 7, "max_position_embeddings": 8}
    texts |= {"pad_token_id": 0, "bos_token_id": 5, "eos_token_id": 6}
    dinov2 = {key: value for key, value in images.items() if key != "intermediate_size"} | {"image_size": 56}
    both, stages = (
        {"vision_config": images, "text_config": texts},
        {"hidden_sizes": [4, 8, 8, 12], "depths": [1, 1, 2, 1]},
    )
    square, cropped = {"size": {"height": 32, "width": 32}}, {"size": {"shortest_edge": 37}, "crop_size": 32}
    whole = library.ViTImageProcessorPil(**square, image_mean=[0.7, 0.5, 0.6], image_std=[0.2, 0.3, 0.1])
    bit, clip = library.BitImageProcessorPil(**cropped), library.CLIPImageProcessorPil(**cropped)
    siglip, convnext = (
        library.SiglipImageProcessorPil(**square),
        library.ConvNextImageProcessorPil(size={"shortest_edge": 64}),
    )
    dinov3 = images | {"num_register_tokens": 2}
    return {
        "vit": ("ViTForImageClassification", images | {"qkv_bias": False}, whole),
        "dinov2 with swiglu": ("Dinov2Model", dinov2 | {"use_swiglu_ffn": True}, bit),
        "dinov2 with registers": ("Dinov2WithRegistersModel", dinov2, bit),
        "dinov3": ("DINOv3ViTModel", dinov3, whole),
        "dinov3 with swiglu": ("DINOv3ViTModel", dinov3 | {"use_gated_mlp": True, "hidden_act": "silu"}, whole),
        "clip": ("CLIPModel", both | {"projection_dim": 12}, clip),
        "clip without texts": ("CLIPVisionModel", images, clip),
        "siglip": ("SiglipModel", both, siglip),
        "siglip without texts": ("SiglipVisionModel", images, siglip),
        "siglip classifier": ("SiglipForImageClassification", both, siglip),
        "convnext": ("ConvNextForImageClassification", stages, convnext),
        "convnext v2": ("ConvNextV2Model", stages, convnext),
    }


def _of_transformers(kind, options, processor, folder, photos):
    import tokenizers
    import torch
    import transformers

    kind = getattr(transformers, kind)
    kind(kind.config_class(**options)).save_pretrained(folder)
    processor.save_pretrained(folder)
    shapes, model = _reseed(folder), kind.from_pretrained(folder).eval()
    pixels = processor(list(map(Image.open, photos)), return_tensors="pt").pixel_values
    if hasattr(model, "classifier"):
        model.classifier = torch.nn.Identity()
        return {"shapes": shapes, "features": model(pixels).logits.tolist()}
    if not hasattr(model, "text_model"):
        return {"shapes": shapes, "features": model(pixels).pooler_output.tolist()}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(_WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "<start> $A <end>", None, [("<start>", 5), ("<end>", 6)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    numbers = tokenizer(TEXTS, padding="max_length", max_length=8, truncation=True, return_tensors="pt").input_ids
    logits = model(numbers, pixels).logits_per_image - getattr(model, "logit_bias", 0)
    features = model.get_image_features(pixels).pooler_output
    return {"shapes": shapes, "features": features.tolist(), "logits": logits.tolist()}


_TOWER, _STAGES = (
    {"embed_dim": 16, "depth": 2, "num_heads": 2, "img_size": 32},
    {"dims": [4, 8, 8, 12], "depths": [1, 1, 2, 1]},
)
_MODELS_OF_TIMM = {
    "vit": ("vit_base_patch8_224", _TOWER),
    "vit with mean pooling": ("vit_base_patch8_224", _TOWER | {"global_pool": "avg"}),
    "vit with mean and max": ("vit_base_patch8_224", _TOWER | {"global_pool": "avgmax", "reg_tokens": 2}),
    "vit without a class token": ("vit_medium_patch16_gap_256", _TOWER),
    "deit3": ("deit3_small_patch16_224", _TOWER),
    "dinov2 with registers and swiglu": ("vit_giant_patch14_reg4_dinov2", _TOWER | {"img_size": 28, "mlp_ratio": 3}),
    "dinov3": ("vit_small_patch16_dinov3_qkvb", _TOWER | {"global_pool": "token"}),
    "dinov3 with swiglu": ("vit_small_plus_patch16_dinov3", _TOWER),
    "clip": ("vit_base_patch16_clip_quickgelu_224", _TOWER),
    "siglip": ("vit_base_patch16_siglip_224", _TOWER),
    "siglip 2": ("vit_so400m_patch16_siglip_256", _TOWER),
    "convnext": ("convnext_atto", _STAGES),
    "convnext v2": ("convnextv2_tiny", _STAGES),
}


def _of_timm(name, arguments, folder, photos):
    import timm
    import torch

    model = timm.create_model(name, num_classes=3, **arguments)
    model.pretrained_cfg["input_size"] = 3, *[arguments.get("img_size", 64)] * 2
    timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    shapes, model = _reseed(folder), timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return {"shapes": shapes, "features": model(torch.stack([transform(Image.open(path)) for path in photos])).tolist()}


def _reseed(folder):
    shapes = {name: array.shape for name, array in safetensors.numpy.load_file(folder / "model.safetensors").items()}
    safetensors.numpy.save_file(weights_of(shapes), folder / "model.safetensors", {"format": "pt"})
    return dict(sorted(shapes.items()))


def main():
    makers = {f"transformers {name}": (_of_transformers, *its) for name, its in _models_of_transformers().items()}
    makers |= {f"timm {name}": (_of_timm, *its) for name, its in _MODELS_OF_TIMM.items()}
    lines = []
    for name, (make, *arguments) in makers.items():
        with tempfile.TemporaryDirectory() as folder:
            record = make(*arguments, Path(folder), write_photos(Path(folder)))
            record["files"] = {path.name: json.loads(path.read_text()) for path in sorted(Path(folder).glob("*.json"))}
        for key in record.keys() & {"features", "logits"}:
            record[key] = np.round(record[key], 6).tolist()
        lines.append(f"{json.dumps(name)}: {json.dumps(record, separators=(',', ':'))}")
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
