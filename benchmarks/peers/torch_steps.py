"""The PyTorch workloads that `speed.py` times. Each matches the function of the same name in `our_steps.py`."""

from collections.abc import Callable
from typing import Any

import torch
import torch_scda
from stopwatch import Stretch, serve
from torch_scda import DEVICE, Model, batches, photos

CLASSES = 31


def on_features(method: str, steps: int) -> Stretch:
    features, labels = torch.rand(2048, 2048, device=DEVICE), torch.randint(CLASSES, (2048,), device=DEVICE)
    model = Model(torch.nn.Identity(), 2048, 20_000, tuned=False, per_pair=False)
    train = model.step if method == "scda" else with_pytorch_adapts_mcc(model)

    def step() -> None:
        source, target = torch.randint(len(features), (2, 32), device=DEVICE)
        train(features[source], labels[source], features[target])

    return repeated(step, steps, 64)


def with_pytorch_adapts_mcc(model: Model) -> Callable[..., object]:
    from pytorch_adapt import hooks, layers

    mcc = [hooks.FeaturesAndLogitsHook(), hooks.MCCHook(loss_fn=layers.MCCLoss(T=2.5))]
    hook, models = hooks.ClassifierHook([model.optimiser], post=mcc), {"G": model.bottleneck, "C": model.head}
    return lambda source, labels, target: hook(
        models | {"src_imgs": source, "src_labels": labels, "target_imgs": target}
    )


def fine_tuning(backbone: str, batch: int, steps: int, data: str, tuned: bool) -> Stretch:
    import timm

    network = timm.create_model(backbone, num_classes=0)
    model = Model(network, network.num_features, 20_000, tuned=tuned, per_pair=not tuned)
    source, target = (batches(photos(data, domain, train=True), batch) for domain in ("amazon", "webcam"))

    def step() -> None:
        (images, labels), (unlabelled, _) = next(source), next(target)
        model.step(images, labels, unlabelled)

    return repeated(step, steps, 2 * batch)


def extraction(images: int, tuned: bool) -> Stretch:
    """Extracts features from images that are already on the device."""
    import timm

    model = Model(timm.create_model("resnet50", num_classes=0), 2048, 1, tuned=tuned, per_pair=False).eval()
    inputs = torch.randn(32, 3, 224, 224, device=DEVICE)
    return repeated(torch.inference_mode()(lambda: model.features(inputs)), images // 32, 32)


def pdd(batch: int, steps: int, per_pair: bool) -> Stretch:
    labels = torch.randint(CLASSES, (2, batch), device=DEVICE)
    logits = torch.randn(2, batch, CLASSES, device=DEVICE) + 8 * torch.nn.functional.one_hot(labels, CLASSES)
    source, target = (each.clone().requires_grad_() for each in logits)
    return repeated(lambda: torch_scda.pdd(source, labels[0], target, per_pair).backward(), steps, 2 * batch)


def repeated(function: Callable[[], object], steps: int, images: int) -> Stretch:
    def run() -> None:
        for _ in range(steps):
            function()
        torch.zeros((), device=DEVICE).item()  # Waits for the device.

    return Stretch(run, steps * images)


if __name__ == "__main__":
    torch.manual_seed(0)
    makers: list[Any] = [on_features, fine_tuning, extraction, pdd]
    serve({f.__name__: f for f in makers}, lambda: torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0)
