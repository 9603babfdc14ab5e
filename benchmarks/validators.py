"""Prints how many points of accuracy each validator's checkpoint loses against the best one, as a Markdown table.

    python benchmarks/validators.py --workdir=runs/validators --data=data

The runs are those of `all_methods.py`, evaluated six times. With `--holdout` they hold out a tenth of the source, so
that `dev` and `source_accuracy` can be computed. Flags that this script does not know are passed to every run.
"""

import argparse
import json
import statistics
from pathlib import Path

from all_methods import TASKS, Run, train_missing, workdir_of

from uda_jax.evaluation.health import ends_badly
from uda_jax.evaluation.validation import AUTO, LAST, VALIDATORS, metric_of

CHOSEN_ON = ("amazon:webcam", "dslr:amazon")  # The default validator was chosen on these.
EVAL_EVERY = {"frozen": 500, "digits": 250}


def gap(workdir: Path, validator: str) -> float:
    """Returns the points `validator` loses. As in training, the highest score wins, and the later step in a tie."""
    records = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    evaluations = [record for record in records if "target_accuracy" in record]
    result = json.loads((workdir / "result.json").read_text())
    if validator == AUTO and not ends_badly(evaluations, len(result["classes"]), result["scores"]["images"]):
        validator = LAST
    chosen = max(evaluations, key=lambda record: (record.get(metric_of(validator), -float("inf")), record["step"]))
    return 100 * (max(record["target_accuracy"] for record in evaluations) - chosen["target_accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--benchmark", choices=EVAL_EVERY, default="frozen")
    parser.add_argument("--methods", nargs="+", default=["scda", "pfan", "mcc", "dann"])
    parser.add_argument("--tasks", nargs="+", metavar="SOURCE:TARGET", help="default: all of the benchmark's")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--holdout", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go at once")
    arguments, flags = parser.parse_known_args()
    root, methods, benchmark = arguments.workdir, arguments.methods, arguments.benchmark

    validators = [name for name, validator in VALIDATORS.items() if arguments.holdout or not validator.needs_holdout]
    flags += [f"--config.train.other_validators={','.join(validators)}"]
    flags += [f"--config.train.eval_every={EVAL_EVERY[benchmark]}"]
    tasks = arguments.tasks or TASKS[benchmark]
    runs = [Run(benchmark, task, method, seed) for seed in arguments.seeds for method in methods for task in tasks]
    train_missing(root, runs, arguments.data, flags, arguments.jobs)

    groups = {f"`{method}`": [run for run in runs if run.method == method] for method in methods}
    if chosen_on := [run for run in runs if run.task in CHOSEN_ON]:
        groups |= {"A→W, D→A": chosen_on, "The other tasks": [run for run in runs if run not in chosen_on]}
    groups = {title: group for title, group in groups.items() if group} | {"Mean": runs}
    print("| | " + " | ".join(groups) + " | Worst run |\n" + "|---" * (len(groups) + 2) + "|")
    for validator in (AUTO, *validators, LAST):
        gaps = {run: gap(workdir_of(root, run), validator) for run in runs}
        cells = [*(statistics.mean(gaps[run] for run in group) for group in groups.values()), max(gaps.values())]
        print(f"| `{validator}` | " + " | ".join(f"{cell:.2f}" for cell in cells) + " |")

    results = {run: json.loads((workdir_of(root, run) / "result.json").read_text()) for run in runs}
    warned = [
        f"{run.method} {run.task}: {warning['kind']}"
        for run, result in results.items()
        for warning in result["warnings"]
    ]
    print(f"\nWarnings in {len(runs)} runs: {'; '.join(warned) or 'none'}.")


if __name__ == "__main__":
    main()
