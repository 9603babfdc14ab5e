"""Trains PFAN on svhn→mnist exactly as its paper describes it, in PyTorch, and prints the accuracy after each round.

    peer/bin/python benchmarks/peers/torch_pfan.py --data=data

It shares no code with uda-jax, not even the reading of the files. The options stand for what the paper leaves open.
`--method=dann` is a control with the same network and recipe.
"""

import argparse
import gzip
import math
from pathlib import Path

import numpy as np
import scipy.io
import torch
from torch import nn
from torch.nn import functional

BATCH, CLASSES, TEMPERATURE, GROWTH = 128, 10, 1.8, 0.8
Labelled = tuple[torch.Tensor, torch.Tensor]


def read_svhn(data: Path) -> Labelled:
    arrays = scipy.io.loadmat(data / "svhn-subset" / "train_32x32.mat")
    grey = torch.from_numpy(np.einsum("hwcn,c->nhw", arrays["X"], np.array([0.299, 0.587, 0.114], np.float32)))
    images = functional.interpolate(grey[:, None], 28, mode="bilinear", antialias=True)
    return standardised(images), torch.from_numpy(arrays["y"][:, 0] % 10).long()


def read_mnist(data: Path, split: str) -> Labelled:
    def idx(name: str, header: int) -> torch.Tensor:
        content = gzip.decompress((data / "mnist" / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    return standardised(idx("images-idx3", 16).reshape(-1, 1, 28, 28).float()), idx("labels-idx1", 8).long()


def standardised(images: torch.Tensor) -> torch.Tensor:
    variance, mean = torch.var_mean(images, dim=(1, 2, 3), keepdim=True)
    return (images - mean) / (variance + 1).sqrt()


class LeNet(nn.Module):
    """ADDA's LeNet. With `batch_norm` it is that of MSTN's code, in which each domain has a pass of its own."""

    def __init__(self, batch_norm: bool, layer: str) -> None:
        super().__init__()
        norm = nn.BatchNorm2d if batch_norm else nn.Identity
        self.body = nn.Sequential(
            *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), norm(20), nn.ReLU()),
            *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), norm(50), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU()),
        ).to(memory_format=torch.channels_last)
        self.head, self.layer = nn.Linear(500, CLASSES), layer

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the features that are aligned, and the logits."""
        hidden = self.body(images)
        logits = self.head(hidden)
        return logits if self.layer == "logits" else hidden, logits

    @torch.no_grad()
    def on_domain(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Runs a whole domain, in parts that are large enough to give batch norm that domain's statistics."""
        return [torch.cat(each) for each in zip(*map(self, images.split(500)), strict=True)]


def class_means(features: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    members = functional.one_hot(labels, CLASSES).float()
    return members.T @ features / members.sum(0).clamp(min=1)[:, None], members.sum(0) > 0


class Prototypes:
    """One domain's prototypes during a round (Eq. 6 to 8)."""

    def __init__(self, features: torch.Tensor, labels: torch.Tensor) -> None:
        self.centres, self.present = class_means(features, labels)
        self.sums, self.counts = torch.zeros_like(self.centres), torch.zeros(CLASSES)

    def update(self, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        local, seen = class_means(features, labels)
        sums, self.counts = self.sums + local, self.counts + seen
        means = sums / self.counts.clamp(min=1)[:, None]
        share = (seen * functional.cosine_similarity(means, self.centres) ** 2)[:, None]
        centres = share * means + (1 - share) * self.centres
        self.sums, self.centres = sums.detach(), centres.detach()
        return centres


class Round:
    """The easy-to-hard selection of one round (Eq. 1 to 4), and the alignment of its prototypes (Eq. 9)."""

    def __init__(self, number: int, source: torch.Tensor, labels: torch.Tensor, target: torch.Tensor) -> None:
        self.source = Prototypes(source, labels)
        similarity, self.labels = (functional.normalize(target) @ functional.normalize(self.source.centres).T).max(1)
        (self.selected,) = torch.where(similarity >= 1 / (1 + math.exp(-GROWTH * (number + 1))) - 0.01)
        self.target = Prototypes(target[self.selected], self.labels[self.selected])

    def alignment(
        self, source: torch.Tensor, labels: torch.Tensor, target: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        gaps = self.source.update(source, labels) - self.target.update(target, self.labels[rows])
        return gaps[self.target.present].square().sum()


def train(options: argparse.Namespace) -> None:
    torch.manual_seed(options.seed)
    source, source_labels = read_svhn(options.data)
    (target, answers), (test, test_answers) = (read_mnist(options.data, split) for split in ("train", "t10k"))
    lenet, width = LeNet(options.batch_norm, options.layer), CLASSES if options.layer == "logits" else 500
    hidden = [layer for inputs in (width, 500) for layer in (nn.Linear(inputs, 500), nn.ReLU(), nn.Dropout())]
    discriminator = nn.Sequential(*hidden, nn.Linear(500, 1))
    optimiser = torch.optim.SGD([*lenet.parameters(), *discriminator.parameters()], 0.01, 0.9, weight_decay=5e-4)

    def step(progress: float, pool: torch.Tensor, current: Round | None) -> None:
        """Takes one step on Eq. 12. The target's batch is drawn from `pool`, and an empty pool leaves it out."""
        optimiser.param_groups[0]["lr"], ramp = 0.01 / (1 + 10 * progress) ** 0.75, math.tanh(5 * progress)
        rows = torch.randint(len(source), [BATCH])
        (features, logits), labels = lenet(source[rows]), source_labels[rows]
        loss = functional.cross_entropy(logits / (TEMPERATURE if options.method == "pfan" else 1), labels)
        if len(pool):
            rows = pool[torch.randint(len(pool), [BATCH])]
            target_features, _ = lenet(target[rows])
            both = torch.cat([features, target_features])
            of_source, of_target = discriminator(2 * both.detach() - both).chunk(2)  # This reverses the gradient.
            loss += ramp * (functional.softplus(-of_source).mean() + functional.softplus(of_target).mean())
            if current:
                loss += options.alignment_weight * ramp * current.alignment(features, labels, target_features, rows)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    def print_accuracy(title: str) -> None:
        print(f"{title}: {(lenet.on_domain(test)[1].argmax(1) == test_answers).float().mean():.1%}", flush=True)

    for _ in range(options.pretraining):
        step(0.0, torch.arange(0), None)
    print_accuracy("After the first stage")
    for number in range(1, options.rounds + 1):
        title, current, pool = f"Round {number}", None, torch.arange(len(target))
        if options.method == "pfan":
            current = Round(number, lenet.on_domain(source)[0], source_labels, lenet.on_domain(target)[0])
            pool = current.selected
            right = (current.labels == answers)[pool].sum()  # The target's labels only score.
            title += f", with {len(pool)} images selected, of which {right} have the right label"
        for done in range(options.steps):
            step((number - 1 + done / options.steps) / options.rounds, pool, current)
        print_accuracy(title)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--method", choices=("pfan", "dann"), default="pfan")
    parser.add_argument("--layer", choices=("hidden", "logits"), default="hidden", help="which is aligned")
    parser.add_argument("--batch-norm", action="store_true", help="add batch norm by domain, as MSTN's code does")
    parser.add_argument("--alignment-weight", type=float, default=1.0, help="the final γ, which is 1 in the paper")
    parser.add_argument("--pretraining", type=int, default=1000, help="the steps of the first stage")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=400, help="the steps of each round")
    parser.add_argument("--seed", type=int, default=0)
    train(parser.parse_args())


if __name__ == "__main__":
    main()
