"""Trains every method on Office-31 and MNIST→USPS, and prints the final and published accuracies as a Markdown table.

    python benchmarks/all_methods.py --workdir=runs/all --data=data

The `--data` folder holds the digits, and a copy of Office-31 in `office31`. Flags that this script does not know are
passed to every run. Finished runs are not repeated, and a run that fails leaves its cell empty.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

OFFICE31 = ["amazon:webcam", "dslr:webcam", "webcam:dslr", "amazon:dslr", "dslr:amazon", "webcam:amazon"]
# The first two figures are means over Office-31's six tasks, with a fine-tuned ResNet-50 (Table 3 of the SCDA paper)
# and a fine-tuned AlexNet (Table 1 of the PFAN paper). The third is for MNIST→USPS (Table 3 of the PFAN paper).
PUBLISHED: dict[str, tuple[float | None, float | None, float | None]] = {
    "source_only": (76.1, 69.3, 75.2),
    "scda": (90.0, None, None),
    "cdan": (87.7, None, None),
    "cdan+scda": (90.3, None, None),
    "mdd": (88.9, None, None),
    "mdd+scda": (90.5, None, None),
    "mcc": (89.4, None, None),
    "mcc+scda": (90.2, None, None),
    "dcan": (89.5, None, None),
    "dcan+scda": (90.3, None, None),
    "pfan": (None, 80.4, 95.0),
    "dann": (82.2, 74.3, 77.1),
    "mstn": (None, 79.1, 92.9),
    "ddc": (None, 70.6, None),
    "dan": (None, 72.9, None),
    "jan": (84.3, 76.0, None),
    "rtn": (None, 73.7, None),
    "mada": (None, 77.1, None),
    "adda": (None, None, 89.4),
    "mcd": (86.5, None, None),
    "etd": (86.2, None, None),
    "att": (None, None, None),
    "symnets": (88.4, None, None),
    "gvb": (89.3, None, None),
    "cat": (86.1, None, None),
    "tada": (88.4, None, None),
    "coral": (None, None, None),
    "bsp": (None, None, None),
    "dann+bsp": (None, None, None),
    "bnm": (None, None, None),
    "fixmatch": (None, None, None),
}
NEED_MAPS = ("dcan", "dcan+scda", "tada")
_OFFICE = "--config=scda_office31 --config.train.batch_size=32 --config.data.root={data}/office31"
BENCHMARKS = {
    "frozen": f"{_OFFICE} --config.model.weights=timm/resnet50.a1_in1k --config.model.freeze_backbone=True"
    " --config.train.steps=3000",
    "digits": "--config=pfan_digits --config.data.root={data} --config.train.steps=1500",
    "fine-tuned": f"{_OFFICE} --config.model.backbone=resnet18 --config.data.image_size=96 --config.data.crop=center"
    " --config.train.steps=200 --config.train.batch_size=16 --config.train.learning_rate=0.03"
    " --config.train.rate_decay=20",
}
TASKS = {"frozen": OFFICE31, "digits": ["mnist:usps"], "fine-tuned": ["amazon:webcam"]}


class Run(NamedTuple):
    benchmark: str
    task: str
    method: str
    seed: int


def applies(method: str, benchmark: str) -> bool:
    if benchmark == "fine-tuned":
        return method in ("source_only", *NEED_MAPS)
    return benchmark == "digits" or method not in NEED_MAPS


def workdir_of(root: Path, run: Run) -> Path:
    return root / run.benchmark / f"{run.method}-{run.task.replace(':', '-')}-seed{run.seed}"


def last_accuracy(workdir: Path) -> float | None:
    result = workdir / "result.json"
    return 100 * json.loads(result.read_text())["accuracy"]["last"] if result.exists() else None


def train(run: Run, workdir: Path, data: str, flags: list[str]) -> None:
    """Trains one run inside the worker's process, because starting JAX again would take as long as some runs do."""
    from uda_jax.main import main as uda_jax

    source, target = run.task.split(":")
    settings = {"method": run.method, "data.source": source, "data.target": target, "seed": run.seed}
    settings |= {"train.eval_every": 0, "train.checkpoint_every": 0, "train.report": False}
    command = [flag.format(data=data) for flag in BENCHMARKS[run.benchmark].split()]
    command += [f"--workdir={workdir}", *(f"--config.{key}={value}" for key, value in settings.items()), *flags]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as log:
        failed = uda_jax(command)
    print(f"{workdir}: {log.getvalue().splitlines()[-1] if failed else last_accuracy(workdir)}", file=sys.stderr)


def train_missing(root: Path, runs: list[Run], data: str, flags: list[str], jobs: int) -> None:
    missing = [run for run in runs if last_accuracy(workdir_of(root, run)) is None]
    # JAX keeps every program that it has compiled, so workers are replaced regularly to free that memory.
    with multiprocessing.get_context("spawn").Pool(jobs, maxtasksperchild=12) as pool:
        pool.starmap(train, [(run, workdir_of(root, run), data, flags) for run in missing], chunksize=1)
        pool.close()
        pool.join()


def mean_and_spread(by_seed: list[float]) -> str:
    return f"{statistics.mean(by_seed):.1f}" + (f" ± {np.std(by_seed, ddof=1):.1f}" if len(by_seed) > 1 else "")


def cell(root: Path, benchmark: str, tasks: list[str], method: str, seeds: list[int]) -> str:
    """Formats the mean accuracy over `tasks`. Only seeds that have a result for every task are included."""
    by_seed = [
        [last_accuracy(workdir_of(root, Run(benchmark, task, method, seed))) for task in tasks] for seed in seeds
    ]
    means = [statistics.mean(filter(None, values)) for values in by_seed if all(values)]
    return mean_and_spread(means) if means else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--methods", nargs="+", default=list(PUBLISHED))
    parser.add_argument("--benchmarks", nargs="*", choices=BENCHMARKS, default=list(BENCHMARKS), help="which to train")
    parser.add_argument("--tasks", nargs="+", metavar="SOURCE:TARGET", help="which to train (default: all)")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go at once")
    arguments, flags = parser.parse_known_args()
    root, methods, seeds = arguments.workdir, arguments.methods, arguments.seeds

    runs = [
        Run(benchmark, task, method, seed)
        for seed in seeds
        for benchmark in arguments.benchmarks
        for method in methods
        for task in TASKS[benchmark]
        if applies(method, benchmark) and task in (arguments.tasks or [task])
    ]
    train_missing(root, runs, arguments.data, flags, arguments.jobs)

    tasks = ["→".join(name[0].upper() for name in task.split(":")) for task in OFFICE31]
    titles = [
        *tasks,
        "Mean",
        "Published, ResNet-50",
        "Published, AlexNet",
        "MNIST→USPS",
        "Published",
        "A→W, fine-tuned",
    ]
    print("| | " + " | ".join(titles) + " |\n" + "|---" * (len(titles) + 1) + "|")
    for method in methods:
        published = [f"{figure or ''}" for figure in PUBLISHED.get(method, [None] * 3)]
        office = [cell(root, "frozen", each, method, seeds) for each in (*([task] for task in OFFICE31), OFFICE31)]
        digits, tuned = (cell(root, name, TASKS[name], method, seeds) for name in ("digits", "fine-tuned"))
        print(f"| `{method}` | " + " | ".join([*office, *published[:2], digits, published[2], tuned]) + " |")


if __name__ == "__main__":
    main()
