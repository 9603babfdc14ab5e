"""SCDA's training step in PyTorch, timed. Runs in an environment with PyTorch, and prints steps per second as JSON.

`plain` is the usual loop: float32, and DataLoader workers that decode and augment. `tuned` adds bfloat16,
channels-last, compilation and a fused optimiser. `tuned_no_input` is `tuned` on one batch that is already on the
device. All three have a vectorised PDD.
"""

import argparse
import itertools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import timm
import torch
from torch.nn import functional
from torchvision import datasets, transforms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def batches(folder: Path, batch_size: int, side: int) -> Iterator:
    stored_side = round(side * 256 / 224)
    transform = transforms.Compose(
        [
            transforms.Resize((stored_side, stored_side)),
            transforms.RandomResizedCrop(side),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    images = datasets.ImageFolder(folder / "images" if (folder / "images").is_dir() else folder, transform)
    # One long pass, so that the workers never start again.
    sampler = torch.utils.data.RandomSampler(images, num_samples=10**7)
    workers = max(1, (os.cpu_count() or 1) // 2 - 1)
    loader = torch.utils.data.DataLoader(
        images, batch_size, sampler=sampler, num_workers=workers, pin_memory=DEVICE == "cuda"
    )
    return ((x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True)) for x, y in loader)


def mean_js(left: torch.Tensor, right: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
    log_p, log_q = left.log_softmax(1)[:, None], right.log_softmax(1)[None]
    log_m = ((log_p.exp() + log_q.exp()) / 2).log()
    js = (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(2) / 2
    return (js * pairs).sum() / pairs.sum().clamp(min=1)


def scda_loss(features: torch.Tensor, classifier: torch.nn.Module, labels: torch.Tensor) -> torch.Tensor:
    source_logits, target_logits = classifier(features).chunk(2)
    source, target = classifier(2 * features.detach() - features).chunk(2)  # Reverses the gradient.
    confidence, pseudo_labels = target.softmax(1).max(1)
    intra = mean_js(source / 10, source / 10, (labels[:, None] == labels).triu(1))
    inter = mean_js(source / 10, target / 10, (labels[:, None] == pseudo_labels) & (confidence >= 0.8))
    p = target_logits.softmax(1)
    information = (p * (p + 1e-8).log()).sum(1).mean() - (p.mean(0) * (p.mean(0) + 1e-8).log()).sum()
    return functional.cross_entropy(source_logits, labels) - 0.1 * 100 * (intra + inter) - 0.1 * information


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--root", type=Path)
    parser.add_argument("--backbone")
    for name in ("--batch-size", "--image-size", "--steps", "--repeats"):
        parser.add_argument(name, type=int)
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    loaders = [
        batches(arguments.root / name, arguments.batch_size, arguments.image_size) for name in ("amazon", "webcam")
    ]
    loaded = zip(*loaders, strict=True)

    def rates(tuned: bool, inputs: dict[str, Iterator]) -> dict[str, list[float]]:
        backbone = timm.create_model(arguments.backbone, num_classes=0)
        bottleneck = [torch.nn.Linear(backbone.num_features, 256), torch.nn.BatchNorm1d(256), torch.nn.ReLU()]
        layout = torch.channels_last if tuned else torch.contiguous_format
        network = torch.nn.Sequential(backbone, *bottleneck).to(DEVICE, memory_format=layout)
        classifier = torch.nn.Linear(256, 31).to(DEVICE)
        parameters = [*network.parameters(), *classifier.parameters()]
        optimiser = torch.optim.SGD(parameters, 1e-3, 0.9, weight_decay=1e-3, nesterov=True, fused=tuned or None)
        forward, loss = (torch.compile(network), torch.compile(scda_loss)) if tuned else (network, scda_loss)

        def steps_per_second(batches: Iterator) -> float:
            started = time.perf_counter()
            for (source, labels), (target, _) in itertools.islice(batches, arguments.steps):
                with torch.autocast(DEVICE, torch.bfloat16, enabled=tuned and DEVICE == "cuda"):
                    features = forward(torch.cat([source, target]).contiguous(memory_format=layout))
                optimiser.zero_grad()
                loss(features.float(), classifier, labels).backward()
                optimiser.step()
            classifier.weight.sum().item()  # Waits for the device.
            return arguments.steps / (time.perf_counter() - started)

        return {
            name: [steps_per_second(each) for _ in range(arguments.repeats + 1)][1:] for name, each in inputs.items()
        }

    resident = itertools.repeat(next(loaded))
    print(json.dumps(rates(False, {"plain": loaded}) | rates(True, {"tuned": loaded, "tuned_no_input": resident})))


if __name__ == "__main__":
    main()
