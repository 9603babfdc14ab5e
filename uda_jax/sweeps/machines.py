"""Which runs are this machine's, and on which device each goes. JAX is not started, or it would hold the devices."""

import glob
import os
from typing import NamedTuple

from jax._src import hardware_utils

from uda_jax.errors import InputError
from uda_jax.training.cluster import place_in_cluster

Environment = dict[str, str]

_FIRST_TPU_PORT = 8476


class Share(NamedTuple):
    first: int
    stride: int


def share_of_runs(index: int | None, count: int | None) -> Share:
    """The flags split the sweep, and the tasks of `srun` or the hosts of a TPU pod then split their part."""
    if (index is None) != (count is None):
        raise InputError("Give both --index and --count, or neither.")
    index, count = index or 0, 1 if count is None else count
    if not 0 <= index < count:
        raise InputError(f"--index is {index} and --count is {count}. Number the machines from 0.")
    place, size = place_in_cluster()
    return Share(index + count * place, count * size)


def slots(jobs: int | None) -> list[Environment]:
    """The environment for each of the runs that go at once: by default, one to an accelerator."""
    if jobs is not None and not 1 <= jobs <= 256:
        raise InputError(f"--jobs is {jobs}. Set it to a number from 1 to 256.")
    alone = {name: value for name, value in os.environ.items() if name != "SLURM_STEP_NUM_TASKS"}
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu"
    if not on_cpu and (chips := _tpu_chips()):
        if (jobs or 0) > chips:
            raise InputError(f"--jobs is {jobs}, but a TPU chip takes one run, and there are {chips}. Lower it.")
        return [alone | _one_chip(chip) for chip in range(jobs or chips)]
    if not on_cpu and (gpus := _gpus()):
        shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if (jobs or 0) > len(gpus) else {}
        return [alone | shared | {"CUDA_VISIBLE_DEVICES": gpus[job % len(gpus)]} for job in range(jobs or len(gpus))]
    return [alone] * (jobs or 1)


def _tpu_chips() -> int:
    return hardware_utils.num_available_tpu_chips_and_device_id()[0]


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
