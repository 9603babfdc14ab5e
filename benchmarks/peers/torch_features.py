"""Writes a PyTorch model's weights and its features of some images. It needs an environment with PyTorch."""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image


def alexnet_features(folder: Path, pixels: torch.Tensor) -> torch.Tensor:
    import torchvision

    model = torchvision.models.alexnet().eval()
    model.load_state_dict(safetensors.torch.load_file(folder / "weights.safetensors"))
    model.classifier[6] = torch.nn.Identity()
    preset = torchvision.models.AlexNet_Weights.IMAGENET1K_V1.transforms()
    return model(torchvision.transforms.functional.normalize(pixels, preset.mean, preset.std)).detach()


@torch.no_grad()
def features_of_files(folder: Path, name: str) -> torch.Tensor:
    """With the library's own preprocessing. For a text tower, it also writes the tokens and logits of `texts.json`."""
    import timm
    import transformers

    images = [Image.open(path).convert("RGB") for path in json.loads((folder / "files.json").read_text())]
    if name.startswith("timm/"):
        network = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        return network(torch.stack(list(map(transform, images))))
    model = transformers.AutoModel.from_pretrained(name).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    pixels = processor(images, return_tensors="pt").pixel_values
    if not hasattr(model, "text_model"):
        outputs = model(pixels)
        return outputs.last_hidden_state[:, 0] if model.config.model_type == "vit" else outputs.pooler_output.flatten(1)
    texts = [text.lower() for text in json.loads((folder / "texts.json").read_text())]
    options = {"padding": "max_length", "max_length": 64, "truncation": True, "return_tensors": "pt"}
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts, **options).input_ids
    outputs = model(tokens, pixels)
    np.savez(folder / "texts.npz", tokens=tokens, logits=outputs.logits_per_image - model.logit_bias)
    return outputs.vision_model_output.pooler_output


def main(folder: Path, backbone: str, weights: str) -> None:
    if "/" in backbone:
        np.save(folder / "features.npy", features_of_files(folder, backbone).numpy())
        return
    pixels = torch.from_numpy(np.load(folder / "pixels.npy")).permute(0, 3, 1, 2) / 255
    if backbone == "alexnet":
        np.save(folder / "features.npy", alexnet_features(folder, pixels).numpy())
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
