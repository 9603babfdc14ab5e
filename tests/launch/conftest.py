"""A copy of the launch scripts in a small checkout, with a PATH on which no real gcloud, pip or Slurm can be found."""

import shutil
import subprocess
from pathlib import Path

import pytest

_HERE = Path(__file__).parent
_TOOLS = """
    basename bash cat cksum cmp cp dirname env flock grep gzip id ln mkdir mktemp mv rm
    sed setsid sh sort tail tar true
"""


class World:
    def __init__(self, root):
        self.root, self.checkout = root, root / "my checkout"
        self.processes = []
        shutil.copytree(_HERE.parents[1] / "launch", self.checkout / "launch")
        for name in ["setup.cfg", "pyproject.toml", "README.md", "LICENSE", "configs/quickstart.py"]:
            self.write(self.checkout / name, "")
        self.write(self.checkout / "uda_jax/main.py", "first code")
        for folder in ["home", "real", "starts", "tmp"]:
            (root / folder).mkdir()
        shutil.copytree(_HERE / "stand_ins", root / "bin")
        for tool in _TOOLS.split():
            (root / "bin" / tool).symlink_to(shutil.which(tool))
        for tool in ["sleep", "timeout"]:
            (root / "real" / tool).symlink_to(shutil.which(tool))
        (root / "bin/timeout").symlink_to(root / "real/timeout")
        self.stand_in("sleep", 'echo "$1" >>"$WORLD/pauses"')
        self.stand_in("date", 'read -r now <"$WORLD/clock"; echo "$now"')
        self.write("clock", "1000\n")
        self.write("newest", "3.12.1 1.0\n")
        self.write("program", "")
        self.environment = {
            "PATH": str(root / "bin"),
            "HOME": str(root / "home"),
            "TMPDIR": str(root / "tmp"),
            "WORLD": str(root),
            "WORKERS": "2",
        }

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # It may be a link to a real program.
        path.write_text(text, encoding="utf-8")
        return path

    def lines(self, name):
        path = self.root / name
        return path.read_text(encoding="utf-8").splitlines() if path.exists() else []

    def words(self, name):
        """What a stand-in wrote with a NUL after each word."""
        return (self.root / name).read_bytes().decode().split("\0")[:-1]

    def stand_in(self, name, script, folder="bin"):
        self.write(Path(folder, name), f"#!/usr/bin/env bash\n{script}\n").chmod(0o755)

    def spawn(self, *command):
        pipe = subprocess.PIPE
        options = {"stdout": pipe, "stderr": pipe, "encoding": "utf-8", "start_new_session": True}
        # Tests that were started in the background inherit an ignored SIGINT, which no script can trap.
        command = ["env", "--default-signal=INT", *command]
        self.processes.append(subprocess.Popen(command, cwd=self.checkout, env=self.environment, **options))
        return self.processes[-1]

    def run(self, *command):
        process = self.spawn(*command)
        output, errors = process.communicate(timeout=60)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)


@pytest.fixture
def world(tmp_path):
    if not (shutil.which("flock") and shutil.which("setsid")):
        pytest.skip("the simulated workers need Linux's flock and setsid")
    world = World(tmp_path)
    yield world
    for process in world.processes:
        process.kill()
        process.wait()
    assert world.lines("rejected") == []


@pytest.fixture
def awkward_arguments():
    return [
        "--config.data.source=gs://bucket/two  spaces ",
        """--config.a=it's "quoted" ''""",
        "--config.b=$HOME `: >injected` $(: >injected); \\ & | * ~ !! {a,b} # %s",
        "--config.c=one\ntwo\t\n",
        "--config.d=größe 猫",
        "--config.e",
        "",
    ]
