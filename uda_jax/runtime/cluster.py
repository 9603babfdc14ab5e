"""Joining the other hosts before the first computation, and leaving without waiting for one that is gone."""

import concurrent.futures
import contextlib
import functools
import importlib.util
import logging
import os
import re
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from uda_jax.errors import InputError, Preempted
from uda_jax.runtime import distributed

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
# TPU chips on the PCI bus, by Google's vendor number and the device numbers that JAX looks for.
_TPU_CHIP = re.compile(r"^PCI_ID=1AE0:00(27|56|5E|62|63|6F|76)$", re.IGNORECASE | re.MULTILINE)
PCI_DEVICES = Path("/sys/bus/pci/devices")
_IN_SLURM = "the other tasks of this Slurm step", "Every task of srun must run the same command."

_log = logging.getLogger(__name__)
_joining = threading.Event()


def join(address: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Joins the cluster that the flags name, or the Slurm step or TPU pod that it is in. Otherwise it does nothing."""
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
    """Returns this process's number in its Slurm step or TPU pod, and the number of processes there.

    JAX would say so only after joining them all and taking the devices, which a sweep must leave to its runs.
    """
    if _in_slurm_step():
        return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    if not _on_tpu_that_may_be_a_pod():
        return 0, 1
    if workers := _tpu_workers_in_environment():  # Kubernetes sets these variables. A TPU VM has a metadata server.
        number = os.environ["TPU_WORKER_ID"]
    elif number := _instance_attribute("agent-worker-number"):
        workers = _instance_attribute("worker-network-endpoints").split(",")
    else:
        return 0, 1
    this_slice, num_slices = (
        int(os.environ.get("MEGASCALE_SLICE_ID", 0)),
        int(os.environ.get("MEGASCALE_NUM_SLICES", 1)),
    )
    return int(number) + this_slice * len(workers), num_slices * len(workers)


def num_tpu_chips() -> int:
    """Counts this host's chips without starting JAX."""
    return sum(bool(_TPU_CHIP.search(path.read_text())) for path in PCI_DEVICES.glob("*/uevent"))


def leave(exit_code: int) -> None:
    """Returns if every host is leaving. If not, it ends the process, because JAX would wait for minutes on exit."""
    with contextlib.suppress(TimeoutError, RuntimeError, AssertionError, Preempted, KeyboardInterrupt):
        if not _joining.is_set():
            distributed.all_gather(None, topic="leaving", seconds=_LEAVING_SECONDS)
            return
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)


@contextlib.contextmanager
def lost_host_as_preemption() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, TimeoutError) as error:
        # Orbax turns any failure of a barrier into a `TimeoutError`.
        cause = error.__cause__ if isinstance(error, TimeoutError) else error
        if distributed.num_hosts() == 1 or isinstance(error, InputError) or not _LOST_PEER.search(str(cause)):
            raise
        raise Preempted("Another host was lost.") from error


def _wait_aloud(initialize: Callable[[], None], awaited: str, remedy: str) -> None:
    """JAX waits in silence, hears no signal meanwhile, and aborts when its time is up. So it waits in a thread."""
    outcome: concurrent.futures.Future[None] = concurrent.futures.Future()

    def attempt() -> None:
        try:
            initialize()
            outcome.set_result(None)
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
    """Whether this is one of several tasks of `srun`. A batch script or a shell inside an allocation is not."""
    return os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1"


def _on_tpu_that_may_be_a_pod() -> bool:
    """Colab and Kaggle lend a single host, and turn off the queries to the metadata server."""
    if not (num_tpu_chips() and importlib.util.find_spec("libtpu")) or "tpu" not in (
        os.environ.get("JAX_PLATFORMS") or "tpu"
    ):
        return False
    if workers := _tpu_workers_in_environment():
        return len(workers) > 1
    return "TPU_SKIP_MDS_QUERY" not in os.environ


def _tpu_workers_in_environment() -> list[str]:
    addresses = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    return addresses.split(",") if addresses else []


def _instance_attribute(name: str) -> str:
    """Asks a TPU VM's metadata server, as JAX does. The answer is empty if the server does not have the attribute."""
    server = os.environ.get("GCE_METADATA_IP", "metadata.google.internal")
    url = f"http://{server}/computeMetadata/v1/instance/attributes/{name}"
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, headers={"Metadata-Flavor": "Google"}), timeout=60
        ) as reply:
            return reply.read().decode()
    except urllib.error.HTTPError as error:
        if error.code != 404:
            raise
        return ""
