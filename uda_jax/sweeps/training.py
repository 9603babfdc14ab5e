"""Trains a sweep's runs. Each has its own process, so that a crash in one does not stop the others."""

import collections
import contextlib
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from typing import NamedTuple

from uda_jax.data.cache import LACK_OF_SPACE
from uda_jax.errors import Preempted
from uda_jax.storage.files import Location, atomically
from uda_jax.sweeps.machines import Environment
from uda_jax.sweeps.runs import Plan, Run

_PROGRAM = (sys.executable, "-m", "uda_jax.main")


class Failure(NamedTuple):
    exit_code: int
    cause: str
    log: Location


def train(
    plan: Plan, runs: Sequence[Run], slots: Sequence[Environment]
) -> Generator[tuple[Run, Failure | None], None, None]:
    """Trains one run at a time in each slot, and yields each run as it ends, with its failure if it had one.

    If the generator is closed or interrupted, the runs in progress save a checkpoint and stop.

    If a run fails because the disk cannot hold the data of several tasks, it is tried again. From then on, only runs of
    the same task are trained at the same time.
    """
    waiting, going = collections.deque(runs), dict[int, _Job]()
    taking_turns, shared_the_disk = False, set[Run]()
    try:
        while waiting or going:
            for slot, environment in enumerate(slots):
                if slot in going or not waiting:
                    continue
                if any(job.run.task != waiting[0].task for job in going.values()):
                    if taking_turns:
                        break
                    shared_the_disk |= {waiting[0], *(job.run for job in going.values())}
                going[slot] = _Job(plan, waiting.popleft(), environment)
            time.sleep(0.1)
            for slot in [slot for slot, job in going.items() if job.process.poll() is not None]:
                with contextlib.closing(going.pop(slot)) as job:
                    failure = job.failure()
                    if failure and job.run in shared_the_disk and LACK_OF_SPACE.search(failure.cause):
                        shared_the_disk.remove(job.run)
                        waiting.appendleft(job.run)
                        taking_turns = True
                    else:
                        yield job.run, failure
    finally:
        for job in going.values():
            job.process.terminate()
        for job in going.values():
            job.close()


class _Job:
    def __init__(self, plan: Plan, run: Run, environment: Environment) -> None:
        self.run, self._log = run, plan.folder / f"{run.folder}.log"
        overrides = plan.sweep.overrides | plan.overrides(run)
        flags = [f"--config={plan.sweep.config}", f"--workdir={plan.folder / run.folder}"]
        flags += [f"--config.{key}={value}" for key, value in overrides.items()]
        self._output = output = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*_PROGRAM, *flags], env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )

    def failure(self) -> Failure | None:
        """Saves the output of the ended process, and returns why it failed, or None if it succeeded."""
        code = self.process.returncode
        if code in (75, -signal.SIGTERM):
            raise Preempted
        if code in (130, -signal.SIGINT):
            raise KeyboardInterrupt
        self._output.seek(0)
        output = self._output.read()
        with atomically(self._log) as scratch:
            scratch.write_bytes(output)
        if code == 0:
            return None
        if code < 0:
            return Failure(code, f"{signal.strsignal(-code)}.", self._log)
        return Failure(code, _cause(output.decode(errors="replace")) or f"The run exited with code {code}.", self._log)

    def close(self) -> None:
        self.process.wait()
        self._output.close()


def _cause(output: str) -> str:
    """Our own message, or else the exception that ended the run. Notes, such as JAX's footer, may follow that."""
    ours = re.findall(r"^Error: (.*)", output, re.MULTILINE)
    exceptions = re.findall(r"^Traceback \(most recent call last\):\n(?:(?: .*)?\n)*(.*)", output, re.MULTILINE)
    return (ours or exceptions or output.strip().splitlines() or [""])[-1]
