"""Joining the other hosts before the first computation, and leaving without waiting for one that is gone."""

import concurrent.futures
import contextlib
import functools
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator

import jax
from jax._src import cloud_tpu_init, clusters

from uda_jax.errors import InputError, Preempted
from uda_jax.training import hosts as hosts_module

HEARTBEAT_SECONDS = 60  # A host that is silent for this long is taken for dead, and JAX ends the others.
JOINING_SECONDS = 600
FIRST_NOTICE_SECONDS = 15
_SECONDS_BETWEEN_NOTICES = 60
_LEAVING_SECONDS = 10
_FLAGS = "--coordinator_address, --num_processes and --process_id"
# How Gloo, NCCL and the coordinator report a peer that has gone.
_LOST_PEER = re.compile(r"gloo|ncclRemoteError|remote process exited|^UNAVAILABLE|^ABORTED", re.IGNORECASE)
_ON_A_POD = (
    "the other workers of this TPU",
    "Start the same command on every worker, as launch/tpu.sh does, or with `gcloud compute tpus tpu-vm ssh "
    "--worker=all`.",
)
_IN_SLURM = "the other tasks of this Slurm step", "Every task of srun must run the same command."

_log = logging.getLogger(__name__)
_joining = threading.Event()


def join(address: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Joins the cluster that the flags name, or that this process was plainly started in. Otherwise asks nobody."""
    if (address, num_processes, process_id) != (None, None, None):
        _check_flags(address, num_processes, process_id)
        method = "slurm" if _in_slurm_step() else "deactivate"  # Slurm still says which GPU is this task's.
        awaited = f"all {num_processes} processes to join {address}", f"Start each of them, with {_FLAGS}."
    elif _in_slurm_step():
        method, awaited = "slurm", _IN_SLURM
    elif _on_tpu_that_may_be_a_pod():
        method, awaited = None, _ON_A_POD
    else:
        return
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    initialize = functools.partial(
        jax.distributed.initialize,
        address,
        num_processes,
        process_id,
        cluster_detection_method=method,
        initialization_timeout=JOINING_SECONDS + 60,  # Our own limit must come first.
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )
    _wait_aloud(initialize, *awaited)


def place_in_cluster() -> tuple[int, int]:
    """This process's number among those that were plainly started together, and their count. It joins nobody."""
    if _in_slurm_step():
        return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    for pod in (clusters.GkeTpuCluster, clusters.GceTpuCluster) if _on_tpu_that_may_be_a_pod() else ():
        if pod.is_env_present():
            return pod.get_process_id(), pod.get_process_count()
    return 0, 1


def leave(exit_code: int) -> None:
    """Returns if every host is leaving. If not, ends the process, which JAX would keep waiting for minutes."""
    with contextlib.suppress(TimeoutError, jax.errors.JaxRuntimeError, Preempted, KeyboardInterrupt):
        if not _joining.is_set():
            hosts_module.exchange(None, topic="leaving", seconds=_LEAVING_SECONDS)
            return
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)


@contextlib.contextmanager
def lost_host_as_preemption() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if hosts_module.count() == 1 or isinstance(error, InputError) or not _LOST_PEER.search(str(error)):
            raise
        raise Preempted("Another host was lost.") from error


def _wait_aloud(initialize: Callable[[], None], awaited: str, remedy: str) -> None:
    """JAX waits in silence, hears no signal meanwhile, and aborts when its time is up. So it waits in a thread."""
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def attempt() -> None:
        try:
            outcome.set_result(initialize())
        except Exception as error:
            outcome.set_exception(error)

    _joining.set()
    threading.Thread(target=attempt, daemon=True).start()
    deadline, pause = time.monotonic() + JOINING_SECONDS, FIRST_NOTICE_SECONDS
    while not concurrent.futures.wait([outcome], min(pause, deadline - time.monotonic())).done:
        if (left := deadline - time.monotonic()) <= 0:
            raise InputError(f"Waited {JOINING_SECONDS} seconds for {awaited}, in vain. {remedy}")
        _log.info("Waiting for %s, for up to %.0f more seconds. %s", awaited, left, remedy)
        pause = _SECONDS_BETWEEN_NOTICES
    if isinstance(error := outcome.exception(), RuntimeError | ValueError | OSError):
        cause = str(error).partition("\n")[0]
        raise InputError(f"Cannot join the other hosts ({cause}). {remedy}") from error
    outcome.result()
    _joining.clear()


def _check_flags(address: str | None, num_processes: int | None, process_id: int | None) -> None:
    if address is None or num_processes is None or process_id is None:
        raise InputError(f"Give all three of {_FLAGS}, or none of them.")
    if not (port := re.fullmatch(r"\S+:(\d{1,5})", address)) or not 0 < int(port[1]) < 2**16:
        raise InputError(f"--coordinator_address is {address!r}. Set it to HOST:PORT, a free port of process 0's host.")
    if not 0 <= process_id < num_processes:
        raise InputError(
            f"--process_id is {process_id} and --num_processes is {num_processes}. Number the processes from 0."
        )


def _in_slurm_step() -> bool:
    """One of several tasks of `srun`. A batch script or a shell inside an allocation is none."""
    return os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"


def _on_tpu_that_may_be_a_pod() -> bool:
    """JAX has looked for the chips on the PCI bus. Colab and Kaggle lend one host, and turn the metadata off."""
    if not cloud_tpu_init.running_in_cloud_tpu_vm or "tpu" not in (os.environ.get("JAX_PLATFORMS") or "tpu"):
        return False
    if hosts := os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," in hosts
    return "TPU_SKIP_MDS_QUERY" not in os.environ
