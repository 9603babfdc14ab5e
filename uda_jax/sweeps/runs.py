"""A sweep's runs, and what each has left in its folder."""

import dataclasses
import functools
import hashlib
import itertools
import math
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from uda_jax.data.eviction import claims_released_afterwards
from uda_jax.data.settings import DataSettings
from uda_jax.errors import InputError
from uda_jax.evaluation.finished_run import FinishedRun
from uda_jax.evaluation.validation import metric_of
from uda_jax.methods.registry import METHODS, compose, section_of
from uda_jax.models.backbones import ModelSettings
from uda_jax.runtime.workdir import Workdir, changes_that_forbid_resuming
from uda_jax.settings.defaults import SETTLED_AT_START, resolve
from uda_jax.settings.keys import Values, flatten
from uda_jax.storage.files import Location
from uda_jax.sweeps.definition import Sweep, Task
from uda_jax.tasks.domains import domains_of, locate_domains
from uda_jax.tasks.fingerprints import FILE_KEYS, of_data, of_files, of_own_code
from uda_jax.tasks.warm_start import read_start

MOST_RUNS = 20_000


class Row(NamedTuple):
    """A method with one value for each of the varied keys that it has."""

    label: str
    setting: tuple[tuple[str, object], ...]

    def __str__(self) -> str:
        return ", ".join([self.label, *(f"{key}={value}" for key, value in self.setting)])


class Run(NamedTuple):
    row: Row
    task: Task
    seed: int

    def __str__(self) -> str:
        return f"{self.row}, {self.task.source} -> {self.task.target}, seed {self.seed}"

    @property
    def folder(self) -> str:
        """The run's folder inside the sweep's. It does not depend on the other runs, so a sweep can grow."""
        row = ",".join([self.row.label, *(f"{key}={value}" for key, value in sorted(self.row.setting))])
        return f"runs/{_file_name(row)}/{_file_name(self.task.source)}-{_file_name(self.task.target)}-seed{self.seed}"


class Result(NamedTuple):
    accuracy: dict[str, float] | None
    score: float | None  # The selected checkpoint's score under the validator that chooses settings.
    warnings: list[str]


@dataclasses.dataclass(frozen=True)
class Plan:
    sweep: Sweep
    rows: list[Row]
    folder: Location

    @property
    def runs(self) -> list[Run]:
        """All runs of one seed come before the next seed, so that a complete table exists early."""
        triples = itertools.product(self.sweep.seeds, self.rows, self.sweep.tasks)
        return [Run(row, task, seed) for seed, row, task in triples]

    def overrides(self, run: Run) -> Values:
        """The values in which `run` differs from the config."""
        sweep = self.sweep
        own = sweep.methods[run.row.label] | dict(run.row.setting)
        if run.row.setting:
            others = (sweep.shared | own).get("train.other_validators", "")
            own["train.other_validators"] = f"{others},{sweep.choose}".lstrip(",")
        return own | {"data.source": run.task.source, "data.target": run.task.target, "seed": run.seed}

    def values(self, run: Run, stored: Values | None = None) -> Values:
        """Returns the run's checked config. Open choices are taken from `stored`, or else made as for a TPU."""
        chosen = {name: stored[name] for name in SETTLED_AT_START} if stored else {}
        return resolve(chosen | flatten(self.sweep.shared | self.overrides(run)), {}, for_tpu=True)

    def results(self) -> dict[Run, Result]:
        """Returns the results of the finished runs. A folder that holds a different run is refused."""
        with ThreadPoolExecutor(16) as pool:  # In a bucket, each takes several requests.
            found = zip(self.runs, pool.map(self.result, self.runs), strict=True)
            return {run: result for run, result in found if result}

    def require_same_inputs(self, finished: Iterable[Run]) -> None:
        """Refuses the finished runs if the user's own files have changed. Those that are absent cannot be compared."""
        files = functools.cache(of_files)

        @functools.cache
        def fingerprints(data: DataSettings, start_from: str) -> dict[str, str]:
            try:
                start = read_start(start_from)[0] if start_from else None
                known = (start.classes, start.columns) if start else ((), ())
                with claims_released_afterwards():
                    return of_data(locate_domains(data, 0, *known)())
            except InputError:
                return {}

        for run in finished:
            workdir = Workdir(self.folder / run.folder)
            values = self.values(run, workdir.stored_values)
            changes = [
                f"the content of {key} has changed"
                for key in FILE_KEYS
                for name, found in files(key, values[key]).items()
                if workdir.fingerprints.get(name, found) != found
            ]
            if not domains_of(values["data.dataset"]):
                data = {key.removeprefix("data."): value for key, value in values.items() if key.startswith("data.")}
                changes += workdir.changed_inputs(fingerprints(DataSettings(**data), values["train.start_from"]))
            workdir.refuse(changes)

    def result(self, run: Run) -> Result | None:
        workdir = Workdir(self.folder / run.folder)
        if not (stored := workdir.stored_values):
            return None
        values = self.values(run, stored)
        changes = changes_that_forbid_resuming(values, stored)
        # A single run would compare the files themselves, but a finished one is not started again.
        for key in (*FILE_KEYS, "data.target_test"):
            if values[key] != stored[key]:
                changes.append(f"{key} was {stored[key] or 'unset'} and is now {values[key] or 'unset'}")
        methods = compose(values["method"], frozen_backbone=values["model.freeze_backbone"])
        model = ModelSettings(values["model.backbone"], architecture=values["model.architecture"])
        workdir.refuse(changes + workdir.changed_inputs(of_own_code(methods, model)))
        if not (workdir.result and workdir.is_finished(values["train.extra_steps"])):
            return None
        finished = FinishedRun(workdir.folder, workdir.result, stored, workdir.fingerprints, None)
        score = finished.at_selection(metric_of(self.sweep.choose)) if run.row.setting else None
        return Result(workdir.result["accuracy"], score, [each["kind"] for each in workdir.result["warnings"]])


def make_plan(sweep: Sweep, folder: Location) -> Plan:
    """Checks every row's settings, so that a mistake shows before any run starts."""
    grids = {label: _grid(sweep, own) for label, own in sweep.methods.items()}
    if unused := [key for key in sweep.vary if not any(key in grid for grid in grids.values())]:
        raise InputError(f"{unused[0]} is varied, but none of the sweep's methods has it. Add one, or leave it out.")
    count = sum(math.prod(map(len, grid.values())) for grid in grids.values()) * len(sweep.tasks) * len(sweep.seeds)
    if count > MOST_RUNS:
        raise InputError(f"The sweep has {count} runs, above the limit of {MOST_RUNS}. Vary less, or split it.")
    rows = [
        Row(label, tuple(zip(grid, values, strict=True)))
        for label, grid in grids.items()
        for values in itertools.product(*grid.values())
    ]
    plan = Plan(sweep, rows, folder)
    for row, seed in [*((row, sweep.seeds[0]) for row in rows), *((rows[0], seed) for seed in sweep.seeds)]:
        plan.values(Run(row, sweep.tasks[0], seed))
    return plan


def _grid(sweep: Sweep, own: Values) -> dict[str, list[object]]:
    """The varied keys that matter to a row, and that it does not fix itself."""
    parts = compose((sweep.shared | own)["method"], frozen_backbone=False)
    foreign = set(METHODS) - set(map(section_of, parts))
    return {key: values for key, values in sweep.vary.items() if key.split(".")[0] not in foreign and key not in own}


def _file_name(text: str) -> str:
    plain = re.sub(r"[^A-Za-z0-9_+=,.]+", "_", text)[-100:].strip("._")
    return plain if plain == text else f"{plain}_{hashlib.sha256(ascii(text).encode()).hexdigest()[:6]}"
