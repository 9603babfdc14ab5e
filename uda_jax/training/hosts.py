"""What the hosts of a run tell each other. With one host, every function here does the obvious thing.

One host, the leader, reads the user's files and writes the workdir. Every host must call these functions in the same
order. They wait through the coordinator's store, for as long as it takes, where a collective would time out.
"""

import itertools
import json
import time
from collections.abc import Callable
from typing import Any, TypeVar

import flax.serialization
import jax
import numpy as np
from jax._src.distributed import global_state  # JAX has no public way to its store. Orbax takes this one too.
from jax.experimental import multihost_utils

from uda_jax.errors import InputError, Preempted, TrainingError

_Result = TypeVar("_Result")
_ERRORS: tuple[type[BaseException], ...] = (InputError, OSError, Preempted, KeyboardInterrupt, TrainingError)
_exchanges = itertools.count()


def count() -> int:
    return global_state.num_processes if jax.distributed.is_initialized() else 1


def number() -> int:
    """The one that the launcher gave this host. On a TPU, `jax.process_index()` can be another."""
    return global_state.process_id if jax.distributed.is_initialized() else 0


def is_leader() -> bool:
    """Starts JAX's backend. The leader is JAX's process 0, because Orbax writes NumPy arrays on that one alone."""
    return count() == 1 or jax.process_index() == 0


def exchange(value: Any, *, topic: str | None = None, seconds: float = float("inf")) -> list[Any]:
    """Every host's `value`, which JSON must hold. An exchange with a `topic` of its own need not keep the order."""
    if count() == 1:
        return [value]
    prefix, deadline = f"uda_jax/{topic or next(_exchanges)}", time.monotonic() + seconds
    global_state.client.key_value_set(f"{prefix}/{number()}", json.dumps(value))  # type: ignore[union-attr]
    return [json.loads(_awaited(f"{prefix}/{host}", deadline)) for host in range(count())]


def together(function: Callable[[], _Result], *, name_the_host: bool = True) -> _Result:
    """Runs `function` on every host, and waits for all. If it fails on one, it fails on all."""
    if count() == 1:
        return function()
    try:
        result = function()
    except BaseException as error:
        kind = next((index for index, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)
        exchange((kind, str(error)))
        raise
    for host, failure in enumerate(exchange(None)):
        if failure:
            raise _ERRORS[failure[0]](f"On host {host}: {failure[1]}" if name_the_host else failure[1])
    return result


def from_leader(function: Callable[[], Any]) -> Any:
    """Runs `function` on the leader alone. Every host gets its error, or its result, which JSON must hold."""
    return _leaders(together(function if is_leader() else lambda: None, name_the_host=False))


def arrays_from_leader(function: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The same for large dictionaries of NumPy arrays, which travel between the devices."""
    if count() == 1:
        return function()
    content = together(
        lambda: flax.serialization.msgpack_serialize(function()) if is_leader() else b"", name_the_host=False
    )
    length = _leaders(len(content))
    # As whole numbers, since the broadcast is a sum, which would turn -0.0 into 0.0.
    words = np.frombuffer(content.ljust(-(-length // 4) * 4, b"\0"), np.uint32)
    received = multihost_utils.broadcast_one_to_all(words, is_source=is_leader())
    return flax.serialization.msgpack_restore(received.tobytes()[:length])


def _leaders(value: Any) -> Any:
    """The leader's `value`, on every host."""
    return next(its for leads, its in exchange((is_leader(), value)) if leads)


def _awaited(key: str, deadline: float) -> str:
    pause = 0.001
    while time.monotonic() < deadline:
        try:
            return global_state.client.key_value_try_get(key)  # type: ignore[union-attr]
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
        time.sleep(pause := min(2 * pause, 0.25))
    raise TimeoutError(f"another host did not answer ({key})")
