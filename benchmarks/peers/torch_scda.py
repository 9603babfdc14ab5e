"""SCDA in PyTorch, with the recipe of `scda_office31`."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def reversed_gradient(rows: torch.Tensor, scale: Any) -> torch.Tensor:
    return rows.detach() - scale * (rows - rows.detach())


def js(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
    p, q = log_p.exp(), log_q.exp()
    log_m = ((p + q) / 2).log()
    return (p * (log_p - log_m) + q * (log_q - log_m)).sum(-1) / 2


def pdd(source: torch.Tensor, labels: torch.Tensor, target: torch.Tensor, per_pair: bool) -> torch.Tensor:
    confidence, pseudo_labels = target.softmax(1).max(1)
    log_source, log_target = (source / 10).log_softmax(1), (target / 10).log_softmax(1)

    def mean_js(partners: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
        if per_pair:  # To be fair to PyTorch, the loop visits only the pairs that contribute to the loss.
            total = sum(js(log_source[i], partners[j]) for i, j in pairs.nonzero().tolist())
        else:
            total = (js(log_source[:, None], partners[None]) * pairs).sum()
        return total / pairs.sum().clamp(min=1)

    intra = mean_js(log_source, (labels[:, None] == labels).triu(1))
    return 100 * (intra + mean_js(log_target, (labels[:, None] == pseudo_labels) & (confidence >= 0.8)))


def scda_loss(features: torch.Tensor, head: nn.Module, labels: torch.Tensor, progress: Any, per_pair: bool) -> Any:
    source_logits, target_logits = head(features).chunk(2)
    source, target = head(reversed_gradient(features, torch.tanh(10 * progress))).chunk(2)
    p = target_logits.softmax(1)
    information = (p * (p + 1e-8).log()).sum(1).mean() - (p.mean(0) * (p.mean(0) + 1e-8).log()).sum()
    discrepancy = pdd(source, labels, target, per_pair)
    return functional.cross_entropy(source_logits, labels) - progress * discrepancy - 0.1 * information


class Model(nn.Module):
    """SCDA's network and its training step.

    `tuned` adds a vectorised PDD, channels-last and a fused optimiser. On a GPU it also adds bfloat16 and compilation.
    """

    def __init__(self, backbone: nn.Module, width: int, steps: int, *, tuned: bool, per_pair: bool) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(256, 31)
        self.bottleneck = nn.Sequential(nn.Linear(width, 256), nn.BatchNorm1d(256), nn.ReLU())
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.to(DEVICE, memory_format=self.layout)
        self.halved, self.per_pair, self.steps = tuned and DEVICE == "cuda", per_pair, steps
        new_layers = [*self.bottleneck.parameters(), *self.head.parameters()]
        groups = [{"params": new_layers}, {"params": list(backbone.parameters()), "lr": 1e-3}]
        self.optimiser = torch.optim.SGD(groups, 0.01, 0.9, weight_decay=1e-3, nesterov=True, fused=tuned or None)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimiser, lambda n: math.pow(1 + 20 * n / steps, -0.75))
        self.loss: Callable[..., Any] = torch.compile(scda_loss) if self.halved else scda_loss
        if self.halved:
            torch.backends.cudnn.benchmark = True
            self.backbone.compile()

    def features(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.halved):
            pooled = self.backbone(inputs.contiguous(memory_format=self.layout) if inputs.ndim == 4 else inputs)
        return self.bottleneck(pooled.float())

    def step(self, source: torch.Tensor, labels: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        progress = torch.full((), self.schedule.last_epoch / self.steps, device=DEVICE)
        self.optimiser.zero_grad()
        loss = self.loss(self.features(torch.cat([source, target])), self.head, labels, progress, self.per_pair)
        loss.backward()
        self.optimiser.step()
        self.schedule.step()
        return loss.detach()


def batches(images: Any, batch_size: int, count: int | None = 10**6) -> Iterator[list[torch.Tensor]]:
    """Loads batches in one long shuffled pass, so that workers never restart. `count=None` gives each image once."""
    sampler = torch.utils.data.RandomSampler(images, num_samples=count * batch_size) if count else None
    workers = max(1, (os.cpu_count() or 1) // 2 - 1)  # There are two loaders.
    loader = torch.utils.data.DataLoader(
        images, batch_size, sampler=sampler, num_workers=workers, pin_memory=DEVICE == "cuda"
    )
    return ([each.to(DEVICE, non_blocking=True) for each in batch] for batch in loader)


def photos(data: str, domain: str, *, train: bool) -> Any:
    from torchvision import datasets, transforms

    crop = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    view = [transforms.Resize((256, 256)), *(crop if train else [transforms.CenterCrop(224)]), transforms.ToTensor()]
    folder = Path(data, "office31", domain, "images")
    return datasets.ImageFolder(folder, transforms.Compose([*view, transforms.Normalize(MEAN, STD)]))
