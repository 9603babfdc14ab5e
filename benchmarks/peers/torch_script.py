"""The script that a user would write in place of uda-jax: a backbone's features, and a logistic regression.

    python torch_script.py SOURCE TARGET PRECISION NAME [NAME ...]

It has the fastest layout of transformer_steps.py, in which each core decodes and encodes images of its own. It does not
use `torch.compile`, which takes longer than it saves on a few thousand images. It prints its accuracy.
"""

import csv
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

BATCH = 4


def main(source: str, target: str, precision: str, *names: str) -> None:
    torch.set_num_threads(1)
    dtype, models = getattr(torch, precision), []
    for name in names:
        kind = transformers.SiglipVisionModel if "siglip" in name else transformers.Dinov2Model
        processor = transformers.ImageProcessingMixin.get_image_processor_dict(name, local_files_only=True)[0]
        statistics = (torch.tensor(processor[key])[:, None, None] for key in ("image_mean", "image_std"))
        models.append((kind.from_pretrained(name, dtype=dtype, local_files_only=True).eval(), *statistics))

    @torch.inference_mode()
    def features(paths: list[Path]) -> np.ndarray:
        images = [Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR) for path in paths]
        pixels = torch.from_numpy(np.array(images)).permute(0, 3, 1, 2) / 255
        parts = (model(((pixels - mean) / std).to(dtype)).pooler_output for model, mean, std in models)
        return np.hstack([normalize(part.float().numpy()) for part in parts])

    known, new = (sorted(Path(folder).glob("*/*")) for folder in (source, target))
    paths = known + new
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        rows = np.vstack(list(pool.map(features, (paths[n : n + BATCH] for n in range(0, len(paths), BATCH)))))
    classifier = LogisticRegression(C=10, max_iter=1000).fit(rows[: len(known)], [path.parent.name for path in known])
    labels = classifier.predict(rows[len(known) :])
    with tempfile.TemporaryFile("w") as predictions:
        csv.writer(predictions).writerows(zip(new, labels, strict=True))
    print(np.mean(labels == [path.parent.name for path in new]))


if __name__ == "__main__":
    main(*sys.argv[1:])
