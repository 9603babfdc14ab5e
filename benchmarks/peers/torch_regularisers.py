"""The peer's side of `peer_losses.py`: `METHOD FEATURES.npz...`. It prints each task's accuracy at the last step."""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from pytorch_adapt.layers import BatchSpectralLoss, CORALLoss
from torch_scda import DEVICE, Model

STEPS, BATCH = 3000, 32
PENALTIES: dict[str, Callable[[torch.Tensor, torch.Tensor], Any]] = {
    "both_domains": lambda source, target: 0,  # The target reaches batch norm alone.
    "ddc": lambda source, target: 0.25 * (source.mean(0) - target.mean(0)).square().sum(),  # pytorch-adapt has none.
    "coral": lambda source, target: 10 * CORALLoss()(source, target),
    "bsp": lambda source, target: 2e-4 * sum(map(BatchSpectralLoss(), (source, target))),
}


def shuffled(count: int) -> Iterator[list[int]]:
    indices = iter(torch.utils.data.RandomSampler(range(count), num_samples=STEPS * BATCH))
    return (list(itertools.islice(indices, BATCH)) for _ in range(STEPS))


def accuracy(method: str, file: str) -> float:
    torch.manual_seed(0)
    source, labels, target, answers = (torch.from_numpy(array).to(DEVICE) for array in np.load(file).values())
    model = Model(torch.nn.Identity(), source.shape[1], STEPS, tuned=True, per_pair=False)
    for labelled, unlabelled in zip(shuffled(len(source)), shuffled(len(target)), strict=True):
        if method == "source_only":
            features, penalty = model.bottleneck(source[labelled]), 0
        else:
            features, others = model.bottleneck(torch.cat([source[labelled], target[unlabelled]])).chunk(2)
            penalty = PENALTIES[method](features, others)
        model.optimiser.zero_grad()
        (torch.nn.functional.cross_entropy(model.head(features), labels[labelled].long()) + penalty).backward()
        model.optimiser.step()
        model.schedule.step()
    model.eval()
    return (model.head(model.bottleneck(target)).argmax(1) == answers).float().mean().item()


if __name__ == "__main__":
    print(*(accuracy(sys.argv[1], file) for file in sys.argv[2:]))
