"""Which runs this machine trains, and on which devices. JAX is not started, because it would take the devices."""

import glob
import os
from typing import NamedTuple

from uda_jax.errors import InputError
from uda_jax.runtime.cluster import num_tpu_chips, place_in_cluster

Environment = dict[str, str]

_FIRST_TPU_PORT = 8476


class Share(NamedTuple):
    first: int
    stride: int


def share_of_runs(index: int | None, count: int | None) -> Share:
    """The flags split the sweep between machines. The tasks of `srun` or the hosts of a pod split that part again."""
    if (index is None) != (count is None):
        raise InputError("Give both --index and --count, or neither.")
    index, count = index or 0, 1 if count is None else count
    if not 0 <= index < count:
        raise InputError(f"--index is {index} and --count is {count}. Number the machines from 0.")
    place, size = place_in_cluster()
    return Share(index + count * place, count * size)


def slots(jobs: int | None) -> list[Environment]:
    """Returns an environment for each of the runs that train at the same time. By default each accelerator has one."""
    if jobs is not None and not 1 <= jobs <= 256:
        raise InputError(f"--jobs is {jobs}. Set it to a number from 1 to 256.")
    alone = {name: value for name, value in os.environ.items() if name != "SLURM_STEP_NUM_TASKS"}
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu"
    if not on_cpu and (chips := num_tpu_chips()):
        if (jobs or 0) > chips:
            raise InputError(f"--jobs is {jobs}, but a TPU chip takes one run, and there are {chips}. Lower it.")
        return [alone | _one_chip(chip) for chip in range(jobs or chips)]
    if not on_cpu and (gpus := _gpus()):
        shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if (jobs or 0) > len(gpus) else {}
        return [alone | shared | {"CUDA_VISIBLE_DEVICES": gpus[job % len(gpus)]} for job in range(jobs or len(gpus))]
    return [alone] * (jobs or 1)


def _one_chip(chip: int) -> Environment:
    """Makes the chip a TPU of its own, as JAX's multi-process tests do."""
    port = _FIRST_TPU_PORT + chip
    return {
        "TPU_VISIBLE_CHIPS": str(chip),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "TPU_PROCESS_PORT": str(port),
        "CLOUD_TPU_TASK_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def _gpus() -> list[str]:
    present = ",".join(map(str, range(len(glob.glob("/dev/nvidia[0-9]*")))))
    gpus = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", present).split(",") if name not in ("", "-1")]
    if gpus and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        return [gpus[int(os.environ["SLURM_LOCALID"]) % len(gpus)]]
    return gpus
