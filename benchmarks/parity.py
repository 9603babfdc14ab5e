"""Compares our backbones' features with those of timm, torchvision or transformers, on two photos and a folder.

python benchmarks/parity.py --peer-python=peer/bin/python --images=data/pairs/corn
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from sklearn.datasets import load_sample_images

from uda_jax import extract_features
from uda_jax.data.augment import evaluation_view
from uda_jax.data.decode import decode
from uda_jax.data.domain import content_hash
from uda_jax.data.folders import list_images
from uda_jax.data.resizing import Resizing
from uda_jax.data.settings import DataSettings
from uda_jax.data.stores import Folder
from uda_jax.models.architectures import BACKBONES
from uda_jax.models.backbones import ModelSettings, architecture_of, initial_variables
from uda_jax.models.layers import unit_length
from uda_jax.models.texts import embed_texts, token_numbers
from uda_jax.settings.defaults import settings_of

WEIGHTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet34": "none",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet50:paper": "timm/resnet50.tv_in1k",
    "resnet101": "none",
    "resnet152": "none",
    "alexnet": "none",
}
# These are compared from the image files on, with their repositories' own preprocessing.
REPOSITORIES = [
    *("google/vit-base-patch16-224", "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"),
    *("facebook/dinov2-small", "facebook/dinov2-base", "facebook/dinov2-with-registers-small"),
    *("google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"),
    *("timm/convnext_tiny.fb_in1k", "timm/resnet18.a1_in1k", "microsoft/resnet-50"),
]
TEXTS = [
    "this is a photo of a temple",
    "this is a photo of a flower",
    "A Desk-Lamp, (LED); 40 W!",
    "  crème   brûlée_2 ",
    "very " * 70 + "long",
]
_ALEXNET_SHAPES = {
    "features.0": (64, 3, 11, 11),
    "features.3": (192, 64, 5, 5),
    "features.6": (384, 192, 3, 3),
    "features.8": (256, 384, 3, 3),
    "features.10": (256, 256, 3, 3),
    "classifier.1": (4096, 9216),
    "classifier.4": (4096, 4096),
    "classifier.6": (1000, 4096),
}


def write_random_alexnet(path: str) -> None:
    """Writes random weights in torchvision's layout. They are the same on every machine and keep activations near 1."""
    random, weights = np.random.RandomState(0), {}
    for name, shape in _ALEXNET_SHAPES.items():
        limit = (6 / np.prod(shape[1:])) ** 0.5
        weights[f"{name}.weight"] = random.uniform(-limit, limit, shape).astype(np.float32)
        weights[f"{name}.bias"] = random.uniform(-0.1, 0.1, shape[0]).astype(np.float32)
    safetensors.numpy.save_file(weights, path)


def compare_texts(model: ModelSettings, features: np.ndarray, theirs: Mapping[str, np.ndarray]) -> None:
    tower: Any = architecture_of(model).text_tower
    same = np.array_equal(token_numbers(model.weights, TEXTS, tower())[0], theirs["tokens"])
    logits = unit_length(features) @ embed_texts(model, TEXTS, lambda count: None).T
    print(f"    texts: same tokens {same}, logits off by {np.abs(logits - theirs['logits']).max():.1e}")


def compare_from_files(name: str, files: list[str], peer: list[Any]) -> None:
    with tempfile.TemporaryDirectory() as folder, jax.default_matmul_precision("highest"):
        Path(folder, "files.json").write_text(json.dumps(files))
        Path(folder, "texts.json").write_text(json.dumps(TEXTS))
        subprocess.run([*peer, folder, name, name], check=True)
        theirs = np.load(f"{folder}/features.npy")
        difference = np.abs(extract_features(files, name, config={"train.precision": "float32"}) - theirs).max()
        print(f"{name}: off by {difference:.1e}, in up to {theirs.max():.1f}", flush=True)
        if Path(folder, "texts.npz").exists():
            compare_texts(settings_of({"model.backbone": name}).model, theirs, np.load(f"{folder}/texts.npz"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--backbones", nargs="+", default=[*WEIGHTS, *REPOSITORIES], help="or any name on the hub")
    parser.add_argument("--image-size", type=int, default=224)
    arguments = parser.parse_args()
    side = arguments.image_size
    listing = list_images("--images", Folder(arguments.images), "images")
    chosen = sorted(range(len(listing.files)), key=lambda index: content_hash(listing.read(index)))[:14]
    peer = [arguments.peer_python, Path(__file__).parent / "peers" / "torch_features.py"]
    photos = [photo[100 : 100 + side, 200 : 200 + side] for photo in load_sample_images().images]
    pixels = np.stack(photos + [decode(listing.read(index), Resizing(side)) for index in chosen])

    for choice in arguments.backbones:
        if choice not in WEIGHTS:
            compare_from_files(choice, list(map(listing.path, chosen)), peer)
            continue
        backbone, weights = choice.partition(":")[0], WEIGHTS[choice]
        with tempfile.TemporaryDirectory() as folder, jax.default_matmul_precision("highest"):
            np.save(f"{folder}/pixels.npy", pixels)
            if backbone == "alexnet":
                write_random_alexnet(f"{folder}/weights.safetensors")
            subprocess.run([*peer, folder, backbone, weights], check=True)
            theirs = np.load(f"{folder}/features.npy")
            model = ModelSettings(backbone, f"{folder}/weights.safetensors" if weights == "none" else weights)
            images = evaluation_view(jax.numpy.asarray(pixels), DataSettings(image_size=side))
            variables = initial_variables(model, side, seed=0)
            for on_one_cpu in (False, True) if backbone != "alexnet" else (False,):
                encode = jax.jit(BACKBONES[backbone].build(on_one_cpu=on_one_cpu).apply, static_argnames="train")
                difference = np.abs(encode(variables, images, train=False).pooled - theirs).max()
                print(f"{backbone}, {weights=}, {on_one_cpu=}: off by {difference:.1e}, in up to {theirs.max():.1f}")
        if weights != "none" or backbone == "alexnet":  # Prints the reference values for tests/models.
            for features in theirs[:2]:
                strongest = {int(index): round(float(features[index]), 4) for index in np.argsort(-features)[:6]}
                print(f"    their mean {features.mean():.5f} and strongest features {strongest}")


if __name__ == "__main__":
    main()
