"""The PyTorch side of `peer_losses.py`. It prints each task's accuracy at the last step.

Arguments: `METHOD FEATURES.npz...`
"""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from pytorch_adapt.hooks import ADDAHook
from pytorch_adapt.layers import BatchSpectralLoss, CORALLoss
from pytorch_adapt.models import Discriminator
from torch_scda import DEVICE, Model

STEPS, BATCH = 3000, 32
PENALTIES: dict[str, Callable[[torch.Tensor, torch.Tensor], Any]] = {
    "both_domains": lambda source, target: 0,  # The target affects only batch norm's statistics.
    "ddc": lambda source, target: 0.25 * (source.mean(0) - target.mean(0)).square().sum(),  # Not in pytorch-adapt.
    "coral": lambda source, target: 10 * CORALLoss()(source, target),
    "bsp": lambda source, target: 2e-4 * sum(map(BatchSpectralLoss(), (source, target))),
}


def shuffled(count: int) -> Iterator[list[int]]:
    indices = iter(torch.utils.data.RandomSampler(range(count), num_samples=STEPS * BATCH))
    return (list(itertools.islice(indices, BATCH)) for _ in range(STEPS))


def train(model: Model, method: str, batches: Iterator[tuple[torch.Tensor, ...]]) -> None:
    for source, labels, target in batches:
        if method == "source_only":
            features, penalty = model.bottleneck(source), 0
        else:
            features, others = model.bottleneck(torch.cat([source, target])).chunk(2)
            penalty = PENALTIES[method](features, others)
        model.optimiser.zero_grad()
        (torch.nn.functional.cross_entropy(model.head(features), labels.long()) + penalty).backward()
        model.optimiser.step()
        model.schedule.step()


def train_adda(model: Model, batches: Iterator[tuple[torch.Tensor, ...]]) -> None:
    train(model, "source_only", itertools.islice(batches, STEPS // 2))
    models = {"G": copy.deepcopy(model.bottleneck), "T": model.bottleneck, "D": Discriminator(256, 1024).to(DEVICE)}
    of_d, of_t = ([torch.optim.Adam(models[name].parameters(), 2e-4, (0.5, 0.999), fused=True)] for name in "DT")
    hook = ADDAHook(d_opts=of_d, g_opts=of_t, threshold=-1)  # As in the paper, every step updates the encoder.
    domains = {"src_domain": torch.zeros(BATCH, device=DEVICE), "target_domain": torch.ones(BATCH, device=DEVICE)}
    for source, _, target in batches:
        hook(models | domains | {"src_imgs": source, "target_imgs": target})


def accuracy(method: str, file: str) -> float:
    torch.manual_seed(0)
    source, labels, target, answers = (torch.from_numpy(array).to(DEVICE) for array in np.load(file).values())
    model = Model(torch.nn.Identity(), source.shape[1], STEPS, tuned=True, per_pair=False)
    pairs = zip(shuffled(len(source)), shuffled(len(target)), strict=True)
    batches = ((source[labelled], labels[labelled], target[unlabelled]) for labelled, unlabelled in pairs)
    if method == "adda":
        train_adda(model, batches)
    else:
        train(model, method, batches)
    model.eval()
    return (model.head(model.bottleneck(target)).argmax(1) == answers).float().mean().item()


if __name__ == "__main__":
    print(*(accuracy(sys.argv[1], file) for file in sys.argv[2:]))
