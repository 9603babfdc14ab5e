"""The command line and the Markdown tables of the benchmarks that run on the cached features of the real shifts."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from all_methods import mean_and_spread
from real_shifts import OFFICE, PAIRS, name_of
from shift_features import Bench, in_parallel

Figures = dict[str, float]  # Percentages, by the name of their column.
Tables = dict[str, tuple[Callable[[Bench, str, int], Figures], list[str]]]  # A function of task and seed, and tasks.


def print_table(figures: dict[str, list[Figures]]) -> None:
    """`figures` holds a list for each task, with an entry for each seed."""
    columns = list(next(iter(figures.values()))[0])
    rows = {name_of(task).replace(":", "→"): [task] for task in figures}
    for title, tasks in (("the pairs", PAIRS), ("Office-31", OFFICE)):
        rows[f"**Mean of {title}**"] = [task for task in tasks if task in figures]
    print("| | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for title, tasks in ((title, tasks) for title, tasks in rows.items() if tasks):
        by_seed = [
            np.nanmean([[figure[column] for figure in figures[task]] for task in tasks], axis=0) for column in columns
        ]
        print(f"| {title} | " + " | ".join(mean_and_spread(list(column)) for column in by_seed) + " |")


def measure(description: str, tables: Tables) -> None:
    """Reads the flags, and prints one of the `tables`."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--backbone", default="dinov2_small")
    parser.add_argument("--tasks", nargs="+", choices=list(map(name_of, PAIRS + OFFICE)), help="default: all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go at once")
    parser.add_argument("--shipped", action="store_true", help="use the numbers that were fitted on all datasets")
    arguments = parser.parse_args()
    bench, seeds = Bench(arguments.workdir, arguments.data, arguments.backbone, arguments.shipped), arguments.seeds
    function, tasks = tables[arguments.table]
    tasks = [task for task in tasks if name_of(task) in (arguments.tasks or [name_of(task)])]
    for task in tasks:
        bench.domains(task)  # The features are extracted with all cores.
    found = iter(
        in_parallel(function, [(bench, task, seed) for task in tasks for seed in seeds], arguments.jobs, len(seeds))
    )
    print_table({task: [next(found) for _ in seeds] for task in tasks})
