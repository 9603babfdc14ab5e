"""What the hosts of a run tell each other. With one host, each function simply does its work there.

The primary host, which is JAX's process 0, reads the user's files and writes the workdir. Every host must call these
functions in the same order. They wait through the key-value store of JAX's coordination service. Unlike a collective,
that has no time limit, and the primary host may need hours to prepare the data.
"""

import contextlib
import itertools
import json
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from uda_jax.errors import InputError, Preempted, TrainingError, first_few
from uda_jax.storage.files import Location, atomically

_Result = TypeVar("_Result")
# An error keeps its type on the other hosts if it is one of these. Any other arrives as the last of them.
_ERRORS: tuple[type[BaseException], ...] = (InputError, OSError, Preempted, KeyboardInterrupt, TrainingError)
_SECONDS_TO_APPEAR = 10  # A network file system may take a moment to show a new file.
_messages = itertools.count()


def num_hosts() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def is_primary_host() -> bool:
    """On a TPU pod, this need not be the worker that Google Cloud numbers 0."""
    return num_hosts() == 1 or jax.process_index() == 0


def all_gather(value: _Result, *, topic: str | None = None, seconds: float = float("inf")) -> list[_Result]:
    """Returns the `value` of every host. JSON must be able to hold it. A call with a `topic` may come out of order."""
    if num_hosts() == 1:
        return [value]
    prefix, deadline = f"uda_jax/{topic or next(_messages)}", time.monotonic() + seconds
    _send(f"{prefix}/{jax.process_index()}", value)
    return [_receive(f"{prefix}/{host}", deadline) for host in range(num_hosts())]


def on_all_hosts(function: Callable[[], _Result]) -> _Result:
    """Runs `function` on every host, and waits for all of them. If it fails on one host, it fails on all."""
    if not jax.distributed.is_initialized():
        return function()
    try:
        result = function()
    except BaseException as error:
        with contextlib.suppress(RuntimeError, AssertionError):  # If JAX cannot start, nothing can be sent.
            all_gather(_describe(error))
        raise
    for host, failure in enumerate(all_gather(None)):
        if failure:
            raise _ERRORS[failure[0]](f"On host {host}: {failure[1]}")
    return result


def on_primary(function: Callable[[], _Result]) -> _Result:
    """Runs `function` on the primary host. The other hosts wait for it, and get its error.

    They get None in place of its result, so that may only be used in further calls on the primary host.
    """
    results: list[_Result] = []
    from_primary(lambda: results.append(function()))
    return results[0] if results else cast(_Result, None)


def from_primary(function: Callable[[], _Result]) -> _Result:
    """Runs `function` on the primary host. Every host gets its error or its result, which is sent as JSON."""
    if num_hosts() == 1:
        return function()
    key = f"uda_jax/{next(_messages)}"
    if not is_primary_host():
        failure, result = _receive(key)
        if failure:
            raise _ERRORS[failure[0]](failure[1])
        return result
    try:
        result = function()
    except BaseException as error:
        _send(key, (_describe(error), None))
        raise
    _send(key, (None, result))
    return result


def arrays_from_primary(function: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Like `from_primary`, for a large dictionary of NumPy arrays. It travels between the devices."""
    if num_hosts() == 1:
        return function()
    content = bytes_from_primary(lambda: flax.serialization.msgpack_serialize(function()))
    return flax.serialization.msgpack_restore(content)


def bytes_from_primary(function: Callable[[], bytes]) -> bytes:
    content = on_primary(function) or b""
    length = all_gather(len(content))[0]
    # The bytes are sent as integers, because the broadcast is a sum, which would turn -0.0 into 0.0.
    words = np.frombuffer(content.ljust(-(-length // 4) * 4, b"\0"), np.uint32)
    return multihost_utils.broadcast_one_to_all(words).tobytes()[:length]


def require_same_config(values: Mapping[str, object], but_for: Collection[str]) -> None:
    if jax.process_count() != num_hosts():
        raise InputError("JAX has several hosts but has not joined them. Call jax.distributed.initialize() first.")
    first, *others = all_gather({name: value for name, value in values.items() if name not in but_for})
    for host, theirs in enumerate(others, start=1):
        if names := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            raise InputError(f"Hosts 0 and {host} differ in {first_few(names)}. Run the same command on every host.")


def require_shared_folder(kind: str, setting: str, locate: Callable[[], Location]) -> None:
    """Checks that every host can see a file that the primary host writes to the folder."""
    if num_hosts() == 1:
        return
    folder = on_all_hosts(locate)
    probe = folder / from_primary(lambda: f".probe-{uuid.uuid4().hex}")

    def write() -> None:
        with atomically(probe) as scratch:
            scratch.touch()

    def find() -> None:
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not probe.exists():
            if time.monotonic() > deadline:
                raise InputError(
                    f"The {kind} {folder} is not the one that host 0 sees. "
                    f"Set {setting} to a gs:// path, or to a folder on a disk that all hosts share."
                )
            time.sleep(0.2)

    on_primary(write)
    try:
        on_all_hosts(find)
    finally:
        if is_primary_host():
            probe.unlink()


def _describe(error: BaseException) -> tuple[int, str]:
    return next((index for index, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1), str(error)


def _send(key: str, value: object) -> None:
    ocp.multihost.get_jax_distributed_client().key_value_set(key, json.dumps(value))


def _receive(key: str, deadline: float = float("inf")) -> Any:
    """It polls, because Python cannot handle a signal during the client's blocking call."""
    pause = 0.001
    while time.monotonic() < deadline:
        try:
            return json.loads(ocp.multihost.get_jax_distributed_client().key_value_try_get(key))
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
        time.sleep(pause := min(2 * pause, 0.25))
    raise TimeoutError(f"another host did not answer ({key})")
