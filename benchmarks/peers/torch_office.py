"""Runs SCDA with ResNet-50 on amazon→webcam in PyTorch, from reading the files to printing the accuracy.

Arguments: `DATA STEPS BATCH plain|tuned`"""

import sys

import timm
import torch
from torch_scda import Model, batches, photos


def main(data: str, steps: int, batch: int, tuned: bool) -> None:
    backbone = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0)
    model = Model(backbone, 2048, steps, tuned=tuned, per_pair=not tuned)
    source, target = (batches(photos(data, domain, train=True), batch, steps) for domain in ("amazon", "webcam"))
    for (images, labels), (unlabelled, _) in zip(source, target, strict=True):
        model.step(images, labels, unlabelled)
    model.eval()
    with torch.inference_mode():
        scored = batches(photos(data, "webcam", train=False), batch, None)
        right = torch.cat([model.head(model.features(images)).argmax(1) == labels for images, labels in scored])
    print(right.float().mean().item())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "tuned")
