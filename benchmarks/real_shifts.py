"""Trains methods with the recipe of `custom` on 26 real shifts, and prints their accuracy as a Markdown table.

    python benchmarks/real_shifts.py --workdir=runs/shifts --data=data --backbone=dinov2_small

The `--data` folder holds `office31/<domain>/images` and `pairs/<dataset>/<domain>`, each with class folders. Flags such
as `--config.model.lora_rank=8` go to every run. Finished runs are not repeated. The script also prints what `auto`
chose, and how often the `harm` warning was right.
"""

import argparse
import collections
import contextlib
import io
import json
import multiprocessing
import os
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from all_methods import OFFICE31, mean_and_spread

_DOMAINS = {
    "solar": ("mono", "poly"),
    "blood": ("rapid_stain", "standard_stain"),
    "corn": ("lab", "field"),
    "steel": ("neu", "xsdd"),
    "cracks": ("brick", "asphalt"),
    "signs": ("germany", "belgium"),
    "fruit": ("studio", "shop"),
    "scenes": ("intel", "scene15"),
}
PAIRS = [
    *(f"pairs/{name}/{':'.join(pair[::step])}" for name, pair in _DOMAINS.items() for step in (1, -1)),
    *(f"pairs/pacs/{task}" for task in ("photo:sketch", "photo:cartoon", "sketch:art_painting", "cartoon:photo")),
]
OFFICE = [f"office31/{task}" for task in OFFICE31]
LEFT_OUT = Path(__file__).with_name("left_out.json")
BASELINE = "source_only"
# Of 1000 and 3000 steps, these methods did better with fewer on the tuning tasks. All others keep `custom`'s 3000.
STEPS = {"scda": 1000, "pfan": 1000}
_HARMED = 2.0  # A run did harm if it is more than this many points below the baseline's mean.


class Run(NamedTuple):
    folder: Path
    task: str
    method: str
    seed: int

    @property
    def workdir(self) -> Path:
        return self.folder / f"{self.method}-{name_of(self.task).replace(':', '-')}-seed{self.seed}"

    @property
    def result(self) -> dict[str, Any]:
        path = self.workdir / "result.json"
        return json.loads(path.read_text()) if path.exists() else {}

    @property
    def accuracy(self) -> float:
        return 100 * self.result["accuracy"]["selected"]


def name_of(task: str) -> str:
    return task.rpartition("/")[2]


def dataset_of(task: str) -> str:
    return task.split("/")[-2]


def left_out(task: str) -> Any:
    """In this context, `auto` uses the numbers that were fitted without the task's dataset."""
    from uda_jax.feature_space import fitted

    return mock.patch.dict(fitted.NUMBERS, json.loads(LEFT_OUT.read_text())[dataset_of(task)])


def train(run: Run, data: str, flags: list[str]) -> None:
    """Trains one run inside the worker's process, because starting JAX again would take as long as the run does."""
    import jax

    from uda_jax.main import main as uda_jax

    if run.seed == 0:
        jax.clear_caches()  # JAX keeps every program that it has compiled, and another task needs few of them.
    dataset, inner = run.task.rpartition("/")[0], "/images" * (run.task in OFFICE)
    source, target = (f"{data}/{dataset}/{domain}{inner}" for domain in name_of(run.task).split(":"))
    values = {"method": run.method, "seed": run.seed, "data.source": source, "data.target": target}
    values |= {"train.steps": STEPS[run.method]} if run.method in STEPS else {}
    command = ["--config=custom", f"--workdir={run.workdir}", "--config.train.report=False"]
    with (
        left_out(run.task),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        failed = uda_jax([*command, *(f"--config.{key}={value}" for key, value in values.items()), *flags])
    # Each model holds a copy of the backbone, so keeping them all would take tens of gigabytes.
    (run.workdir / "model.safetensors").unlink(missing_ok=True)
    print(f"{run.workdir}: {log.getvalue().splitlines()[-1] if failed else run.accuracy}", file=sys.stderr, flush=True)


def take_own_cores(jobs: int, numbers: Any) -> None:
    """Runs that go at once are faster if they do not compete for the same cores."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[numbers.get() :: jobs] or cores)


def print_table(runs: list[Run], methods: list[str], tasks: list[str]) -> None:
    def cell(method: str, among: list[str]) -> str:
        by_seed = collections.defaultdict(list)
        for run in (run for run in runs if run.method == method and run.task in among):
            by_seed[run.seed].append(run.accuracy)
        means = [statistics.mean(values) for values in by_seed.values() if len(values) == len(among)]
        return mean_and_spread(means) if means else ""

    rows = {name_of(task).replace(":", "→"): [task] for task in tasks}
    rows |= {f"**Mean of {name}**": among for name, among in (("the pairs", PAIRS), ("Office-31", OFFICE))}
    print(
        "| | " + " | ".join(f"`{method}`" for method in methods) + " | Chosen |\n" + "|---" * (len(methods) + 2) + "|"
    )
    for title, among in rows.items():
        choices = {run.result["chosen"]["candidate"] for run in runs if [run.task] == among and run.result["chosen"]}
        print(
            f"| {title} | "
            + " | ".join([*(cell(method, among) for method in methods), ", ".join(sorted(choices))])
            + " |"
        )


def print_warnings(runs: list[Run]) -> None:
    counts: collections.Counter[tuple[str, bool]] = collections.Counter()
    for run in (run for run in runs if run.method != BASELINE):
        if before := [other.accuracy for other in runs if (other.method, other.task) == (BASELINE, run.task)]:
            loss = statistics.mean(before) - run.accuracy
            kind = "over 10" if loss > 10 else f"{_HARMED:.0f} to 10" if loss > _HARMED else f"at most {_HARMED:.0f}"
            counts[kind, any(warning["kind"] == "harm" for warning in run.result["warnings"])] += 1
    for kind in sorted({kind for kind, _ in counts}):
        print(f"Runs that lose {kind} points: {counts[kind, True]} with a harm warning, {counts[kind, False]} without.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--backbone", default="dinov2_small")
    parser.add_argument("--methods", nargs="+", default=[BASELINE, "auto", "consensus", "scda", "pfan", "mcc"])
    parser.add_argument("--tasks", nargs="+", choices=list(map(name_of, PAIRS + OFFICE)), help="default: all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go at once")
    arguments, flags = parser.parse_known_args()
    tasks = [task for task in PAIRS + OFFICE if name_of(task) in (arguments.tasks or [name_of(task)])]
    folder, flags = arguments.workdir / arguments.backbone, [f"--config.model.backbone={arguments.backbone}", *flags]
    runs = [
        Run(folder, task, method, seed) for method in arguments.methods for task in tasks for seed in arguments.seeds
    ]

    context = multiprocessing.get_context("spawn")
    numbers = context.Queue()
    for number in range(arguments.jobs):
        numbers.put(number)
    with context.Pool(arguments.jobs, take_own_cores, (arguments.jobs, numbers)) as pool:
        missing = [(run, arguments.data, flags) for run in runs if not run.result]
        pool.starmap(train, missing, chunksize=len(arguments.seeds))
        pool.close()
        pool.join()
    finished = [run for run in runs if run.result]
    print_table(finished, arguments.methods, tasks)
    print_warnings(finished)


if __name__ == "__main__":
    main()
