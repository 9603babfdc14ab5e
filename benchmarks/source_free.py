"""Measures `uda-jax adapt`, which never sees the source, and prints a Markdown table.

    python benchmarks/source_free.py once --workdir=runs/free --data=data --backbone=siglip_base

`--data` is as for real_shifts.py. The starting model is trained with `source_only`, on the source alone.
"""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from real_shifts import OFFICE, PAIRS, name_of
from shift_features import Bench, Rows
from shift_tables import Figures, Tables, measure

import uda_jax
from uda_jax.cli.adapt import adaptation_config
from uda_jax.inference.model_file import model_bytes, read_model

THEN = {"amazon:webcam": "amazon:dslr", "dslr:amazon": "dslr:webcam", "photo:cartoon": "photo:sketch"}


def trained(bench: Bench, task: str, source: Rows, seed: int, suffix: str = "") -> Path:
    return bench.run(f"start{suffix}-{name_of(task)}", source, source, seed, method="source_only").folder


def adapted(start: Path, name: str, images: Rows, seed: int, **changes: Any) -> Path:
    folder = start.with_name(name.replace(":", "-") + f"-seed{seed}")
    if not (folder / "result.json").exists():
        folder.mkdir(exist_ok=True)
        np.savez(file := folder / "new.npz", features=images.features)
        changes |= {"seed": seed, "train.report": False}
        uda_jax.train_and_evaluate(adaptation_config(str(start), str(file), str(folder), changes), folder)
        file.unlink()
    return folder


def accuracy(folder: Path, images: Rows) -> float:
    return 100 * float(np.mean(np.array(uda_jax.load(folder).predict(images.features).labels) == images.labels))


def once(bench: Bench, task: str, seed: int) -> Figures:
    source, target = bench.domains(task)
    start = trained(bench, task, source, seed)
    runs = {
        method: adapted(start, f"free-{method}-{name_of(task)}", target, seed, method=method)
        for method in ("auto", "shot")
    }
    figures = {"Before": accuracy(start, target)} | {
        f"`{method}`": accuracy(run, target) for method, run in runs.items()
    }
    estimate = json.loads((runs["auto"] / "result.json").read_text())["estimated_accuracy"]["value"]
    return figures | {"Error of `auto`'s estimate": abs(100 * estimate - figures["`auto`"])}


def without_statistics(bench: Bench, task: str, seed: int) -> Figures:
    """The starting model has lost what a model of the first release lacks."""
    source, target = bench.domains(task)
    start = trained(bench, task, source, seed)
    bare = Path(shutil.copytree(start, start.with_name(f"bare-{start.name}"), dirs_exist_ok=True))
    model = dataclasses.replace(read_model(start), head=None, statistics=None, class_texts=None)
    (bare / "model.safetensors").write_bytes(model_bytes(model, model))
    after = adapted(bare, f"free-bare-{name_of(task)}", target, seed)
    return {"Before": accuracy(start, target), "`auto`": accuracy(after, target)}


def batches(bench: Bench, task: str, seed: int) -> Figures:
    """Three batches of one target, and then two of another. A quarter of each domain is kept apart for scoring."""
    then = next(name for name in PAIRS + OFFICE if name_of(name) == THEN[name_of(task)])
    random = np.random.default_rng(seed)
    domains = *bench.domains(task), bench.domains(then)[1]
    quarters = [random.permutation(len(domain.labels)) % 4 for domain in domains]
    scored = [domain.where(its == 0) for domain, its in zip(domains, quarters, strict=True)]
    models = [trained(bench, task, domains[0].where(quarters[0] > 0), seed, "_of_batches")]
    for number, (domain, quarter) in enumerate([(1, 1), (1, 2), (1, 3), (2, 1), (2, 2)], start=1):
        batch = domains[domain].where(quarters[domain] == quarter)
        models.append(adapted(models[-1], f"batch{number}-{name_of(task)}", batch, seed))
    shown = {"First target": (1, [0, 1, 3, 5]), "Second target": (2, [0, 3, 5]), "Source": (0, [0, 5])}
    return {
        f"{title}, after {count}": accuracy(models[count], scored[domain])
        for title, (domain, counts) in shown.items()
        for count in counts
    }


TABLES: Tables = {
    "once": (once, PAIRS + OFFICE),
    "office": (once, OFFICE),
    "without_statistics": (without_statistics, PAIRS + OFFICE),
    "batches": (batches, [task for task in PAIRS + OFFICE if name_of(task) in THEN]),
}

if __name__ == "__main__":
    measure(__doc__, TABLES)
