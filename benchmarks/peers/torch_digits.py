"""Runs the warped recipe on mnist→usps as a plain PyTorch loop, from reading the files to printing the accuracy.

Arguments: `DATA STEPS scda|pfan`
"""

import gzip
import math
import sys
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch_scda import DEVICE, batches, reversed_gradient, scda_loss
from torchvision import transforms

PRETRAINING, ROUNDS = 0.15, 20
PLAIN = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.459, 0.226)])
WARP = transforms.RandomAffine(10, (0.06, 0.06), (0.64, 1.57), 11, transforms.InterpolationMode.BILINEAR)


class Digits(torch.utils.data.Dataset):
    def __init__(self, pixels: np.ndarray, labels: np.ndarray, sample: int | None = None) -> None:
        rows = np.random.default_rng(0).permutation(len(labels))[:sample]
        self.images = [Image.fromarray(each).resize((28, 28), Image.Resampling.BILINEAR) for each in pixels[rows]]
        self.labels = torch.from_numpy(labels[rows].astype(np.int64))
        self.unwarped = torch.stack([PLAIN(image) for image in self.images]).to(DEVICE)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        return PLAIN(WARP(self.images[index])), self.labels[index], index


def read(data: Path) -> tuple[Digits, Digits, Digits]:
    def idx(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((data / "mnist" / name).read_bytes()), np.uint8, offset=header)

    def usps(split: str) -> tuple[np.ndarray, np.ndarray]:
        with h5py.File(data / "usps" / "usps.h5") as file:
            return (255 * file[f"{split}/data"][:]).astype(np.uint8).reshape(-1, 16, 16), file[f"{split}/target"][:]

    mnist = idx("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28), idx("train-labels-idx1-ubyte.gz", 8)
    return Digits(*mnist, 2000), Digits(*usps("train"), 1800), Digits(*usps("test"))


@torch.inference_mode()
def features_of(lenet: nn.Module, digits: Digits) -> torch.Tensor:
    features = torch.cat([lenet.eval()(part) for part in digits.unwarped.split(256)])
    lenet.train()
    return features


def class_means(features: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    members = functional.one_hot(labels, 10).float()
    return members.T @ features / members.sum(0).clamp(min=1)[:, None], members.sum(0) > 0


class Prototypes:
    def __init__(self, features: torch.Tensor, labels: torch.Tensor) -> None:
        self.centres, self.present = class_means(features, labels)
        self.means, self.counts = torch.zeros_like(self.centres), torch.zeros_like(self.present, dtype=torch.long)

    def update(self, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        local, seen = class_means(features, labels)
        self.counts = self.counts + seen
        means = self.means + (seen / self.counts.clamp(min=1))[:, None] * (local - self.means)
        share = (seen * torch.where(self.present, functional.cosine_similarity(means, self.centres) ** 2, 1))[:, None]
        centres = share * means + (1 - share) * self.centres
        self.centres, self.means, self.present = centres.detach(), means.detach(), self.present | seen
        return centres


class Round:
    """One round of PFAN: its easy-to-hard selection of target images, and the prototypes computed from them."""

    def __init__(self, number: int, source: torch.Tensor, labels: torch.Tensor, target: torch.Tensor) -> None:
        self.number, self.source = number, Prototypes(source, labels)
        similarity, self.labels = (functional.normalize(target) @ functional.normalize(self.source.centres).T).max(1)
        self.selected = similarity >= 1 / (1 + math.exp(-0.8 * (number + 1))) - 0.01
        for label in range(10):
            (members,) = torch.where(self.labels == label)
            quota = math.ceil(0.8 * number / ROUNDS * len(members))
            self.selected[members[similarity[members].topk(quota).indices]] = True
        self.target = Prototypes(target[self.selected], self.labels[self.selected])

    def alignment(self, features: torch.Tensor, labels: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        (source, target), chosen = features.chunk(2), self.selected[index]
        gaps = self.source.update(source, labels) - self.target.update(target[chosen], self.labels[index][chosen])
        return 100 * gaps[self.source.present & self.target.present].square().mean()


def main(data: Path, steps: int, method: str) -> None:
    torch.manual_seed(0)
    source, target, test = read(data)
    lenet = nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.BatchNorm2d(20), nn.ReLU()),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.BatchNorm2d(50), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(800, 500), nn.BatchNorm1d(500), nn.ReLU()),
    )
    hidden = [layer for width in (500, 256) for layer in (nn.Linear(width, 256), nn.ReLU(), nn.Dropout())]
    head, discriminator = nn.Linear(500, 10), nn.Sequential(*hidden, nn.Linear(256, 1))
    everything = nn.ModuleList([lenet, head, discriminator]).to(DEVICE)
    optimiser = torch.optim.SGD(everything.parameters(), 0.03, 0.9, weight_decay=0.003)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: (1 + 30 * step / steps) ** -0.75)
    targets, is_source = batches(target, 32), (torch.arange(64, device=DEVICE) < 32).float()[:, None]
    current: Any = None

    for step, (images, labels, _) in enumerate(batches(source, 32, steps)):
        adapted = (step / steps - PRETRAINING) / (1 - PRETRAINING)
        if method == "scda":
            features = lenet(torch.cat([images, next(targets)[0]]))
            loss = scda_loss(features, head, labels, torch.tensor(step / steps, device=DEVICE), per_pair=True)
        elif adapted < 0:
            loss = functional.cross_entropy(head(lenet(images)) / 1.8, labels)
        else:
            number, ramp = int(adapted * ROUNDS) + 1, math.tanh(5 * adapted)
            if current is None or current.number < number:
                labelled = features_of(lenet, source).clone(), source.labels.to(DEVICE)
                current = Round(number, *labelled, features_of(lenet, target).clone())
            unlabelled, _, index = next(targets)
            features = lenet(torch.cat([images, unlabelled]))
            domains = discriminator(reversed_gradient(features, ramp))
            loss = functional.cross_entropy(head(features[:32]) / 1.8, labels)
            loss += functional.binary_cross_entropy_with_logits(domains, is_source)
            loss += ramp * current.alignment(features, labels, index)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    print((head(features_of(lenet, test).clone()).argmax(1).cpu() == test.labels).float().mean().item())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
