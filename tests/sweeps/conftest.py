import json
import sys

import pytest

from uda_jax.cli import sweep as command
from uda_jax.main import main
from uda_jax.runtime.workdir import Workdir
from uda_jax.sweeps import training

# In place of uda-jax: it notes its workdir, then runs the script that the test left for it, or else succeeds.
_STAND_IN = """
import pathlib, shutil, sys
root, workdir = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[3].removeprefix("--workdir="))
name = "/".join(workdir.parts[-2:])
with (root / "started").open("a") as file:
    print(name, file=file)
if (script := root / "scripts" / name).exists():
    exec(script.read_text())
shutil.copytree(root / "outcomes" / name, workdir)
"""


class Sweeps:
    """Runs the command, with made-up results from `accuracy_of(run)` and `score_of(run)`."""

    def __init__(self, root, capsys):
        self.root, self.folder, self._capsys = root, root / "sweep", capsys
        self.accuracy_of = lambda run: 0.5
        self.score_of = lambda run: 0.0

    def __call__(self, *flags, exit_code=0):
        (self.root / "started").write_text("")
        config = [] if any(flag.startswith("--config=") for flag in flags) else ["--config=scda_office31"]
        code = main(["sweep", f"--workdir={self.folder}", *config, *flags])
        self.out, self.err = self._capsys.readouterr()
        assert code == exit_code, self.err
        self.started = (self.root / "started").read_text().split()
        return self

    @property
    def table(self):
        rows = [[cell.strip() for cell in line[1:-1].split(" | ")] for line in self.out.splitlines() if line[:1] == "|"]
        return [rows[0], *rows[2:]]

    def script(self, name, text):
        (self.root / "scripts" / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / "scripts" / name).write_text(text)

    def prepare(self, plan, runs):
        for run in runs:
            workdir = Workdir(self.root / "outcomes" / run.folder.removeprefix("runs/"))
            values, accuracy = plan.values(run) | {"train.precision": "float32"}, self.accuracy_of(run)
            workdir.write_config(values, {})
            steps = values["train.steps"]
            accuracies = accuracy and {"selected": accuracy, "last": accuracy - 0.1, "oracle": 1.0}
            result = {"steps": steps, "accuracy": accuracies, "selection": {"step": 7}, "warnings": []}
            workdir.write_result({"format_version": 1, **result})
            records = [
                {"step": 7, "validator/class_ami": self.score_of(run)},
                {"step": steps, "validator/class_ami": 9},
            ]
            (workdir.folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys):
    sweeps = Sweeps(tmp_path, capsys)
    monkeypatch.setattr(training, "_PROGRAM", (sys.executable, "-S", "-c", _STAND_IN, str(tmp_path)))
    monkeypatch.setattr(
        command, "train", lambda plan, runs, slots: sweeps.prepare(plan, runs) or training.train(plan, runs, slots)
    )
    return sweeps


@pytest.fixture
def sweep_file(tmp_path):
    def write(sweep, base="scda_office31"):
        text = f"from uda_jax.configs.{base} import get_config\n\ndef get_sweep():\n    return {sweep!r}\n"
        (tmp_path / "mine.py").write_text(text, encoding="utf-8")
        return f"--config={tmp_path / 'mine.py'}"

    return write
