"""Trains variants × tasks × seeds, and prints the target accuracy at the last step as a Markdown table.

    python benchmarks/accuracy.py --workdir=runs/quickstart --tasks plain:tinted --config=quickstart

Flags that it does not know go to every run. Finished runs are not repeated.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ABLATIONS = {
    "no_pdd": ["--config.method=scda", "--config.scda.pdd_weight=0"],
    "no_inter": ["--config.method=scda", "--config.scda.inter=False"],
    "no_intra": ["--config.method=scda", "--config.scda.intra=False"],
    "no_mi": ["--config.method=scda", "--config.scda.mi_weight=0"],
    "pfan_random": ["--config.method=pfan", "--config.pfan.selection=random"],
    "pfan_full": ["--config.method=pfan", "--config.pfan.selection=all"],
    "pfan_no_apa": ["--config.method=pfan", "--config.pfan.alignment_weight=0"],
    "pfan_no_a": ["--config.method=pfan", "--config.pfan.adaptive=False"],
    "pfan_no_t": ["--config.method=pfan", "--config.pfan.temperature=1"],
    "pfan_literal": ["--config.method=pfan", "--config.pfan.literal=True"],
}
OFFICE31 = ["amazon:webcam", "dslr:webcam", "webcam:dslr", "amazon:dslr", "dslr:amazon", "webcam:amazon"]


def last_accuracy(root: Path, flags: list[str], seed: int, task: str, variant: str) -> float:
    source, target = task.split(":")
    workdir = root / f"{variant}-{source}-{target}-seed{seed}"
    command = [sys.executable, "-m", "uda_jax.main", f"--workdir={workdir}", *flags]
    command += ABLATIONS.get(variant, [f"--config.method={variant}"])
    command += [f"--config.data.source={source}", f"--config.data.target={target}", f"--config.seed={seed}"]
    run = subprocess.run([*command, "--config.train.baseline=False"], capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{workdir} failed:\n{run.stderr}")
    accuracy = 100 * json.loads((workdir / "result.json").read_text())["accuracy"]["last"]
    print(f"{workdir.name}: {accuracy:.1f}", file=sys.stderr, flush=True)
    return accuracy


def mean_and_spread(by_seed: list[float]) -> str:
    return f"{statistics.mean(by_seed):.1f}" + (f" ± {statistics.stdev(by_seed):.1f}" if len(by_seed) > 1 else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--variants", nargs="+", default=["source_only", "scda"], help=f"methods, or {[*ABLATIONS]}")
    parser.add_argument("--tasks", nargs="+", default=OFFICE31, metavar="SOURCE:TARGET")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go at once")
    arguments, flags = parser.parse_known_args()
    tasks, seeds = arguments.tasks, arguments.seeds

    runs = list(itertools.product(seeds, tasks, arguments.variants))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        accuracies = pool.map(lambda run: last_accuracy(arguments.workdir, flags, *run), runs)
        results = dict(zip(runs, accuracies, strict=True))

    print("| | " + " | ".join(task.replace(":", "→") for task in tasks) + " | Mean |")
    print("|---" * (len(tasks) + 2) + "|")
    for variant in arguments.variants:
        columns = [[results[seed, task, variant] for seed in seeds] for task in tasks]
        columns.append([statistics.mean(results[seed, task, variant] for task in tasks) for seed in seeds])
        print(f"| `{variant}` | " + " | ".join(map(mean_and_spread, columns)) + " |")


if __name__ == "__main__":
    main()
