"""The PyTorch side of `trajectory.py`. It reads weights and batches from a folder, and writes its result there."""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from torch_scda import DEVICE, MEAN, STD, Model


def main(folder: Path, name: str, channels_last: bool) -> None:
    torch.backends.cudnn.allow_tf32 = False
    batches = np.load(folder / "batches.npz")
    model = Model(
        timm.create_model("resnet50", num_classes=0), 2048, len(batches["labels"]), tuned=False, per_pair=True
    )
    start = {key: torch.from_numpy(array) for key, array in np.load(folder / "start.npz").items()}
    counters = {key: value for key, value in model.state_dict().items() if key.endswith("num_batches_tracked")}
    model.load_state_dict(start | counters)
    if channels_last:  # This does the same arithmetic with other kernels, so only the rounding differs.
        model.layout = torch.channels_last
        model.to(memory_format=model.layout)

    def normalised(pixels: np.ndarray) -> torch.Tensor:
        return (
            ((torch.from_numpy(pixels) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2).to(DEVICE)
        )

    losses = [
        model.step(normalised(source), torch.from_numpy(labels).long().to(DEVICE), normalised(target)).item()
        for source, labels, target in zip(batches["source"], batches["labels"], batches["target"], strict=True)
    ]
    np.savez(folder / name, losses=losses, **{key: model.state_dict()[key].cpu().numpy() for key in start})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "True")
