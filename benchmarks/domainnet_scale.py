"""Measures time and peak memory on generated data as large as DomainNet's two largest domains, and on a tenth of it.

    python benchmarks/domainnet_scale.py --scratch=/large/disk [--config.KEY=VALUE ...]

The generated data has 345 classes of small JPEG images. Its archives and lists have the official layout and format.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

_DOMAINS = ("real", "quickdraw")
_NUM_CLASSES = 345
_TEST_SHARE = 3 / 7  # The size of the test split relative to the train split, as in DomainNet.


def write_stand_in(root: Path, train_size: int) -> None:
    """Writes the generated data. Each class is a pattern of colours with added noise. The second domain is paler."""
    random = np.random.default_rng(0)
    patterns = random.uniform(0, 255, (_NUM_CLASSES, 2, 2, 3)).repeat(16, axis=1).repeat(16, axis=2)
    for domain, contrast in zip(_DOMAINS, (1.0, 0.7), strict=True):
        with zipfile.ZipFile(root / f"{domain}.zip", "w") as archive:
            for split, size in {"train": train_size, "test": round(train_size * _TEST_SHARE)}.items():
                with (root / f"{domain}_{split}.txt").open("w") as listing:
                    for index in range(size):
                        label, file = index * _NUM_CLASSES // size, io.BytesIO()
                        pixels = 255 - contrast * patterns[label] + random.normal(0, 20, patterns.shape[1:])
                        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG")
                        name = f"{domain}/class_{label}/{domain}_{split}_{index:06}.jpg"
                        archive.writestr(name, file.getvalue())
                        listing.write(f"{name} {label}\n")


def measured(arguments: list[str], cache: Path) -> str:
    """Runs one command, and returns its time in seconds and its peak resident memory."""
    started, environment = time.perf_counter(), os.environ | {"UDA_JAX_CACHE": str(cache)}
    process = subprocess.Popen([sys.executable, "-m", "uda_jax.main", *arguments], env=environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(arguments)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - started:.0f} s, {peak / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="where the stand-in and the cache lie until the end")
    parser.add_argument("--sizes", nargs="+", type=int, default=[12_000, 120_000], help="training images per domain")
    parser.add_argument("--methods", nargs="+", default=["scda", "pfan"])
    arguments, overrides = parser.parse_known_args()

    runs = [f"`{method}`, once prepared" for method in arguments.methods]
    print(f"| Images per domain | Cache | From nothing to a result, `source_only` | {' | '.join(runs)} |")
    print("|---" * (3 + len(runs)) + "|")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            root, cache = Path(folder, "domainnet"), Path(folder, "cache")
            root.mkdir()
            write_stand_in(root, size)
            settings = {
                "data.root": root,
                "data.source": _DOMAINS[0],
                "data.target": _DOMAINS[1],
                "data.image_size": 32,
            }
            settings |= {"model.backbone": "small_cnn", "train.backbone_rate": 1, "train.steps": 500}
            settings |= {"train.batch_size": 32, "pfan.rounds": 2}
            flags = ["--config=scda_domainnet", *(f"--config.{key}={value}" for key, value in settings.items())]
            cells = []
            for method in ["source_only", *arguments.methods]:
                workdir = Path(folder, method)
                cost = measured([*flags, *overrides, f"--config.method={method}", f"--workdir={workdir}"], cache)
                accuracy = json.loads((workdir / "result.json").read_text())["accuracy"]["last"]
                print(f"{method}: {accuracy:.1%} of the stand-in's test split", file=sys.stderr)
                cells.append(cost)
            stored = sum(path.stat().st_size for path in cache.rglob("*"))
            print(f"| {size:,} | {stored / 1e9:.1f} GB | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
