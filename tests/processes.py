"""Runs of the command line in real processes, each of which may stand for a host."""

import itertools
import os
import subprocess
import sys
import time

import jax
from flax import traverse_util
from ml_collections import ConfigDict

from tests.support import free_port

_PATIENCE = 600  # Seconds. Only a run that hangs takes that long.
# This code swaps the two hosts' process indices. On a TPU pod too, JAX's indices can differ from the launcher's.
NUMBERED_BACKWARDS = """
import jax._src.distributed, jax._src.xla_bridge
state, make_client = jax._src.distributed.global_state, jax._src.xla_bridge._backend_factories["cpu"].factory
def make_client_under_the_other_number(*arguments, **options):
    state.process_id = 1 - state.process_id
    try:
        return make_client(*arguments, **options)
    finally:
        state.process_id = 1 - state.process_id
jax._src.xla_bridge._backend_factories["cpu"].factory = make_client_under_the_other_number
"""


def as_flags(config):
    """Returns a `--config.<key>=<value>` flag for each value that a config or a dictionary sets."""
    values = traverse_util.flatten_dict(config.to_dict() if isinstance(config, ConfigDict) else config, sep=".")
    return [f"--config.{key}={value}" for key, value in values.items() if value is not None]


class Process(subprocess.Popen):
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("wb") as file:
            super().__init__(command, stdout=file, stderr=subprocess.STDOUT, **options)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def ends_with(self, exit_code):
        """Returns the output."""
        assert self.wait(_PATIENCE) == exit_code, self.output
        assert "Traceback" not in self.output
        return self.output

    def runs_until(self, condition):
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            assert self.poll() is None, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.001)


class Launcher:
    def __init__(self, folder):
        self._folder, self._started, self._numbers = folder, [], itertools.count()

    def one(self, config, workdir, *flags, devices=1, host=0, before="", **environment):
        """Each host has its own home folder, and starts in it. `before` is code to run first."""
        home = self._folder / f"home{host}"
        home.mkdir(exist_ok=True)
        overrides = [] if config is None else ["--config=custom", *as_flags(config)]
        program = f"import sys; from uda_jax.main import main\n{before}\nsys.exit(main())"
        name = [word for word in flags[:1] if not word.startswith("-")]
        command = [sys.executable, "-c", program, *name, f"--workdir={workdir}", *overrides, *flags[len(name) :]]
        defaults = {
            "HOME": str(home),
            "UDA_JAX_LOCAL_CACHE": str(home / "local_cache") if "UDA_JAX_LOCAL_CACHE" in os.environ else "",
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
            "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
        }
        environment = {
            name: value for name, value in (os.environ | defaults | environment).items() if value is not None
        }
        log = self._folder / f"output{next(self._numbers)}.txt"
        self._started.append(Process(command, log, cwd=home, env=environment))
        return self._started[-1]

    def two_hosts(self, config, workdir, *flags, second=(), devices=4, **options):
        """`second` holds flags that only the second host gets."""
        cluster = *flags, f"--coordinator_address=127.0.0.1:{free_port()}", "--num_processes=2"
        return [
            self.one(config, workdir, *cluster, f"--process_id={host}", *own, devices=devices, host=host, **options)
            for host, own in enumerate([(), second])
        ]

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()


def logged_steps(workdir):
    try:
        return (workdir / "metrics.jsonl").read_text().count("\n")
    except FileNotFoundError:
        return 0
