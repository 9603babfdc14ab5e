"""Writes a PyTorch model's weights and its features of some images. It needs an environment with PyTorch."""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch


def alexnet_features(folder: Path, pixels: torch.Tensor) -> torch.Tensor:
    import torchvision

    model = torchvision.models.alexnet().eval()
    model.load_state_dict(safetensors.torch.load_file(folder / "weights.safetensors"))
    model.classifier[6] = torch.nn.Identity()
    preset = torchvision.models.AlexNet_Weights.IMAGENET1K_V1.transforms()
    return model(torchvision.transforms.functional.normalize(pixels, preset.mean, preset.std)).detach()


@torch.no_grad()
def transformer_features(folder: Path, weights: str, pixels: torch.Tensor) -> torch.Tensor:
    """For a model with a text tower, it also writes the tokens and embeddings of the texts in `texts.json`."""
    import transformers

    model = transformers.AutoModel.from_pretrained(weights).eval()
    processing = transformers.ImageProcessingMixin.get_image_processor_dict(weights)[0]
    mean, std = (torch.tensor(processing[name])[:, None, None] for name in ("image_mean", "image_std"))
    images = (pixels - mean) / std
    if not hasattr(model, "text_model"):
        return model(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(weights), (folder / "texts.json").read_text()
    tokens = tokenizer(json.loads(texts), padding="max_length", truncation=True, return_tensors="pt").input_ids
    outputs = model(tokens, images, interpolate_pos_encoding=True)
    np.savez(folder / "texts.npz", tokens=tokens, logits=outputs.logits_per_image - model.logit_bias)
    return outputs.vision_model_output.pooler_output


def main(folder: Path, backbone: str, weights: str) -> None:
    pixels = torch.from_numpy(np.load(folder / "pixels.npy")).permute(0, 3, 1, 2) / 255
    if backbone == "alexnet":
        np.save(folder / "features.npy", alexnet_features(folder, pixels).numpy())
        return
    if not backbone.startswith("resnet"):
        np.save(folder / "features.npy", transformer_features(folder, weights, pixels).numpy())
        return
    import timm

    torch.manual_seed(0)
    if weights == "none":
        # timm starts each block's last scale at 0, which would hide every mistake inside a block.
        model = timm.create_model(backbone, num_classes=0, zero_init_last=False)
    else:
        model = timm.create_model(f"hf-hub:{weights}", pretrained=True, num_classes=0)
    mean, std = (torch.tensor(model.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    images = (pixels - mean) / std
    with torch.no_grad():
        if weights == "none":
            torch.optim.swa_utils.update_bn([images], model)  # Keeps a deep random network's activations near 1.
        np.save(folder / "features.npy", model.eval()(images).numpy())
    safetensors.torch.save_file(model.state_dict(), folder / "weights.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
