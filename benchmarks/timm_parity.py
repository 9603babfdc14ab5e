"""Compares each ResNet's features with timm's, on scikit-learn's two photos and on a folder of images.

python benchmarks/timm_parity.py --peer-python=/path/to/env-with-timm/bin/python --images=data/office31
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_sample_images

from uda_jax.data._augment import evaluation_view
from uda_jax.data._datasets import DataSettings
from uda_jax.data._decode import decode
from uda_jax.data._domain import in_content_order
from uda_jax.data._folders import find_images
from uda_jax.models._backbones import BACKBONES, ModelSettings, initial_variables

WEIGHTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet34": "none",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet101": "none",
    "resnet152": "none",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--images", type=Path, required=True)
    arguments = parser.parse_args()
    files = in_content_order(find_images("--images", arguments.images))[:14]
    photos = [photo[100:324, 200:424] for photo in load_sample_images().images]
    pixels = np.stack(photos + [decode((arguments.images / file.path).read_bytes(), 224) for file in files])

    for backbone, weights in WEIGHTS.items():
        with tempfile.TemporaryDirectory() as folder, jax.default_matmul_precision("highest"):
            np.save(f"{folder}/pixels.npy", pixels)
            peer = Path(__file__).parent / "peers" / "timm_features.py"
            subprocess.run([arguments.peer_python, peer, folder, backbone, weights], check=True)
            theirs = np.load(f"{folder}/features.npy")
            model = ModelSettings(backbone, f"{folder}/weights.safetensors" if weights == "none" else weights)
            images = evaluation_view(jax.numpy.asarray(pixels), DataSettings())
            ours: Any = BACKBONES[backbone].build().apply(initial_variables(model, seed=0), images, train=False)
        difference = np.abs(ours.pooled - theirs).max()
        print(f"{backbone}, weights {weights}: largest difference {difference:.1e}, largest feature {theirs.max():.1f}")
        if weights != "none":  # The numbers that tests/models/test_resnet.py holds.
            for features in theirs[:2]:
                strongest = {int(index): round(float(features[index]), 4) for index in np.argsort(-features)[:6]}
                print(f"    timm's mean {features.mean():.5f} and strongest features {strongest}")


if __name__ == "__main__":
    main()
