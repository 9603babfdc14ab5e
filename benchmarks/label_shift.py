"""Prints the balanced accuracy on Office-31 when target classes are uneven or absent, or when there is no shift.

    python benchmarks/label_shift.py --workdir=runs/label-shift --data=data --backbone=dinov2_small

Target labels are used only to build each case's target and to score it. The seed decides which images and classes
are kept, and is also the seed of the run. Finished runs are not repeated. The output is a Markdown table.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from all_methods import mean_and_spread
from uda_jax.configs import custom

from uda_jax import train_and_evaluate
from uda_jax.runtime.backend import keep_compiled_programs
from uda_jax.settings.defaults import resolve
from uda_jax.settings.keys import to_settings
from uda_jax.tasks.inputs import load_inputs, load_task

Rows = tuple[np.ndarray, np.ndarray]  # Features and labels.

TASKS = ("amazon:dslr", "webcam:amazon", "dslr:webcam")  # No setting was tuned on these tasks.
CASES = [(case, task) for case in ("10 to 1", "a third absent") for task in TASKS]
CASES += [("no shift", "amazon:amazon"), ("no shift", "webcam:webcam")]
WITH_PRIOR = ":oracle_prior"  # Add this to a method's name to give the method the target's true class counts.


def features(data: str, backbone: str, domain: str) -> Rows:
    given = {"data.dataset": "office31", "data.root": f"{data}/office31", "data.source": domain}
    given |= {"data.target": "webcam" if domain == "dslr" else "dslr", "model.backbone": backbone}
    settings = to_settings(resolve(given | {"model.freeze_backbone": True}, {}))
    source = load_task(load_inputs(settings, will_train=False)).source
    return source.rows[:], source.labels


def drawn(case: str, source: Rows, target: Rows, seed: int) -> tuple[Rows, Rows]:
    random, labels = np.random.default_rng(seed), target[1]
    members = [random.permutation(np.flatnonzero(labels == label)) for label in random.permutation(labels.max() + 1)]

    def rows(parts: list[np.ndarray]) -> Rows:
        return target[0][np.concatenate(parts)], labels[np.concatenate(parts)]

    if case == "no shift":
        return rows([each[::2] for each in members]), rows([each[1::2] for each in members])
    if case == "a third absent":
        return source, rows(members[len(members) // 3 :])
    # The first class keeps all its images. The limit for the other classes falls geometrically to a tenth of that.
    limits = np.round(len(members[0]) * np.geomspace(1, 0.1, len(members))).astype(int)
    return source, rows([each[: max(1, limit)] for each, limit in zip(members, limits, strict=True)])


def score(folder: Path, domains: tuple[Rows, Rows], method: str, seed: int, name: str) -> float:
    folder.mkdir(parents=True, exist_ok=True)
    config = custom.get_config()
    for role, (rows, labels) in zip(("source", "target"), domains, strict=True):
        config.data[role] = str(folder / f"{role}.npz")
        np.savez(config.data[role], features=rows, labels=labels)
    if method.endswith(WITH_PRIOR):
        counts = (f"{label}={count}" for label, count in enumerate(np.bincount(domains[1][1])))
        config.data.class_prior = ",".join([*counts, "*=0"])
    config.method, config.seed, config.train.report = method.removesuffix(WITH_PRIOR), seed, False
    scores = train_and_evaluate(config, folder / method.replace(":", "-"))["scores"]
    assert scores
    accuracy = 100 * (scores["accuracy"] if name == "accuracy" else scores["balanced_accuracy"])
    print(f"{folder.name}, {method}: {accuracy:.1f}", file=sys.stderr, flush=True)
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--data", required=True, help="holds a copy of Office-31 in office31")
    parser.add_argument("--backbone", default="dinov2_small")
    parser.add_argument(
        "--methods", nargs="+", default=["source_only", "auto", "consensus"], help=f"or scda{WITH_PRIOR}"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--cases", nargs="+", default=[case for case, _ in CASES])
    arguments = parser.parse_args()
    keep_compiled_programs()
    domains = {name: features(arguments.data, arguments.backbone, name) for name in ("amazon", "dslr", "webcam")}

    print("| | | " + " | ".join(f"`{method}`" for method in arguments.methods) + " |")
    print("|---" * (len(arguments.methods) + 2) + "|")
    for case, task in (each for each in CASES if each[0] in arguments.cases):
        source, target = task.split(":")
        by_seed = []
        for seed in arguments.seeds:
            folder = arguments.workdir / arguments.backbone / f"{case.replace(' ', '_')}-{source}-{target}-seed{seed}"
            pair = drawn(case, domains[source], domains[target], seed)
            by_seed.append([score(folder, pair, method, seed, "balanced_accuracy") for method in arguments.methods])
        cells = (mean_and_spread(list(column)) for column in zip(*by_seed, strict=True))
        print(f"| {case} | {source}→{target} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
