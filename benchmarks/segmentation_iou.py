"""Prints the segmentation example's mean IoU on the target, for each method in both directions, over three seeds.

python benchmarks/segmentation_iou.py rapid_stain.npz standard_stain.npz
"""

import argparse
import runpy
import time
from pathlib import Path

import numpy as np

EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parents[1] / "docs" / "examples" / "segmentation.py"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs=2)
    files = parser.parse_args().files
    print("| Task | Method | Target: mean ± standard deviation | Each seed | Source | CPU seconds a run |")
    print("|---|---|---|---|---|---|")
    for source_file, target_file in (files, files[::-1]):
        source, target = dict(np.load(source_file)), dict(np.load(target_file))
        for method in ("source_only", "scda", "pfan"):
            scores, started = [], time.process_time()
            for seed in range(3):
                model = EXAMPLE["train"](
                    source["images"], source["masks"], target["images"], method, EXAMPLE["STEPS"], seed
                )
                scores.append([EXAMPLE["mean_iou"](model, each["images"], each["masks"]) for each in (source, target)])
            on_source, on_target = np.transpose(scores)
            print(
                f"| {source_file.stem} → {target_file.stem} | {method} "
                f"| {on_target.mean():.1f} ± {on_target.std(ddof=1):.1f} | {', '.join(f'{x:.1f}' for x in on_target)} "
                f"| {on_source.mean():.1f} | {(time.process_time() - started) / 3:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
