"""Gives every host the run's task. Rows in the cache travel through the shared cache, and the rest as a message."""

import functools
import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax

from uda_jax.data.cache import entry_name, entry_named, synchronise
from uda_jax.data.records import ImageRecords
from uda_jax.data.rows import CachedArray, Rows
from uda_jax.data.task import Labelled, Task
from uda_jax.models.backbones import ModelSettings, settings_of_parts
from uda_jax.models.layers import Variables
from uda_jax.runtime import distributed
from uda_jax.settings.sections import Settings
from uda_jax.tasks.features import Job, extract, feature_extractor
from uda_jax.tasks.inputs import Inputs
from uda_jax.training.state import as_numpy

_Shared = TypeVar("_Shared")
_CLASSES = {(kind.__module__, kind.__name__) for kind in (Task, Labelled, Rows, CachedArray, ImageRecords, Job)}
_OF_NUMPY = {"dtype", "ndarray", "_reconstruct", "_frombuffer", "scalar"}


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        """Every path is that of a cache entry, which each host has in a folder of its own."""
        return entry_name(value) if isinstance(value, Path) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Path:
        return entry_named(name)

    def find_class(self, module: str, name: str) -> object:
        """A message may hold only arrays and the parts of a task, so it cannot run code."""
        if (module, name) in _CLASSES or (module.partition(".")[0] == "numpy" and name in _OF_NUMPY):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"A message from the primary host holds {module}.{name}.")


def shared_tasks(make: Callable[[], tuple[Task, Task]]) -> tuple[Task, Task]:
    """Calls `make` on the primary host. The other hosts get its tasks without the weights to start from."""
    tasks = distributed.on_primary(make)
    if distributed.num_hosts() == 1:
        return tasks
    first, second = _from_primary(lambda: [task._replace(variables={}) for task in tasks])
    parts = first.source.rows, first.target, first.scored, first.labelled.rows, first.held_out.rows
    distributed.on_all_hosts(lambda: synchronise(entry for rows in parts for entry in rows.entries))
    return tasks or (first, second)


def extract_on_all_hosts(settings: Settings, inputs: Inputs) -> None:
    """Divides the features that the cache lacks among the hosts, which put them in the shared cache."""
    if distributed.num_hosts() == 1 or not (settings.model.freeze_backbone and settings.data.has_images):
        return

    def work_of_part(number: int) -> tuple[list[Job], Variables]:
        assert inputs.features
        part, domains = inputs.features.parts[number], inputs.domains
        roles = domains.source, domains.target, domains.test, domains.labelled
        jobs = part.jobs(domain for domain in roles if domain and domain.paths)
        return jobs, as_numpy(part.variables) if jobs else {}

    def do_own_share(model: ModelSettings, jobs: list[Job], variables: Variables) -> None:
        largest_first = sorted(jobs, key=lambda job: (-len(job.pixels), entry_name(job.entry)))
        own = largest_first[jax.process_index() :: distributed.num_hosts()]
        synchronise(entry for job in own for entry in job.pixels.entries)
        extractor = functools.cache(lambda: feature_extractor(variables, model, settings))
        extract(own, extractor, "This host's share of the features", total=sum(len(job.pixels) for job in own))

    for number, model in enumerate(settings_of_parts(settings.model)):
        work = _from_primary(functools.partial(work_of_part, number))
        distributed.on_all_hosts(functools.partial(do_own_share, model, *work))


def _from_primary(make: Callable[[], _Shared]) -> _Shared:
    def message() -> bytes:
        _Pickler(content := io.BytesIO()).dump(make())
        return content.getvalue()

    return _Unpickler(io.BytesIO(distributed.bytes_from_primary(message))).load()
