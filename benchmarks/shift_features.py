"""Runs on the cached features of the real shifts, so that a benchmark can take any subset of a domain's images."""

import contextlib
import functools
import json
import logging
import multiprocessing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from real_shifts import OFFICE, left_out, name_of, take_own_cores
from uda_jax.configs import custom

from uda_jax import train_and_evaluate
from uda_jax.data.task import Task
from uda_jax.evaluation.analysis import Analysis
from uda_jax.runtime.backend import keep_compiled_programs
from uda_jax.settings.defaults import settings_of
from uda_jax.tasks.inputs import Inputs, load_inputs, load_task
from uda_jax.training.precision import computing


class Rows(NamedTuple):
    features: np.ndarray
    labels: np.ndarray  # Class names.
    texts: dict[str, np.ndarray]  # The embedding of each class's name, if the backbone has a text tower.

    def where(self, rows: np.ndarray) -> "Rows":
        return self._replace(features=self.features[rows], labels=self.labels[rows])

    def of_classes(self, names: Iterable[str]) -> "Rows":
        return self.where(np.isin(self.labels, list(names)))


class Finished(NamedTuple):
    folder: Path
    result: dict[str, Any]
    analysis: Analysis


class Bench(NamedTuple):
    workdir: Path
    data: str
    backbone: str
    shipped: bool = False  # Whether `auto` keeps its shipped numbers, which have seen every dataset.

    def domains(self, task: str) -> tuple[Rows, Rows]:
        source, target = folders_of(self.data, task)
        return self._rows(source, target), self._rows(target, source)

    def _rows(self, folder: str, other: str) -> Rows:
        path = self.workdir / self.backbone / f"{Path(folder.removesuffix('/images')).name}.npz"
        if not path.exists():
            config = custom.get_config()
            config.data.source, config.data.target, config.model.backbone = folder, other, self.backbone
            with computing(settings := settings_of(config)):
                inputs = load_inputs(settings, will_train=False)
                loaded = load_task(inputs)
            path.parent.mkdir(parents=True, exist_ok=True)
            texts = np.zeros(0) if loaded.class_texts is None else loaded.class_texts
            np.savez(path, x=loaded.source.rows[:], y=loaded.source.labels, classes=inputs.domains.classes, texts=texts)
        return read_rows(path)

    def run(self, name: str, source: Rows, target: Rows, seed: int, **changes: Any) -> Finished:
        """Trains with the recipe of `custom`, unless that run is finished. In a key, `__` stands for a dot."""
        folder = (
            self.workdir / self.backbone / f"{name.replace(':', '-')}-seed{seed}{'-shipped' if self.shipped else ''}"
        )
        if not (folder / "result.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            config = custom.get_config()
            config.seed, config.train.report = seed, False
            config.update_from_flattened_dict({key.replace("__", "."): value for key, value in changes.items()})
            for role, rows in (("source", source), ("target", target)):
                config.data[role], paths = str(folder / f"{role}.npz"), np.arange(len(rows.labels))
                np.savez(config.data[role], features=rows.features, labels=rows.labels, paths=paths)
            with _with_texts(source.texts):
                train_and_evaluate(config, folder)
            for role in ("source", "target"):
                Path(config.data[role]).unlink()
        return Finished(folder, json.loads((folder / "result.json").read_text()), Analysis.read(folder))


def folders_of(data: str, task: str) -> list[str]:
    dataset, inner = task.rpartition("/")[0], "/images" * (task in OFFICE)
    return [f"{data}/{dataset}/{domain}{inner}" for domain in name_of(task).split(":")]


def read_rows(path: Path) -> Rows:
    file = np.load(path)
    return Rows(file["x"], file["classes"][file["y"]], dict(zip(file["classes"], file["texts"], strict=False)))


def in_parallel(function: Callable[..., Any], cases: list[tuple[Any, ...]], jobs: int, together: int) -> list[Any]:
    """A case is a `Bench`, a task and a seed. `together` of them share a process, which reuses its programs."""
    context = multiprocessing.get_context("spawn")
    numbers = context.Queue()
    for number in range(jobs):
        numbers.put(number)
    groups = [cases[start : start + together] for start in range(0, len(cases), together)]
    with context.Pool(jobs, take_own_cores, (jobs, numbers)) as pool:
        results = pool.map(functools.partial(_each, function), groups, chunksize=1)
        pool.close()
        pool.join()
    return [result for group in results for result in group]


def _each(function: Callable[..., Any], cases: list[tuple[Any, ...]]) -> list[Any]:
    import jax

    keep_compiled_programs()
    logging.getLogger("uda_jax").setLevel(logging.ERROR)
    jax.clear_caches()
    results = []
    for bench, task, seed in cases:
        with contextlib.nullcontext() if bench.shipped else left_out(task):
            results.append(function(bench, task, seed))
    return results


def _with_texts(texts: dict[str, np.ndarray]) -> Any:
    """A file of features has no class names' embeddings, so this adds those that a run on the images would have."""

    def with_texts(inputs: Inputs) -> Task:
        return load_task(inputs)._replace(class_texts=np.stack([texts[name] for name in inputs.domains.classes]))

    return mock.patch("uda_jax.run.load_task", with_texts) if texts else contextlib.nullcontext()
