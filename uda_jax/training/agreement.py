"""Before several hosts train: they must have been given one run, and must see one workdir and one cache."""

import time
import uuid

import jax

from uda_jax.data.cache import shared_folder
from uda_jax.errors import InputError, first_few
from uda_jax.files import Location, atomically, located
from uda_jax.training import hosts
from uda_jax.training.config import PATHS, Values

_SECONDS_TO_APPEAR = 10  # A network file system may take a moment to show a new file.


def require_one_config(given: Values) -> None:
    if jax.process_count() != hosts.count():
        raise InputError("JAX has several hosts but has not joined them. Call jax.distributed.initialize() first.")
    # Only the leader opens the paths.
    first, *others = hosts.exchange({name: value for name, value in given.items() if name not in PATHS})
    for host, values in enumerate(others, start=1):
        if names := [name for name in first | values if first.get(name) != values.get(name)]:
            raise InputError(f"Hosts 0 and {host} differ in {first_few(names)}. Run the same command on every host.")


def require_shared_folders(workdir: str) -> None:
    if hosts.count() > 1:
        _require_shared("workdir", "--workdir", hosts.together(lambda: located("The workdir", workdir)))
        _require_shared("cache", "UDA_JAX_CACHE", hosts.together(shared_folder))


def _require_shared(kind: str, setting: str, folder: Location) -> None:
    probe = folder / hosts.exchange(f".probe-{uuid.uuid4().hex}")[0]

    def write() -> None:
        with atomically(probe) as scratch:
            scratch.touch()

    def find() -> None:
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not probe.exists():
            if time.monotonic() > deadline:
                raise InputError(
                    f"The {kind} {folder} is not the one that the leading host sees. "
                    f"Set {setting} to a gs:// path, or to a folder on a disk that all hosts share."
                )
            time.sleep(0.2)

    hosts.from_leader(write)
    try:
        hosts.together(find)
    finally:
        if hosts.is_leader():
            probe.unlink()
